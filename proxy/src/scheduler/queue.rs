//! The queue that all shards share. It has a [`FairQueue`] for each thing that requests wait for.
//!
//! Only the first request of each is awake. It looks for room every millisecond, which covers every way
//! in which room can come: a leg that ends, a peer's hint or silence, a new worker.

use std::{
    collections::{HashMap, HashSet},
    mem::discriminant,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use super::{
    LaneReport, Tenant,
    order::{FairQueue, LaneKey, Waiter},
};
use crate::{error::Error, util::lock};

const LOOK_EVERY: Duration = Duration::from_millis(1);
/// Peers' reports make no more lanes than this.
const MAX_LANES: usize = 16_384;
/// A turn counts as at least this many tokens, however much of the prompt is cached.
const MIN_TOKENS: u64 = 64;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Resource {
    Permit,
    /// Room on the slots that have this name at every daemon. Only these waits concern peers.
    Prefill(u64),
    /// One shard's retry budget.
    Retry(usize),
}

pub(super) struct Claim<'a> {
    /// The prompts of one list have the same, and take one place.
    pub request: usize,
    pub tenant: Option<&'a Tenant>,
    /// Otherwise it enters even a full queue.
    pub is_bounded: bool,
}

impl Claim<'_> {
    fn lane(&self) -> LaneKey {
        let (tenant, priority) = self
            .tenant
            .map_or((0, 0), |tenant| (tenant.hash, tenant.settings.priority));
        LaneKey { tenant, priority }
    }
}

pub(crate) struct Queue {
    orders: Mutex<HashMap<Resource, FairQueue>>,
    /// Every request reads this, so it takes no lock.
    waiting_for_permits: AtomicUsize,
    /// For a tenant that has no `max_queued_requests`.
    default_size: u32,
    /// Notified when [`Self::report`] has changes.
    pub changed: Notify,
}

/// A request's place in the queue. Once it has its turn, the next request waits until this is
/// dropped, and so sees the load that this one has placed.
pub(crate) struct Place {
    queue: Arc<Queue>,
    resource: Resource,
    lane: LaneKey,
    weight: f64,
    waiter: Arc<Waiter>,
    /// What its turn counts as.
    tokens: u64,
}

impl Queue {
    pub(super) fn new(default_size: u32) -> Arc<Self> {
        Arc::new(Self {
            orders: Mutex::default(),
            waiting_for_permits: AtomicUsize::new(0),
            default_size,
            changed: Notify::new(),
        })
    }

    pub fn waiting_for_permits(&self) -> usize {
        self.waiting_for_permits.load(Relaxed)
    }

    /// Whether nobody waits for this, here or at a peer.
    pub(super) fn is_idle(&self, resource: Resource) -> bool {
        lock(&self.orders)
            .get(&resource)
            .is_none_or(FairQueue::is_idle)
    }

    /// The size is taken to be at least `least`.
    pub(super) fn check_size(
        &self,
        resource: Resource,
        claim: &Claim<'_>,
        least: u32,
    ) -> Result<(), Error> {
        self.check_size_in(&lock(&self.orders), resource, claim, least)
    }

    fn check_size_in(
        &self,
        orders: &HashMap<Resource, FairQueue>,
        resource: Resource,
        claim: &Claim<'_>,
        least: u32,
    ) -> Result<(), Error> {
        let own_size = claim
            .tenant
            .and_then(|tenant| tenant.settings.max_queued_requests);
        let alike = orders
            .iter()
            .filter(|(other, _)| discriminant(*other) == discriminant(&resource));
        let requests = alike.flat_map(|(_, order)| order.requests_of(claim.lane().tenant));
        let size = own_size.unwrap_or(self.default_size).max(least) as usize;
        // The prompts of a list count once, which is worked out only if it matters.
        if !claim.is_bounded
            || requests.clone().count() < size
            || requests.collect::<HashSet<_>>().len() < size
        {
            return Ok(());
        }
        Err(Error::Overloaded(match resource {
            Resource::Permit => "--max-concurrent-requests are running and the queue is full",
            _ => "the workers are busy and the tenant's queue is full",
        }))
    }

