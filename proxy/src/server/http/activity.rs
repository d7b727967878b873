//! Follows what a client's connection is doing, and bounds every wait on the client.
//!
//! hyper does not say what a connection is waiting for. So that is worked out from the reads and
//! writes of its socket, and from the progress of the response's body.

use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    pin::{Pin, pin},
    rc::Rc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use tokio::time::Instant;
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::{request::ClientBody, server::Server, util::LazyTimer};

/// Longer than the ten minutes of common load balancers, so that they close first.
pub(super) const KEEP_ALIVE: Duration = Duration::from_secs(620);
/// After a takeover, an idle client gets this long to send a request, whose response tells it to
/// reconnect. Closing at once could cross that request and lose it.
const IDLE_GRACE: Duration = Duration::from_secs(5);

type BodyError = <ClientBody as Body>::Error;

#[derive(Clone, Copy)]
enum Phase {
    /// The client has sent nothing yet.
    Opened(Instant),
    /// Between requests.
    Idle(Instant),
    ReadingHead(Instant),
    /// The request has no response yet. It said that its body has this length.
    Serving {
        announced: u64,
    },
    /// hyper is sending the response. If `is_flushed`, it holds none of its bytes.
    Responding {
        is_flushed: bool,
    },
    /// The rest of the response is being sent without hyper.
    Detached,
    /// The response has ended, but not all of it has reached the kernel.
    Flushing,
}

/// What one connection is doing, and since when.
pub(super) struct Activity {
    phase: Cell<Phase>,
    /// Set while a write is waiting for the client to read.
    blocked_since: Cell<Option<Instant>>,
    /// It is kept here rather than in hyper, so that it can outlast hyper's connection.
    body: RefCell<Option<ClientBody>>,
    /// Holds up a drain until the response's last byte has been written.
    work: Cell<Option<TaskTrackerToken>>,
}

impl Activity {
    pub fn new() -> Self {
        Self {
            phase: Cell::new(Phase::Opened(Instant::now())),
            blocked_since: Cell::new(None),
            body: RefCell::new(None),
            work: Cell::new(None),
        }
    }

    pub fn note_read(&self) {
        if self.is_between_requests() {
            self.phase.set(Phase::ReadingHead(Instant::now()));
        }
    }

    pub fn is_between_requests(&self) -> bool {
        matches!(self.phase.get(), Phase::Opened(_) | Phase::Idle(_))
    }

    pub fn request_began(&self, work: TaskTrackerToken, announced: u64) {
        self.phase.set(Phase::Serving { announced });
        self.work.set(Some(work));
    }

    /// The length of the body that is being read, or 0 if that is unknown.
    pub fn announced_length(&self) -> u64 {
        match self.phase.get() {
            Phase::Serving { announced } => announced,
            _ => 0,
        }
    }

    /// Keeps the body, and returns what hyper gets in its place.
    pub fn response_began(self: &Rc<Self>, body: ClientBody) -> BodyHandle {
        self.phase.set(Phase::Responding { is_flushed: false });
        self.body.replace(Some(body));
        BodyHandle(self.clone())
    }

    pub fn poll_body(&self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        match &mut *self.body.borrow_mut() {
            Some(body) => Pin::new(body).poll_frame(cx),
            None => Poll::Ready(None),
        }
    }

    /// Succeeds if a response is under way and hyper holds none of its bytes. The body then stays
    /// when hyper's connection is dropped.
    pub fn try_detach(&self) -> bool {
        let is_flushed = matches!(self.phase.get(), Phase::Responding { is_flushed: true });
        if is_flushed {
            self.phase.set(Phase::Detached);
        }
        is_flushed
    }

    /// Drops the body, which settles its request.
    pub fn response_ended(&self) {
        self.phase.set(Phase::Flushing);
        self.body.take();
    }

    pub fn note_write<T>(&self, result: Poll<T>) -> Poll<T> {
        let since = || self.blocked_since.get().unwrap_or_else(Instant::now);
        self.blocked_since.set(result.is_pending().then(since));
        result
    }

    pub fn note_flushed(&self) {
        match self.phase.get() {
            Phase::Responding { .. } => self.phase.set(Phase::Responding { is_flushed: true }),
            Phase::Flushing => {
                self.phase.set(Phase::Idle(Instant::now()));
                self.work.set(None);
            }
            _ => {}
        }
    }

    /// Returns `None` if the client keeps the work waiting too long. While a request is being served,
    /// it has deadlines of its own.
    pub async fn unless_late<T>(
        &self,
        server: &Server,
        timer: &mut LazyTimer,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let mut work = pin!(work);
        poll_fn(|cx| match work.as_mut().poll(cx) {
            Poll::Ready(result) => Poll::Ready(Some(result)),
            Poll::Pending => self.poll_timeout(server, timer, cx).map(|()| None),
        })
        .await
    }

    fn poll_timeout(
        &self,
        server: &Server,
        timer: &mut LazyTimer,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let client_timeout = server.client_timeout;
        let (since, limit) = match (self.blocked_since.get(), self.phase.get()) {
            (Some(since), _) | (None, Phase::ReadingHead(since)) => {
                return timer.poll_until(cx, since + client_timeout);
            }
            (None, Phase::Opened(since)) => (since, client_timeout),
            (None, Phase::Idle(since)) => (since, KEEP_ALIVE),
            (None, _) => return Poll::Pending,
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
}

/// Lets hyper read the response's body. Dropping it ends the response, unless that was detached.
pub(super) struct BodyHandle(Rc<Activity>);

impl Drop for BodyHandle {
    fn drop(&mut self) {
        if !matches!(self.0.phase.get(), Phase::Detached) {
            self.0.response_ended();
        }
    }
}

impl Body for BodyHandle {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let frame = ready!(self.0.poll_body(cx));
        self.0.phase.set(Phase::Responding { is_flushed: false });
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        let body = self.0.body.borrow();
        body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let body = self.0.body.borrow();
        body.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}
