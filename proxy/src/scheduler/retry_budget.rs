//! Keeps retries from multiplying the load on a fleet that is failing everywhere. Each shard has a budget.

use std::cell::RefCell;

use tokio::time::Instant;

use super::bucket::TokenBucket;
use crate::observe::series;

/// Enough for the requests that are waiting on a worker when it dies.
const BURST: f64 = 512.0;
const PER_REQUEST: f64 = 0.2;
const PER_SECOND: f64 = 10.0;

#[derive(Default)]
pub(crate) struct RetryBudget(RefCell<TokenBucket>);

impl RetryBudget {
    pub fn refill_for_a_request(&self) {
        self.refund(PER_REQUEST);
    }

    pub fn refund(&self, retries: f64) {
        self.0.borrow_mut().add(-retries);
    }

    pub(super) fn has_room(&self, now: Instant) -> bool {
        self.0.borrow_mut().used(PER_SECOND, now) + 1.0 <= BURST
    }

    pub fn withdraw(&self, now: Instant) -> bool {
        let is_covered = self.has_room(now);
        if is_covered {
            self.0.borrow_mut().add(1.0);
        } else {
            metrics::counter!(series::RETRY_BUDGET_EXHAUSTED).increment(1);
        }
        is_covered
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_budget_allows_a_burst_and_then_a_fifth_of_the_requests() {
        let (budget, now) = (RetryBudget::default(), Instant::now());
        assert_eq!((0..2000).filter(|_| budget.withdraw(now)).count(), 512);
        let earned = (0..1001).filter(|_| {
            budget.refill_for_a_request();
            budget.withdraw(now)
        });
        assert_eq!(earned.count(), 200);
    }
}