    /// `suits_room` says whether the request would make good use of the room that there is now.
    pub(super) fn enter(
        self: &Arc<Self>,
        resource: Resource,
        claim: Claim<'_>,
        suits_room: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Result<Box<Place>, Error> {
        let mut orders = lock(&self.orders);
        self.check_size_in(&orders, resource, &claim, 0)?;
        let lane = claim.lane();
        let waiter = Waiter::new(claim.request, Instant::now(), suits_room);
        let order = orders.entry(resource).or_default();
        order.enter(lane, waiter.clone());
        self.waiting_for_permits
            .fetch_add((resource == Resource::Permit).into(), Relaxed);
        self.changed.notify_one();
        let weight = claim.tenant.map_or(1.0, |tenant| tenant.settings.weight());
        Ok(Box::new(Place {
            queue: self.clone(),
            resource,
            lane,
            weight,
            waiter,
            tokens: 0,
        }))
    }

    /// Makes a change, and wakes whichever request is then the first.
    fn change(&self, resource: Resource, change: impl FnOnce(&mut FairQueue, Instant)) {
        let mut orders = lock(&self.orders);
        let order = orders.entry(resource).or_default();
        change(order, Instant::now());
        order.next().inspect(|waiter| waiter.wake.notify_one());
    }

    pub fn hear(&self, process: u64, report: LaneReport) {
        let lanes: usize = lock(&self.orders).values().map(FairQueue::lane_count).sum();
        if lanes < MAX_LANES {
            self.change(Resource::Prefill(report.pool), |order, now| {
                order.hear(process, report, now)
            });
        }
    }

    pub fn forget_peer(&self, process: u64) {
        (lock(&self.orders).values_mut()).for_each(|order| order.forget_peer(process));
    }

    /// Call this about once a second.
    pub fn expire(&self) {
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
            .flat_map(|(resource, order)| match *resource {
                Resource::Prefill(pool) if only_changes => order.take_changes(pool, now),
                Resource::Prefill(pool) => order.occupied_lanes(pool, now),
                Resource::Permit | Resource::Retry(_) => Vec::new(),
            });
        reports.collect()
    }

    /// For each tenant that has requests here, their number and the longest wait.
    pub fn by_tenant(&self) -> HashMap<u64, (u32, Duration)> {
        let mut tenants = HashMap::<_, (u32, Duration)>::new();
        for lane in lock(&self.orders)
            .values()
            .flat_map(|order| order.occupied_lanes(0, Instant::now()))
        {
            let (waiting, longest) = tenants.entry(lane.tenant).or_default();
            *waiting += lane.waiting;
            *longest = Duration::from_micros(lane.waited_micros.into()).max(*longest);
        }
        tenants
    }
}

impl Place {
    /// `room` counts how many requests could go now. The caller bounds the wait.
    pub(super) async fn until_turn(&self, room: impl Fn() -> usize) {
        loop {
            let is_next = self.look_if_next(&room);
            if self.waiter.has_turn() {
                return;
            } else if is_next {
                sleep(LOOK_EVERY).await;
            } else {
                self.waiter.wake.notified().await;
            }
        }
    }

    /// Returns whether the request is to look again.
    fn look_if_next(&self, room: impl Fn() -> usize) -> bool {
        let mut orders = lock(&self.queue.orders);
        let is_self = |next: &Arc<Waiter>| Arc::ptr_eq(next, &self.waiter);
        match orders.get_mut(&self.resource) {
            Some(order) if order.next().is_some_and(is_self) => {
                order.offer_room(room(), Instant::now());
                order.next().is_some_and(is_self)
            }
            _ => false,
        }
    }

    /// `tokens` are those that it has given a slot to compute.
    pub fn end_turn(mut self, tokens: u64) {
        self.tokens = tokens.max(MIN_TOKENS);
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.queue.change(self.resource, |order, now| {
            if self.waiter.has_turn() {
                order.end_turn(self.lane, self.tokens as f64 / self.weight, now);
            }
            order.leave(self.lane, &self.waiter, now);
        });
        self.queue
            .waiting_for_permits
            .fetch_sub((self.resource == Resource::Permit).into(), Relaxed);
        self.queue.changed.notify_one();
    }
}
