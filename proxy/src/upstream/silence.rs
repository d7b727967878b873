//! Notices that a connection has received nothing for a few seconds.
//!
//! It counts the ticks of a slow timer instead of reading the clock, so a token costs almost nothing.

use std::{
    future::poll_fn,
    pin::pin,
    task::{Context, Poll},
    time::Duration,
};

use tokio::{task::unconstrained, time::Instant};

use crate::util::LazyTimer;

/// How long a leg on a worker that has stopped may be silent. It is also the timer's period.
pub(crate) const MAX_SILENCE: Duration = Duration::from_secs(2);
/// The first tick can come at any moment, so this many mean 2 to 4 seconds.
const SILENT_AFTER_TICKS: u8 = 2;

pub(super) struct SilenceTimer {
    timer: LazyTimer,
    next_tick: Instant,
    ticks: u8,
}

impl SilenceTimer {
    pub fn new() -> Self {
        Self {
            timer: LazyTimer::default(),
            next_tick: Instant::now() + MAX_SILENCE,
            ticks: 0,
        }
    }

    /// Counts a tick that is due, and returns whether there was one. `cx` is woken at the next tick.
    pub fn advance(&mut self, cx: &mut Context<'_>) -> bool {
        let mut has_ticked = false;
        while self.poll_tick(cx).is_ready() {
            self.ticks = self.ticks.saturating_add(1);
            self.next_tick = Instant::now() + MAX_SILENCE;
            has_ticked = true;
        }
        has_ticked
    }

    /// Tokio would not arm the timer if this task had used up its share of polls.
    fn poll_tick(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let tick = poll_fn(|cx| self.timer.poll_until(cx, self.next_tick));
        pin!(unconstrained(tick)).poll(cx)
    }

    pub fn restart(&mut self) {
        self.ticks = 0;
    }

    pub fn is_silent(&self) -> bool {
        self.ticks >= SILENT_AFTER_TICKS
    }
}
