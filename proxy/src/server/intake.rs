//! Reads a request's body into one buffer, within the limits on size, memory and time.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use bytes::Bytes;
use futures_util::FutureExt;
use http_body_util::BodyExt;
use hyper::{
    HeaderMap,
    body::{Body, Incoming},
    header::CONTENT_ENCODING,
};
use tokio::time::{Instant, timeout_at};

use super::{Server, bulk};
use crate::error::Error;

/// Room that a `Content-Length` alone can reserve. The rest follows once this much has come, in
/// one step, as each step may copy all that is there.
const TRUSTED_LENGTH: usize = 1 << 20;
/// Most of a body that is read before the shard's other sockets get their turn.
const BYTES_PER_TURN: usize = 256 << 10;

/// The bytes of all request bodies in memory.
pub(crate) struct BufferBudget {
    limit: usize,
    used: AtomicUsize,
}

impl BufferBudget {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            limit,
            used: AtomicUsize::new(0),
        }
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    fn with(&self, used: usize, more: usize) -> Option<usize> {
        used.checked_add(more).filter(|&total| total <= self.limit)
    }
}

fn out_of_budget() -> Error {
    Error::Unavailable("the proxy holds too many request bodies (--max-buffered-bytes)".into())
}

/// Charged to the budget until the last leg that shares its bytes has let go of them.
struct Buffer {
    bytes: Vec<u8>,
    budget: Arc<BufferBudget>,
}

impl Buffer {
    fn append(&mut self, data: &[u8]) -> Result<(), Error> {
        let budget = &self.budget;
        let charged = budget
            .used
            .fetch_update(Relaxed, Relaxed, |used| budget.with(used, data.len()));
        charged.map_err(|_| out_of_budget())?;
        self.bytes.extend_from_slice(data);
        Ok(())
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes.len(), Relaxed);
        bulk::free(std::mem::take(&mut self.bytes));
    }
}

pub(super) async fn read(
    server: &Server,
    headers: &HeaderMap,
    body: &mut Incoming,
) -> Result<Bytes, Error> {
    if headers
        .get(CONTENT_ENCODING)
        .is_some_and(|coding| coding != "identity")
    {
        return Err(Error::Compressed);
    }
    let (budget, deadlines) = (&server.buffers, &server.config.deadlines);
    let limit = server.config.limits.max_payload_size.min(budget.limit);
    let announced = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
    if announced > limit {
        return Err(Error::TooLarge(limit));
    }
    budget
        .with(budget.used(), announced)
        .ok_or_else(out_of_budget)?;

    // Copied, because a slice of hyper's read buffer would keep all of that buffer alive.
    let mut buffer = Buffer {
        bytes: Vec::with_capacity(announced.min(TRUSTED_LENGTH)),
        budget: budget.clone(),
    };
    let give_up = Instant::now() + deadlines.request;
    while !body.is_end_stream() {
        let frame = match body.frame().now_or_never() {
            Some(frame) => frame,
            None => {
                let deadline = give_up.min(Instant::now() + deadlines.client);
                timeout_at(deadline, body.frame())
                    .await
                    .map_err(|_| Error::UploadStalled)?
            }
        };
        let Some(frame) = frame else { break };
        let frame = frame.map_err(|_| {
            Error::BadRequest("the request body is cut short or badly chunked".into())
        })?;
        if let Some(data) = frame.data_ref() {
            if buffer.bytes.len() + data.len() > limit {
                return Err(Error::TooLarge(limit));
            }
            if buffer.bytes.len() + data.len() > TRUSTED_LENGTH {
                buffer
                    .bytes
                    .reserve_exact(announced.saturating_sub(buffer.bytes.len()));
            }
            let turn = buffer.bytes.len() / BYTES_PER_TURN;
            buffer.append(data)?;
            if buffer.bytes.len() / BYTES_PER_TURN > turn {
                bulk::next_turn().await;
            }
        }
    }
    Ok(Bytes::from_owner(buffer))
}
