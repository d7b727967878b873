//! Counts what requests keep in memory against `--max-buffered-bytes`.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{sync::Notify, time::timeout};

use crate::error::Error;

pub(crate) struct BufferBudget {
    limit: usize,
    used: AtomicUsize,
    /// What no request needs any more, but a helper has yet to free. That makes uploads wait, and
    /// does not refuse them.
    unfreed: AtomicUsize,
    has_freed: Notify,
}

impl BufferBudget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit,
            used: AtomicUsize::new(0),
            unfreed: AtomicUsize::new(0),
            has_freed: Notify::new(),
        })
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn resident(&self) -> usize {
        self.used() + self.unfreed.load(Relaxed)
    }

    pub fn is_overdrawn(&self) -> bool {
        self.resident() > self.limit
    }

    /// Waits until helpers have freed enough for the rest to be within the limit.
    pub async fn until_within_limit(&self, patience: Duration) -> Result<(), Error> {
        let wait = async {
            loop {
                let has_freed = self.has_freed.notified();
                if !self.is_overdrawn() {
                    return;
                }
                has_freed.await;
            }
        };
        timeout(patience, wait).await.map_err(|_| spent())
    }

    /// Reserves nothing.
    pub fn check_for_room(&self, bytes: usize) -> Result<(), Error> {
        let fits = self.used().saturating_add(bytes) <= self.limit;
        fits.then_some(()).ok_or_else(spent)
    }
}

fn spent() -> Error {
    Error::Unavailable("the proxy holds too many request bodies (--max-buffered-bytes)".into())
}

/// A share of the budget, which is returned when this is dropped.
pub(crate) struct Charge {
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

    /// For memory that will outlast this charge.
    pub fn as_unfreed(&self) -> Unfreed {
        let (budget, bytes) = (self.budget.clone(), self.bytes);
        budget.unfreed.fetch_add(bytes, Relaxed);
        Unfreed { budget, bytes }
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

/// Memory that a helper has yet to free. It counts as freed when this is dropped.
pub(crate) struct Unfreed {
    budget: Arc<BufferBudget>,
    bytes: usize,
}

impl Unfreed {
    pub fn lower_to(&mut self, bytes: usize) {
        let freed = self.bytes.saturating_sub(bytes);
        self.bytes -= freed;
        self.budget.unfreed.fetch_sub(freed, Relaxed);
        self.budget.has_freed.notify_waiters();
    }
}

impl Drop for Unfreed {
    fn drop(&mut self) {
        self.lower_to(0);
    }
}
