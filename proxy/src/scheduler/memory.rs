//! Counts what requests keep in memory against `--max-buffered-bytes`.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::Tenant;
use crate::error::Error;

/// How long an answer waits for room.
const ANSWER_PATIENCE: Duration = Duration::from_secs(5);
const LOOK_EVERY: Duration = Duration::from_millis(10);

pub(crate) struct BufferBudget {
    limit: AtomicUsize,
    used: AtomicUsize,
    /// What no request needs any more, but a helper has yet to free. That makes uploads wait, and
    /// does not refuse them.
    unfreed: AtomicUsize,
    has_freed: Notify,
}

impl BufferBudget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit: limit.into(),
            used: AtomicUsize::new(0),
            unfreed: AtomicUsize::new(0),
            has_freed: Notify::new(),
        })
    }

    pub(super) fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn resident(&self) -> usize {
        self.used() + self.unfreed.load(Relaxed)
    }

    pub fn is_overdrawn(&self) -> bool {
        self.resident() > self.limit.load(Relaxed)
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
}

fn spent() -> Error {
    Error::Unavailable("the proxy holds too many request bodies (--max-buffered-bytes)".into())
}

/// A share of the budget, which is returned when this is dropped.
pub(crate) struct Charge {
    pub budget: Arc<BufferBudget>,
    tenant: Option<Arc<Tenant>>,
    bytes: usize,
}

impl Charge {
    pub fn new(budget: &Arc<BufferBudget>, tenant: Option<Arc<Tenant>>) -> Self {
        Self {
            budget: budget.clone(),
            tenant,
            bytes: 0,
        }
    }

    /// Reserves nothing.
    pub fn check_for_room(&self, bytes: usize) -> Result<(), Error> {
        let fits = self.budget.used().saturating_add(bytes) <= self.ceiling(bytes);
        fits.then_some(()).ok_or_else(spent)
    }

    pub fn add(&mut self, bytes: usize) -> Result<(), Error> {
        self.add_within(bytes, self.ceiling(bytes))
            .then_some(())
            .ok_or_else(spent)
    }

    /// For memory that a request can do without. It leaves a quarter of the budget to new requests.
    pub fn try_raise_to(&mut self, total: usize) -> bool {
        let more = total.saturating_sub(self.bytes);
        more == 0
            || self.add_within(
                more,
                self.ceiling(more)
                    .min(self.budget.limit.load(Relaxed) / 4 * 3),
            )
    }

    /// For an answer, which has cost too much to be refused at once. It takes at most half of what its
    /// request's body of `beside` bytes leaves. Returns what it has been given.
    pub async fn wait_for_up_to(&mut self, bytes: usize, beside: usize) -> Option<usize> {
        let bytes = bytes.min(self.budget.limit.load(Relaxed).saturating_sub(beside) / 2);
        let wait = async {
            while self.add(bytes).is_err() {
                sleep(LOOK_EVERY).await;
            }
        };
        timeout(ANSWER_PATIENCE, wait).await.ok().map(|()| bytes)
    }

    /// For memory that is taken already, and that only a broken stream could free. Others are refused instead.
    pub fn overdraw(mut self, bytes: Bytes) -> Bytes {
        self.add_within(bytes.len(), usize::MAX);
        self.attach(bytes)
    }

    pub fn lower_to(&mut self, total: usize) {
        let freed = self.bytes.saturating_sub(total);
        self.bytes -= freed;
        self.budget.used.fetch_sub(freed, Relaxed);
        if let Some(tenant) = &self.tenant {
            tenant.update(|account| account.memory -= freed);
        }
    }

    /// The charge then lasts as long as any slice of the result.
    pub fn attach(self, bytes: Bytes) -> Bytes {
        struct Charged(
            Bytes,
            #[expect(dead_code, reason = "it is only dropped")] Charge,
        );
        impl AsRef<[u8]> for Charged {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        Bytes::from_owner(Charged(bytes, self))
    }

    /// How full the budget may be after this many more bytes.
    fn ceiling(&self, more: usize) -> usize {
        let limit = self.budget.limit.load(Relaxed);
        let Some(tenant) = &self.tenant else {
            return limit;
        };
        let part =
            tenant.ceiling(|account, _| account.memory.saturating_add(more) as f64 / limit as f64);
        (limit as f64 * part) as usize
    }

    /// For memory that will outlast this charge.
    pub fn as_unfreed(&self) -> Unfreed {
        let (budget, bytes) = (self.budget.clone(), self.bytes);
        budget.unfreed.fetch_add(bytes, Relaxed);
        Unfreed { budget, bytes }
    }

    fn add_within(&mut self, bytes: usize, ceiling: usize) -> bool {
        let add = |used: usize| used.checked_add(bytes).filter(|&total| total <= ceiling);
        let fits = self.budget.used.fetch_update(Relaxed, Relaxed, add).is_ok();
        if fits {
            self.bytes += bytes;
            if let Some(tenant) = &self.tenant {
                tenant.update(|account| account.memory += bytes);
            }
        }
        fits
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.lower_to(0);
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
