//! Keeps a huge request body from delaying the streams that share its shard. Such a body is scanned
//! and freed on a helper thread.

use std::thread;

use bytes::Bytes;
use tokio::{runtime::Handle, task::spawn_blocking};

use crate::{
    body::{HUGE, ScanError},
    error::Error,
    scheduler::{Charge, Unfreed},
    util::spare_buffers,
};

/// A helper frees this much before it offers its core to the shard.
const FREED_AT_ONCE: usize = 1 << 20;

pub(crate) async fn scan<T: Send + 'static>(
    bytes: Bytes,
    scan: fn(Bytes) -> Result<T, ScanError>,
) -> Result<T, Error> {
    let scanned = read(bytes.len(), move || scan(bytes)).await?;
    scanned.map_err(|error| Error::BadRequest(error.to_string()))
}

/// Runs a job that reads all of a body of this length.
pub(crate) async fn read<T: Send + 'static>(
    length: usize,
    job: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    match length {
        ..HUGE => Ok(job()),
        _ => spawn_blocking(job)
            .await
            .map_err(|_| Error::Unavailable("the body could not be scanned".into())),
    }
}

/// Takes the buffer of a body of any size.
pub(super) fn free(bytes: Vec<u8>, charge: &Charge) {
    if bytes.len() < HUGE {
        return spare_buffers::put(bytes);
    }
    // Starting a helper can panic, and a panic during another would end the process.
    if !thread::panicking()
        && let Ok(runtime) = Handle::try_current()
    {
        let unfreed = charge.as_unfreed();
        runtime.spawn_blocking(|| free_in_steps(bytes, unfreed));
    }
}

fn free_in_steps(mut bytes: Vec<u8>, mut unfreed: Unfreed) {
    while bytes.len() > FREED_AT_ONCE {
        thread::yield_now();
        bytes.truncate(bytes.len() - FREED_AT_ONCE);
        bytes.shrink_to_fit();
        unfreed.lower_to(bytes.len());
    }
    drop(bytes);
}
