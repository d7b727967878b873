//! A client's socket, which reports its reads and writes to the connection's [`Activity`].

use std::{
    io::{self, IoSlice},
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use super::activity::Activity;

/// A read that fills hyper's 8 KiB buffer doubles it, and the connection keeps it. So a request
/// is read in smaller pieces, unless it is known to be long.
const SMALL_READ: u64 = (8 << 10) - 1;
const SMALL_READS_UP_TO: u64 = 64 << 10;

pub(super) struct ClientIo<T> {
    pub io: T,
    pub activity: Rc<Activity>,
    /// The start of the next request, if it came before the response had ended.
    unread: Bytes,
    request_bytes: u64,
}

impl<T: AsyncRead + Unpin> ClientIo<T> {
    pub fn new(io: T) -> Self {
        Self {
            io,
            activity: Rc::new(Activity::new()),
            unread: Bytes::new(),
            request_bytes: 0,
        }
    }

    /// Has the next reads return these bytes first.
    pub fn put_back(&mut self, bytes: &[u8]) {
        self.unread = [bytes, &self.unread].concat().into();
    }

    /// Ready if the client leaves while it waits for a response. Once it has sent more instead, only
    /// a write that fails can show that.
    pub fn poll_closed(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.unread.is_empty() {
            let mut byte = [0];
            let mut buffer = ReadBuf::new(&mut byte);
            let read = ready!(Pin::new(&mut self.io).poll_read(cx, &mut buffer));
            if read.is_err() || buffer.filled().is_empty() {
                return Poll::Ready(());
            }
            self.put_back(&byte);
        }
        Poll::Pending
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for ClientIo<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.activity.is_between_requests() {
            this.request_bytes = 0;
        }
        let length = this.request_bytes.max(this.activity.announced_length());
        let limit = if length < SMALL_READS_UP_TO {
            SMALL_READ
        } else {
            u64::MAX
        };
        let before = buffer.filled().len();
        if this.unread.is_empty() {
            ready!(Pin::new(&mut (&mut this.io).take(limit)).poll_read(cx, buffer))?;
        } else {
            let length = this.unread.len().min(buffer.remaining());
            buffer.put_slice(&this.unread[..length]);
            this.unread.advance(length);
        }
        this.request_bytes += (buffer.filled().len() - before) as u64;
        this.activity.note_read();
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for ClientIo<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let result = Pin::new(&mut self.io).poll_write(cx, bytes);
        self.activity.note_write(result)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let result = Pin::new(&mut self.io).poll_write_vectored(cx, slices);
        self.activity.note_write(result)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let result = Pin::new(&mut self.io).poll_flush(cx);
        ready!(self.activity.note_write(result))?;
        self.activity.note_flushed();
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let result = Pin::new(&mut self.io).poll_shutdown(cx);
        self.activity.note_write(result)
    }
}
