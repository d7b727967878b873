//! A deadline that is cheap to push back, for waits that restart with every token.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::time::{Instant, Sleep, sleep_until};

/// Stands for a limit that was turned off, and is still safe to add to an `Instant`.
pub(crate) const NEVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// Leaves its timer alone when the deadline moves later, and sets it again only when it fires early.
#[derive(Default)]
pub(crate) struct LazyTimer(Option<Pin<Box<Sleep>>>);

impl LazyTimer {
    pub fn poll_until(&mut self, cx: &mut Context<'_>, deadline: Instant) -> Poll<()> {
        while ready!(self.poll_no_later_than(cx, deadline)) < deadline {}
        Poll::Ready(())
    }

    /// May ring at an earlier deadline that it was given before. Returns the one that it rang for.
    pub fn poll_no_later_than(&mut self, cx: &mut Context<'_>, deadline: Instant) -> Poll<Instant> {
        let timer = self
            .0
            .get_or_insert_with(|| Box::pin(sleep_until(deadline)));
        if deadline < timer.deadline() {
            timer.as_mut().reset(deadline);
        }
        ready!(timer.as_mut().poll(cx));
        let rang_for = timer.deadline();
        timer.as_mut().reset(deadline);
        Poll::Ready(rang_for)
    }
}
