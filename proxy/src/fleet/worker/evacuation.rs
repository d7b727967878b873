//! Paces the moving of streams off a worker, since each move costs the fleet a prefill.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// Turns are given out twice a second, so each daemon moves ten of a worker's streams a second.
const TURNS: u8 = 5;

#[derive(Default)]
pub(crate) struct Evacuation {
    turns: AtomicU8,
}

impl Evacuation {
    /// Unused turns lapse.
    pub fn renew(&self, is_on: bool) {
        self.turns.store(if is_on { TURNS } else { 0 }, Relaxed);
    }

    /// Whether a stream is to move now. It is asked whether it `is_ready` only if a turn is free.
    pub fn take_turn(&self, is_ready: impl FnOnce() -> bool) -> bool {
        let take = || {
            self.turns
                .fetch_update(Relaxed, Relaxed, |turns| turns.checked_sub(1))
        };
        self.turns.load(Relaxed) > 0 && is_ready() && take().is_ok()
    }
}
