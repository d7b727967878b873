//! The token bucket of every limit on a rate. It holds what has been used rather than what is left, so
//! that its rate and its size can change without changing a debt.

use tokio::time::Instant;

#[derive(Clone, Copy, Default)]
pub(crate) struct TokenBucket {
    used: f64,
    /// When `used` was right.
    at: Option<Instant>,
}

impl TokenBucket {
    /// What has not been refilled by `now`.
    pub fn used(&mut self, per_second: f64, now: Instant) -> f64 {
        let elapsed = self.at.map_or(0.0, |at| (now - at).as_secs_f64());
        self.at = self.at.max(Some(now));
        self.add(-elapsed * per_second);
        self.used
    }

    /// A negative amount is a refund, which fills the bucket at most.
    pub fn add(&mut self, amount: f64) {
        self.used = (self.used + amount).max(0.0);
    }
}
