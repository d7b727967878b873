//! Keeps a huge request body from delaying the streams that share its shard. Such a body is scanned
//! and freed on a helper thread.

use bytes::Bytes;
use tokio::{runtime::Handle, task::spawn_blocking};

use crate::{body::ScanError, error::Error};

/// Scanning or freeing this much takes about a quarter of a millisecond.
pub(super) const HUGE: usize = 2 << 20;

pub(super) async fn scan<T: Send + 'static>(
    bytes: Bytes,
    scan: fn(Bytes) -> Result<T, ScanError>,
) -> Result<T, Error> {
    let scanned = match bytes.len() {
        ..HUGE => scan(bytes),
        _ => spawn_blocking(move || scan(bytes))
            .await
            .map_err(|_| Error::Unavailable("the body could not be scanned".into()))?,
    };
    scanned.map_err(|error| Error::BadRequest(error.to_string()))
}

pub(super) fn free(bytes: Vec<u8>) {
    // Starting a helper can panic, and a panic during another would end the process.
    if !std::thread::panicking()
        && let Ok(runtime) = Handle::try_current()
    {
        runtime.spawn_blocking(|| drop(bytes));
    }
}
