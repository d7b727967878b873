//! The one buffer that all of a thread's connections to workers read into.
//!
//! What is read is normally passed on or copied at once, and the next read then has the same
//! memory. A slice that is kept keeps the whole buffer, and the thread takes a new one.

use std::{
    cell::RefCell,
    io,
    pin::pin,
    task::{Context, Poll, ready},
};

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt};

/// Each piece is copied into a buffer that a slow client's connection keeps, so pieces stay this small.
pub(crate) const MAX_PIECE: usize = 64 << 10;
/// The rest of a buffer that cannot be reused yet still serves, while it has this much room.
const MIN_READ: usize = 8 << 10;

thread_local! {
    static BUFFER: RefCell<BytesMut> = RefCell::default();
}

/// Returns no bytes once the peer has closed.
pub(super) fn poll_read(
    from: &mut (impl AsyncRead + Unpin),
    cx: &mut Context<'_>,
) -> Poll<io::Result<BytesMut>> {
    BUFFER.with_borrow_mut(|buffer| {
        if !buffer.try_reclaim(MAX_PIECE) && buffer.capacity() < MIN_READ {
            *buffer = BytesMut::with_capacity(MAX_PIECE);
        }
        ready!(pin!(from.read_buf(buffer)).poll(cx))?;
        Poll::Ready(Ok(buffer.split()))
    })
}
