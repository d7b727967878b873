//! Measures how fast a worker generates one answer, for estimates of answers that show no progress.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

/// It is slow, so that a tenant is not overcharged before anything has been measured.
const UNMEASURED: Duration = Duration::from_millis(100);
/// The time of a shorter answer is mostly its wait for the first token.
const MIN_TOKENS: u64 = 16;

/// The mean nanoseconds for a token, or 0.
#[derive(Default)]
pub(crate) struct OutputPace(AtomicU64);

impl OutputPace {
    pub fn record(&self, tokens: u64, took: Duration) {
        if tokens >= MIN_TOKENS {
            let new = took.as_nanos() as u64 / tokens;
            let mean = match self.0.load(Relaxed) {
                0 => new,
                old => old - old / 8 + new / 8,
            };
            self.0.store(mean, Relaxed);
        }
    }

    pub fn tokens_in(&self, time: Duration) -> u64 {
        let tokens = (time.as_nanos() as u64).checked_div(self.0.load(Relaxed));
        tokens.unwrap_or_else(|| time.div_duration_f64(UNMEASURED) as u64)
    }
}
