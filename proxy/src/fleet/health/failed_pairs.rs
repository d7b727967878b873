//! Counts a prefill worker's failed transfers by their decode worker. Two workers can each be sound
//! and still fail together, as when the network between them is broken.

use std::sync::{
    Mutex,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tokio::time::Instant;

use crate::{config::Breaker, fleet::WorkerId, util::lock};

/// Past this, the pair that failed longest ago is forgotten.
const MAX_PAIRS: usize = 16;

#[derive(Default)]
pub(crate) struct FailedPairs {
    /// Whether any pair's latest transfer failed. Most requests read only this.
    has_streak: AtomicBool,
    /// The pair that failed last comes first.
    pairs: Mutex<Vec<FailedPair>>,
}

struct FailedPair {
    decode: WorkerId,
    decode_name: String,
    total: u64,
    in_a_row: u32,
    last_failed: Instant,
    /// Whether prefill has had no good transfer since, with any decode worker.
    is_unanswered: bool,
}

impl FailedPairs {
    /// Returns how many decode workers have failed since prefill's last good transfer.
    pub fn count_failure(&self, decode: WorkerId, decode_name: &str) -> usize {
        let mut pairs = lock(&self.pairs);
        let known = pairs.extract_if(.., |pair| pair.decode == decode).next();
        let (total, in_a_row) = known.map_or((0, 0), |pair| (pair.total, pair.in_a_row));
        pairs.truncate(MAX_PAIRS - 1);
        let pair = FailedPair {
            decode,
            decode_name: decode_name.to_owned(),
            total: total + 1,
            in_a_row: in_a_row.saturating_add(1),
            last_failed: Instant::now(),
            is_unanswered: true,
        };
        pairs.insert(0, pair);
        self.has_streak.store(true, Relaxed);
        pairs.iter().filter(|pair| pair.is_unanswered).count()
    }

    pub fn count_success(&self, decode: WorkerId, breaker: &Breaker) {
        if !self.has_streak.load(Relaxed) {
            return;
        }
        let mut pairs = lock(&self.pairs);
        for pair in pairs.iter_mut() {
            pair.is_unanswered = false;
            if pair.decode == decode || pair.last_failed.elapsed() > breaker.window {
                pair.in_a_row = 0;
            }
        }
        self.has_streak
            .store(pairs.iter().any(|pair| pair.in_a_row > 0), Relaxed);
    }

    /// A pair is avoided after as many failures as would eject a worker, and for as long.
    pub fn to_avoid(&self, breaker: &Breaker) -> Vec<WorkerId> {
        if !self.has_streak.load(Relaxed) || breaker.disabled {
            return Vec::new();
        }
        let pairs = lock(&self.pairs);
        let broken = pairs.iter().filter(|pair| {
            pair.in_a_row >= breaker.failure_threshold
                && pair.last_failed.elapsed() < breaker.ejection
        });
        broken.map(|pair| pair.decode).collect()
    }

    /// Each decode worker's name, with its number of failures.
    pub fn totals(&self) -> Vec<(String, u64)> {
        let pairs = lock(&self.pairs);
        pairs
            .iter()
            .map(|pair| (pair.decode_name.clone(), pair.total))
            .collect()
    }
}
