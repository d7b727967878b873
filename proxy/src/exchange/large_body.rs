//! Keeps a huge request body from delaying the streams that share its shard. Such a body is read
//! in turns with other sockets, and is scanned and freed on a helper thread.

use bytes::Bytes;
use tokio::{
    runtime::Handle,
    task::{spawn_blocking, spawn_local, yield_now},
};

use crate::{body::ScanError, error::Error};

/// Scanning or freeing this much takes about a quarter of a millisecond.
const HUGE: usize = 2 << 20;

/// Waits until the shard has looked at its other sockets. A plain yield would not, as hyper polls
/// a request again without returning to the runtime.
pub(super) async fn next_turn() {
    let _ = spawn_local(yield_now()).await;
}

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
    if bytes.len() >= HUGE
        && !std::thread::panicking()
        && let Ok(runtime) = Handle::try_current()
    {
        runtime.spawn_blocking(|| drop(bytes));
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test(flavor = "local")]
    async fn polling_again_does_not_bring_the_next_turn() {
        let mut turn = pin!(next_turn());
        for _ in 0..100 {
            assert!(turn.as_mut().now_or_never().is_none());
        }
        turn.await;
    }
}
