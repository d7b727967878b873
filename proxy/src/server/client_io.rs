//! Bounds every wait on a client.
//!
//! hyper does not say what a connection is waiting for. So this wraps the socket and the response's
//! body, and works that out from the reads and writes that pass through.

use std::{
    cell::Cell,
    io::{self, IoSlice},
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
    time::Duration,
};

use hyper::body::{Body, Frame, SizeHint};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf},
    time::Instant,
};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::state::Server;
use crate::timer::LazyTimer;

/// Longer than the ten minutes of common load balancers, so that they close first.
const KEEP_ALIVE: Duration = Duration::from_secs(620);
/// After a takeover, an idle client gets this long to send a request, whose response tells it to
/// reconnect. Closing at once could cross that request and lose it.
const IDLE_GRACE: Duration = Duration::from_secs(5);
/// A read that fills hyper's 8 KiB buffer doubles it, and the stream that follows keeps it. So the
/// start of a request is read in smaller pieces, and only a long request gets a larger buffer.
const SMALL_READ: usize = (8 << 10) - 1;
const SMALL_READS_UP_TO: usize = 64 << 10;

#[derive(Clone, Copy)]
enum Phase {
    /// The client has sent nothing yet.
    Opened(Instant),
    /// Between requests.
    Idle(Instant),
    ReadingHead(Instant),
    Serving,
    /// The response has ended, but not all of it has reached the kernel.
    Flushing,
}

/// What one connection is doing, and since when.
pub(super) struct Activity {
    phase: Cell<Phase>,
    /// Set while a write is waiting for the client to read.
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

    pub fn request_began(&self, work: TaskTrackerToken) {
        self.phase.set(Phase::Serving);
        self.work.set(Some(work));
    }

    /// Wraps a response's body, to learn when the response ends.
    pub fn track<B>(self: &Rc<Self>, body: B) -> TrackedBody<B> {
        let activity = self.clone();
        TrackedBody { body, activity }
    }

    /// Ready once the client has kept us waiting too long. While a request is being served, its
    /// exchange has the deadlines.
    pub fn poll_timeout(
        &self,
        server: &Server,
        timer: &mut LazyTimer,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let client_timeout = server.config.deadlines.client;
        let (since, limit) = match (self.blocked_since.get(), self.phase.get()) {
            (Some(since), _) | (None, Phase::ReadingHead(since)) => {
                return timer.poll_until(cx, since + client_timeout);
            }
            (None, Phase::Serving | Phase::Flushing) => return Poll::Pending,
            (None, Phase::Opened(since)) => (since, client_timeout),
            (None, Phase::Idle(since)) => (since, KEEP_ALIVE),
        };
        // Each connection checks for a takeover by itself, so a takeover need not wake them all.
        loop {
            let grace_ends = server.replaced_at().map(|at| at.max(since) + IDLE_GRACE);
            let deadline = grace_ends.map_or(since + limit, |ends| ends.min(since + limit));
            let now = Instant::now();
            if deadline <= now {
                return Poll::Ready(());
            }
            ready!(timer.poll_no_later_than(cx, deadline.min(now + IDLE_GRACE)));
        }
    }

    fn note_write<T>(&self, result: Poll<T>) -> Poll<T> {
        let since = || self.blocked_since.get().unwrap_or_else(Instant::now);
        self.blocked_since.set(result.is_pending().then(since));
        result
    }
}

pub(super) struct TrackedBody<B> {
    body: B,
    activity: Rc<Activity>,
}

impl<B> Drop for TrackedBody<B> {
    fn drop(&mut self) {
        self.activity.phase.set(Phase::Flushing);
    }
}

impl<B: Body + Unpin> Body for TrackedBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

pub(super) struct ClientIo<T> {
    pub io: T,
    activity: Rc<Activity>,
    request_bytes: usize,
}

impl<T> ClientIo<T> {
    pub fn new(io: T, activity: Rc<Activity>) -> Self {
        Self {
            io,
            activity,
            request_bytes: 0,
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for ClientIo<T> {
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
        if let Phase::Opened(_) | Phase::Idle(_) = activity.phase.get() {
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
        if let Phase::Opened(_) | Phase::Idle(_) = activity.phase.get() {
            activity.phase.set(Phase::ReadingHead(Instant::now()));
        }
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
        if let Phase::Flushing = self.activity.phase.get() {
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
