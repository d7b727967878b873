//! Counts what requests keep in memory against `--max-buffered-bytes`.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::error::Error;

pub(crate) struct BufferBudget {
    limit: usize,
    used: AtomicUsize,
}

impl BufferBudget {
    pub(super) fn new(limit: usize) -> Arc<Self> {
        let used = AtomicUsize::new(0);
        Arc::new(Self { limit, used })
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// Reserves nothing.
    pub(super) fn check_for_room(&self, bytes: usize) -> Result<(), Error> {
        let fits = self.used().saturating_add(bytes) <= self.limit;
        fits.then_some(()).ok_or_else(spent)
    }
}

fn spent() -> Error {
    Error::Unavailable("the proxy holds too many request bodies (--max-buffered-bytes)".into())
}

/// A share of the budget, which is returned when this is dropped.
pub(super) struct Charge {
    budget: Arc<BufferBudget>,
    bytes: usize,
}

impl Charge {
    pub fn new(budget: &Arc<BufferBudget>) -> Self {
        let budget = budget.clone();
        Self { budget, bytes: 0 }
    }

    pub fn add(&mut self, bytes: usize) -> Result<(), Error> {
        let fits = self.add_within(bytes, self.budget.limit);
        fits.then_some(()).ok_or_else(spent)
    }

    /// For memory that a request can do without. It leaves a quarter of the budget to new requests.
    pub fn try_raise_to(&mut self, total: usize) -> bool {
        total <= self.bytes || self.add_within(total - self.bytes, self.budget.limit / 4 * 3)
    }

    fn add_within(&mut self, bytes: usize, limit: usize) -> bool {
        let add = |used: usize| used.checked_add(bytes).filter(|&total| total <= limit);
        let fits = self.budget.used.fetch_update(Relaxed, Relaxed, add).is_ok();
        if fits {
            self.bytes += bytes;
        }
        fits
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Relaxed);
    }
}
