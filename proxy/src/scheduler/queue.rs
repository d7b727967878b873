//! A queue that all shards share. It has a [`FairQueue`] for each thing that requests wait for.
//!
//! Only the oldest request of each is awake. It looks for room at short intervals, which covers every way in
//! which room can come: a leg that ends or nearly has, a peer's hint or silence, a new worker.

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::{
    LaneReport, Tenant, WaitReason,
    order::{FairQueue, LaneKey, Waiter, WaiterId},
};
use crate::util::lock;

pub(super) const LOOK_EVERY: Duration = Duration::from_millis(1);
/// Peers' reports make no more lanes than this.
const MAX_LANES: usize = 16_384;

/// Each request carries a `T`, which says what it needs.
pub(crate) struct Queue<T> {
    /// By the name of what is waited for, which for slots is the same at every daemon.
    orders: Mutex<HashMap<u64, FairQueue<T>>>,
    /// Every request reads this, so it takes no lock.
    waiting: AtomicUsize,
    /// Notified when [`Self::report`] has changes.
    pub changed: Notify,
}

/// A request's place in the queue. Once it has its turn, the next request waits until this is
/// dropped, and so sees the load that this one has placed.
pub(crate) struct Place<T> {
    queue: Arc<Queue<T>>,
    name: u64,
    id: WaiterId,
    wake: Arc<Notify>,
    /// What its turn counts as.
    cost: f64,
}

fn lane_of(tenant: Option<&Tenant>) -> LaneKey {
    let (tenant, priority) =
        tenant.map_or((0, 0), |tenant| (tenant.hash, tenant.settings.priority));
    LaneKey { tenant, priority }
}

/// Whether the tenant has fewer than `size` requests waiting.
fn has_space<T>(orders: &HashMap<u64, FairQueue<T>>, tenant: Option<&Tenant>, size: u32) -> bool {
    let tenant = lane_of(tenant).tenant;
    let requests = orders.values().flat_map(|order| order.requests_of(tenant));
    // The prompts of a list count once, which is worked out only if it matters.
    requests.clone().count() < size as usize
        || requests.collect::<HashSet<_>>().len() < size as usize
}

impl<T> Queue<T> {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self {
            orders: Mutex::default(),
            waiting: AtomicUsize::new(0),
            changed: Notify::new(),
        })
    }

    /// How many of this daemon's requests wait.
    pub fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
    }

    /// Whether nobody waits for this, here or at a peer.
    pub(super) fn is_idle(&self, name: u64) -> bool {
        lock(&self.orders).get(&name).is_none_or(FairQueue::is_idle)
    }

    pub(super) fn has_space(&self, tenant: Option<&Tenant>, size: u32) -> bool {
        has_space(&lock(&self.orders), tenant, size)
    }

    /// Returns `None` if the tenant has `size` requests waiting already.
    pub(super) fn enter(
        self: &Arc<Self>,
        name: u64,
        tenant: Option<&Tenant>,
        size: Option<u32>,
        waiter: Waiter<T>,
    ) -> Option<Place<T>> {
        let mut orders = lock(&self.orders);
        if size.is_some_and(|size| !has_space(&orders, tenant, size)) {
            return None;
        }
        let wake = waiter.wake.clone();
        let id = orders
            .entry(name)
            .or_default()
            .enter(lane_of(tenant), waiter);
        self.waiting.fetch_add(1, Relaxed);
        self.changed.notify_one();
        Some(Place {
            queue: self.clone(),
            name,
            id,
            wake,
            cost: 0.0,
        })
    }

    /// Makes a change, and has the oldest request look again.
    fn change(&self, name: u64, change: impl FnOnce(&mut FairQueue<T>, Instant)) {
        let mut orders = lock(&self.orders);
        let order = orders.entry(name).or_default();
        change(order, Instant::now());
        order
            .oldest()
            .inspect(|(_, waiter)| waiter.wake.notify_one());
    }

    pub fn hear(&self, process: u64, report: &LaneReport) {
        let lanes: usize = lock(&self.orders).values().map(FairQueue::lane_count).sum();
        if lanes < MAX_LANES {
            self.change(report.pool, |order, now| order.hear(process, report, now));
        }
    }

    pub fn forget_peer(&self, process: u64) {
        (lock(&self.orders).values_mut()).for_each(|order| order.forget_peer(process));
    }

    pub(super) fn expire(&self) {
        lock(&self.orders).retain(|_, order| {
            order.expire(Instant::now());
            order.lane_count() > 0
        });
    }

    /// With `only_changes`, the lanes that peers have yet to hear of. Otherwise those in which this daemon has requests.
    pub fn report(&self, only_changes: bool) -> Vec<LaneReport> {
        let (mut orders, now) = (lock(&self.orders), Instant::now());
        let reports = orders
            .iter_mut()
            .flat_map(|(&pool, order)| match only_changes {
                true => order.take_changes(pool, now),
                false => order.occupied_lanes(pool, now),
            });
        reports.collect()
    }

    pub(super) fn read<R>(&self, read: impl FnOnce(&HashMap<u64, FairQueue<T>>) -> R) -> R {
        read(&lock(&self.orders))
    }
}

impl<T> Place<T> {
    /// `look` may give some request its turn, and says when to look again. Returns whether the request had
    /// to wait. The caller bounds that.
    pub(super) async fn until_turn(
        &self,
        look: impl Fn(&mut FairQueue<T>, Instant) -> Duration,
    ) -> bool {
        let mut has_waited = false;
        loop {
            let pause = self.with_order(|order| {
                let is_oldest = order.oldest().is_some_and(|(oldest, _)| oldest == self.id);
                let looks = order.turn().is_none() && (is_oldest || !has_waited);
                let pause = looks.then(|| look(order, Instant::now()));
                (order.turn() != Some(self.id)).then_some(pause.filter(|_| is_oldest))
            });
            match pause {
                None => return has_waited,
                Some(None) => self.wake.notified().await,
                Some(Some(pause)) => drop(timeout(pause, self.wake.notified()).await),
            }
            has_waited = true;
        }
    }

    fn with_order<R>(&self, use_it: impl FnOnce(&mut FairQueue<T>) -> R) -> R {
        use_it(lock(&self.queue.orders).entry(self.name).or_default())
    }

    pub(super) fn read<R>(&self, read: impl FnOnce(&T, WaitReason) -> R) -> Option<R> {
        self.with_order(|order| {
            let waiter = order.waiter(self.id)?;
            Some(read(&waiter.job, order.reason_for(waiter)))
        })
    }

    /// Changes what the request needs. If it has its turn, it gives that up.
    pub(super) fn edit(&self, edit: impl FnOnce(&mut Waiter<T>)) {
        self.queue.change(self.name, |order, now| {
            order.edit(self.id, edit);
            order.end_turn(self.id, 0.0, now);
        });
    }

    /// `cost` is what it has taken, divided by its tenant's weight.
    pub(super) fn end_turn(mut self, cost: f64) {
        self.cost = cost;
    }
}

impl<T> Drop for Place<T> {
    fn drop(&mut self) {
        self.queue.change(self.name, |order, now| {
            order.end_turn(self.id, self.cost, now);
            order.leave(self.id, now);
        });
        self.queue.waiting.fetch_sub(1, Relaxed);
        self.queue.changed.notify_one();
    }
}
