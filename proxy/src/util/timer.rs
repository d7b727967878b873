//! A timer whose deadline is cheap to push back.
//!
//! A stream's idle deadline moves with every token. Resetting a Tokio timer that often would cost
//! more than letting it fire early now and then.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::time::{Instant, Sleep, sleep_until};

/// The length of a limit that was turned off. It is still safe to add to an `Instant`.
pub(crate) const NEVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

#[derive(Default)]
pub(crate) struct LazyTimer(Option<Pin<Box<Sleep>>>);

impl LazyTimer {
    /// Ready once `deadline` has passed.
    pub fn poll_until(&mut self, cx: &mut Context<'_>, deadline: Instant) -> Poll<()> {
        while ready!(self.poll_no_later_than(cx, deadline)) < deadline {}
        Poll::Ready(())
    }

    /// Like [`Self::poll_until`], but may also fire at an earlier deadline from a previous call.
    /// Returns the deadline that it fired for.
    pub fn poll_no_later_than(&mut self, cx: &mut Context<'_>, deadline: Instant) -> Poll<Instant> {
        let timer = self
            .0
            .get_or_insert_with(|| Box::pin(sleep_until(deadline)));
        if deadline < timer.deadline() {
            timer.as_mut().reset(deadline);
        }
        ready!(timer.as_mut().poll(cx));
        let fired_for = timer.deadline();
        timer.as_mut().reset(deadline);
        Poll::Ready(fired_for)
    }
}
