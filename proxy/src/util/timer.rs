//! A timer whose deadline is cheap to push back.
//!
//! A stream's idle deadline moves with every token. Resetting a Tokio timer that often would cost
//! more than letting it fire early now and then.

use std::{
    pin::Pin,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use tokio::{
    task::coop,
    time::{Instant, Sleep, sleep_until},
};

/// The length of a limit that was turned off. It is still safe to add to an `Instant`.
pub(crate) const NEVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

#[derive(Default)]
pub(crate) struct LazyTimer {
    timer: Option<Pin<Box<Sleep>>>,
    /// The task that the timer is sure to wake, and that need not poll it again until then.
    armed_for: Option<Waker>,
}

impl LazyTimer {
    /// Ready once `deadline` has passed.
    pub fn poll_until(&mut self, cx: &mut Context<'_>, deadline: Instant) -> Poll<()> {
        while ready!(self.poll_no_later_than(cx, deadline)) < deadline {}
        Poll::Ready(())
    }

    /// Whether this task will be woken by an earlier call's deadline. One that has only moved later can wait until then.
    pub fn is_pending(&self, cx: &Context<'_>) -> bool {
        let is_armed = (self.armed_for.as_ref()).is_some_and(|waker| waker.will_wake(cx.waker()));
        is_armed && self.timer.as_ref().is_some_and(|timer| !timer.is_elapsed())
    }

    /// Like [`Self::poll_until`], but may also fire at an earlier deadline from a previous call.
    /// Returns the deadline that it fired for.
    pub fn poll_no_later_than(&mut self, cx: &mut Context<'_>, deadline: Instant) -> Poll<Instant> {
        let is_pending = self.is_pending(cx);
        let timer = (self.timer).get_or_insert_with(|| Box::pin(sleep_until(deadline)));
        if deadline < timer.deadline() {
            timer.as_mut().reset(deadline);
        } else if is_pending {
            return Poll::Pending;
        }
        // Tokio does not arm the timer if this task has used up its share of polls.
        let (can_arm, fired) = (coop::has_budget_remaining(), timer.as_mut().poll(cx));
        self.armed_for = (can_arm && fired.is_pending()).then(|| cx.waker().clone());
        ready!(fired);
        let fired_for = timer.deadline();
        timer.as_mut().reset(deadline);
        Poll::Ready(fired_for)
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn it_wakes_the_task_that_polled_last_even_if_that_had_no_polls_left() {
        let mut timer = LazyTimer::default();
        let deadline = Instant::now() + Duration::from_millis(20);
        let _other_waker = poll_fn(|cx| timer.poll_until(cx, deadline)).now_or_never();
        while coop::has_budget_remaining() {
            coop::consume_budget().await;
        }
        let fired = poll_fn(|cx| timer.poll_until(cx, deadline));
        tokio::select! {
            biased;
            () = tokio::time::sleep(Duration::from_secs(60)) => panic!("the task was not woken"),
            () = fired => assert!(Instant::now() >= deadline),
        }
    }
}
