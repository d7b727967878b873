//! Divides a request's time into phases that leave no gap.

use std::time::Duration;

use tokio::time::Instant;

/// When each phase before the first output ended, if it has. They are in order.
#[derive(Clone, Copy)]
pub(crate) struct Phases(pub [(&'static str, Option<Instant>); 5]);

impl Phases {
    /// The phases that have ended, from `start` on.
    pub fn lengths(self, mut start: Instant) -> impl Iterator<Item = (&'static str, Duration)> {
        self.0.into_iter().filter_map(move |(phase, end)| {
            // A concurrent decode leg can send its head before prefill ends.
            let end = end?.max(start);
            Some((phase, end - std::mem::replace(&mut start, end)))
        })
    }
}
