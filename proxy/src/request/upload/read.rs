//! Reads a request's body into one buffer, within limits on its size, on memory and on time.
//!
//! An upload holds no permit of `--max-concurrent-requests`, so slow clients cannot keep the
//! workers idle. Uploads have bounds of their own instead.

use std::{future::poll_fn, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::FutureExt;
use hyper::{HeaderMap, header::CONTENT_ENCODING};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};

use super::{Upload, large_body};
use crate::{
    config::Config,
    error::Error,
    scheduler::Charge,
    util::{NextTurn, bytes_per_turn, spare_buffers},
};

/// The most room that a `Content-Length` alone reserves. Once most of that has really come, the rest is
/// reserved in one step, because each step may copy the whole buffer.
const TRUSTED_LENGTH: usize = 1 << 20;
/// The least average rate of an upload, in bytes a second. It applies after twice
/// `--client-timeout-secs`, so that one pause alone never breaks it.
const MIN_RATE: u32 = 4 << 10;
/// This many uploads may be unfinished however low `--max-concurrent-requests` is.
const MIN_UNFINISHED: u32 = 1024;

pub(crate) struct UploadLimits {
    /// An upload takes one of these only when it has to wait for its client.
    unfinished: Arc<Semaphore>,
    max_size: usize,
    max_pause: Duration,
    max_duration: Duration,
}

impl UploadLimits {
    pub fn most_unfinished(config: &Config) -> u32 {
        let limits = &config.limits;
        limits
            .max_concurrent_requests
            .saturating_add(limits.queue_size)
            .max(MIN_UNFINISHED)
    }

    pub fn new(config: &Config, unfinished: Arc<Semaphore>) -> Self {
        let limits = &config.limits;
        Self {
            unfinished,
            max_size: limits.max_payload_size.min(limits.max_buffered_bytes),
            max_pause: config.deadlines.client,
            max_duration: config.deadlines.request,
        }
    }

    /// When to stop waiting for more of a body, and the error to give then.
    fn deadline(&self, began: Instant, received: usize) -> (Instant, Error) {
        let stalled = (began + self.max_duration).min(Instant::now() + self.max_pause);
        let earned = Duration::from_secs(received as u64 / u64::from(MIN_RATE));
        let too_slow = began + 2 * self.max_pause + earned;
        if too_slow < stalled {
            (too_slow, Error::UploadTooSlow(MIN_RATE))
        } else {
            (stalled, Error::UploadStalled)
        }
    }
}

pub(crate) fn check_is_uncompressed(headers: &HeaderMap) -> Result<(), Error> {
    match headers.get(CONTENT_ENCODING) {
        Some(coding) if coding != "identity" => Err(Error::Compressed),
        _ => Ok(()),
    }
}

impl Upload {
    pub async fn read(&mut self, limits: &UploadLimits, charge: Charge) -> Result<Bytes, Error> {
        let announced = self.announced_length();
        if announced > limits.max_size {
            return Err(Error::TooLarge(limits.max_size));
        }
        let mut buffer = Buffer::new(charge, announced)?;
        let (began, mut counted_as_unfinished) = (Instant::now(), None);
        while self.has_unread_bytes() {
            if buffer.charge.budget.is_overdrawn() {
                // Boxed, so that every request's future need not have room for the wait.
                Box::pin(buffer.charge.budget.until_within_limit(limits.max_pause)).await?;
            }
            let (before, bytes) = (buffer.bytes.len(), &mut buffer.bytes);
            if before >= TRUSTED_LENGTH / 4 * 3 {
                bytes.reserve_exact(announced.saturating_sub(before));
            }
            let mut append = poll_fn(|cx| self.poll_append(cx, bytes));
            match (&mut append).now_or_never() {
                Some(appended) => appended?,
                None => {
                    if counted_as_unfinished.is_none() {
                        let permit = limits.unfinished.try_acquire();
                        let too_many =
                            Error::Overloaded("too many request bodies are still arriving");
                        counted_as_unfinished = Some(permit.map_err(|_| too_many)?);
                    }
                    let (deadline, error) = limits.deadline(began, before);
                    timeout_at(deadline, append).await.map_err(|_| error)??;
                }
            }
            let length = buffer.bytes.len();
            if length > limits.max_size {
                return Err(Error::TooLarge(limits.max_size));
            }
            buffer.charge.add(length - before)?;
            let turn = bytes_per_turn(before);
            if length / turn > before / turn && self.has_unread_bytes() {
                NextTurn::new().await;
            }
        }
        *self = Self::Read;
        Ok(Bytes::from_owner(buffer))
    }
}

/// A body's bytes. They are charged to the budget until the last leg that shares them is done.
struct Buffer {
    bytes: Vec<u8>,
    charge: Charge,
}

impl Buffer {
    fn new(charge: Charge, announced: usize) -> Result<Self, Error> {
        charge.check_for_room(announced)?;
        Ok(Self {
            bytes: spare_buffers::take(announced.min(TRUSTED_LENGTH)),
            charge,
        })
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        large_body::free(std::mem::take(&mut self.bytes), &self.charge);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use tokio::runtime::Builder;

    use super::*;
    use crate::{body::json::scan::HUGE, scheduler::memory::BufferBudget};

    #[test]
    fn a_huge_body_counts_until_a_helper_has_freed_it_but_has_no_other_refused() {
        let mut runtime = Builder::new_current_thread();
        let runtime = runtime
            .enable_time()
            .max_blocking_threads(1)
            .build()
            .unwrap();
        let (go_on, is_held_up) = mpsc::channel::<()>();
        runtime.spawn_blocking(move || is_held_up.recv());
        let budget = BufferBudget::new(3 * HUGE);
        let body = || {
            let mut buffer = Buffer::new(Charge::new(&budget, None), 2 * HUGE).unwrap();
            buffer.bytes.resize(2 * HUGE, 0);
            buffer.charge.add(2 * HUGE).unwrap();
            buffer
        };
        runtime.block_on(async {
            drop(body());
            assert_eq!((budget.used(), budget.resident()), (0, 2 * HUGE));
            let _next = body();
            assert!(budget.until_within_limit(Duration::ZERO).await.is_err());
            let wait = budget.until_within_limit(Duration::from_secs(60));
            let (waited, ()) = tokio::join!(biased; wait, async { drop(go_on) });
            assert!(waited.is_ok() && !budget.is_overdrawn());
        });
        drop(runtime);
        assert_eq!(budget.resident(), 0);
    }
}
