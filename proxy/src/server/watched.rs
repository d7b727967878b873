//! Watches a client's connection, to know what it is waiting for and since when.

use std::{
    cell::Cell,
    io::{self, IoSlice},
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf},
    time::Instant,
};
use tokio_util::task::task_tracker::TaskTrackerToken;

/// A read that fills hyper's 8 KiB buffer doubles it, and the stream that follows keeps it. So the
/// start of a request is read in smaller pieces, and only a long one earns a larger buffer.
const SMALL_READ: usize = (8 << 10) - 1;
const SMALL_READS_UP_TO: usize = 64 << 10;

#[derive(Clone, Copy)]
pub(super) enum Phase {
    /// It has sent nothing yet.
    Opened(Instant),
    /// Between requests.
    Idle(Instant),
    ReadingHead(Instant),
    Serving,
    /// The response has ended, but not all of it has reached the kernel.
    Flushing,
}

pub(super) struct Activity {
    phase: Cell<Phase>,
    /// Set while the client takes nothing of what there is to send.
    blocked_since: Cell<Option<Instant>>,
    /// Holds up a drain until the response's last byte has been written.
    work: Cell<Option<TaskTrackerToken>>,
}

impl Activity {
    pub fn new() -> Self {
        Self {
            phase: Cell::new(Phase::Opened(Instant::now())),
            blocked_since: Cell::new(None),
            work: Cell::new(None),
        }
    }

    pub fn phase(&self) -> Phase {
        self.phase.get()
    }

    pub fn blocked_since(&self) -> Option<Instant> {
        self.blocked_since.get()
    }

    pub fn request_began(&self, work: TaskTrackerToken) {
        self.phase.set(Phase::Serving);
        self.work.set(Some(work));
    }

    pub fn response_ended(&self) {
        self.phase.set(Phase::Flushing);
    }

    fn note_write<T>(&self, result: Poll<T>) -> Poll<T> {
        let since = || self.blocked_since.get().unwrap_or_else(Instant::now);
        self.blocked_since.set(result.is_pending().then(since));
        result
    }
}

pub(super) struct Watched<T> {
    pub io: T,
    activity: Rc<Activity>,
    request_bytes: usize,
}

impl<T> Watched<T> {
    pub fn new(io: T, activity: Rc<Activity>) -> Self {
        Self {
            io,
            activity,
            request_bytes: 0,
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Watched<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self {
            io,
            activity,
            request_bytes,
        } = &mut *self;
        if let Phase::Opened(_) | Phase::Idle(_) = activity.phase() {
            *request_bytes = 0;
        }
        let limit = if *request_bytes < SMALL_READS_UP_TO {
            SMALL_READ
        } else {
            usize::MAX
        };
        let before = buffer.filled().len();
        ready!(Pin::new(&mut io.take(limit as u64)).poll_read(cx, buffer))?;
        *request_bytes += buffer.filled().len() - before;
        if let Phase::Opened(_) | Phase::Idle(_) = activity.phase() {
            activity.phase.set(Phase::ReadingHead(Instant::now()));
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Watched<T> {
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
        if let Phase::Flushing = self.activity.phase() {
            self.activity.phase.set(Phase::Idle(Instant::now()));
            self.activity.work.set(None);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let result = Pin::new(&mut self.io).poll_shutdown(cx);
        self.activity.note_write(result)
    }
}
