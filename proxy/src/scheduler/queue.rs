//! The queue that all shards share.
//!
//! Only the first request of a pool is awake. It looks for room every millisecond, which covers every
//! way in which room can come: a leg that ends, a peer's hint or silence, a new worker. The slots'
//! backlog keeps them busy meanwhile.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::order::{FairQueue, LaneKey, LaneReport, Waiter};
use crate::{config::Limits, error::Error, scheduler::tenants::Tenant, util::lock};

const LOOK_EVERY: Duration = Duration::from_millis(1);
/// Peers' reports make no more lanes than this.
const MAX_LANES: usize = 16_384;
/// A request counts as at least this many tokens, however much of it is cached.
const MIN_TOKENS: u64 = 64;

pub(crate) struct Queue {
    pools: Mutex<HashMap<u64, FairQueue>>,
    /// For a tenant that has no `max_queued_requests`.
    default_size: u32,
    max_wait: Duration,
    /// Notified when [`Self::take_changes`] has something.
    pub changed: Notify,
}

/// A request's place in the queue. Once it has its turn, the next request waits until this is
/// dropped, and so sees the load that this one has placed.
pub(crate) struct Place {
    queue: Arc<Queue>,
    pool: u64,
    lane: LaneKey,
    weight: f64,
    waiter: Arc<Waiter>,
    /// What its turn counts as.
    tokens: u64,
}

impl Queue {
    pub fn new(limits: &Limits) -> Arc<Self> {
        Arc::new(Self {
            pools: Mutex::default(),
            default_size: limits.queue_size,
            max_wait: limits.queue_timeout,
            changed: Notify::new(),
        })
    }

    /// Whether nobody waits for the slots of this pool, here or at a peer.
    pub fn is_idle(&self, pool: u64) -> bool {
        lock(&self.pools).get(&pool).is_none_or(FairQueue::is_idle)
    }

    /// Refuses a list of prompts if its tenant has requests here, and no place for more.
    pub fn check_for_room(&self, tenant: &Tenant) -> Result<(), Error> {
        self.check_size(&lock(&self.pools), tenant, 1)
    }

    fn check_size(
        &self,
        pools: &HashMap<u64, FairQueue>,
        tenant: &Tenant,
        least: u32,
    ) -> Result<(), Error> {
        let size = tenant
            .settings
            .max_queued_requests
            .unwrap_or(self.default_size);
        let waiting: usize = pools.values().map(|pool| pool.waiting(tenant.hash)).sum();
        match waiting < size.max(least) as usize {
            true => Ok(()),
            false => Err(Error::Overloaded(
                "the workers are busy and the tenant's queue is full",
            )),
        }
    }

    /// `suits_room` says whether the request would make good use of the room that there is now. Unless
    /// `is_bounded`, it enters even a full queue.
    pub fn enter(
        self: &Arc<Self>,
        pool: u64,
        tenant: &Tenant,
        is_bounded: bool,
        suits_room: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Result<Box<Place>, Error> {
        let mut pools = lock(&self.pools);
        if is_bounded {
            self.check_size(&pools, tenant, 0)?;
        }
        let lane = LaneKey {
            tenant: tenant.hash,
            priority: tenant.settings.priority,
        };
        let waiter = Waiter::new(suits_room);
        pools.entry(pool).or_default().enter(lane, waiter.clone());
        self.changed.notify_one();
        Ok(Box::new(Place {
            queue: self.clone(),
            pool,
            lane,
            weight: tenant.settings.weight(),
            waiter,
            tokens: 0,
        }))
    }

    /// Makes a change, and wakes whichever request is then the first.
    fn change(&self, pool: u64, change: impl FnOnce(&mut FairQueue)) {
        let mut pools = lock(&self.pools);
        let pool = pools.entry(pool).or_default();
        change(pool);
        pool.next().inspect(|waiter| waiter.wake.notify_one());
    }

    pub fn hear(&self, process: u64, report: LaneReport) {
        let lanes: usize = lock(&self.pools).values().map(FairQueue::lane_count).sum();
        if lanes < MAX_LANES {
            self.change(report.pool, |pool| {
                pool.hear(process, report, Instant::now())
            });
        }
    }

    pub fn forget_peer(&self, process: u64) {
        (lock(&self.pools).values_mut()).for_each(|pool| pool.forget_peer(process));
    }

    /// Call this about once a second.
    pub fn expire(&self) {
        lock(&self.pools).retain(|_, pool| {
            pool.expire(Instant::now());
            pool.lane_count() > 0
        });
    }

    pub fn take_changes(&self) -> Vec<LaneReport> {
        let (mut pools, now) = (lock(&self.pools), Instant::now());
        let changes = pools
            .iter_mut()
            .flat_map(|(&key, pool)| pool.take_changes(key, now));
        changes.collect()
    }

    /// The lanes in which this daemon has requests.
    pub fn occupied_lanes(&self) -> Vec<LaneReport> {
        let (pools, now) = (lock(&self.pools), Instant::now());
        let lanes = pools
            .iter()
            .flat_map(|(&key, pool)| pool.occupied_lanes(key, now));
        lanes.collect()
    }

    /// For each tenant that has requests here, their number and the longest wait.
    pub fn by_tenant(&self) -> HashMap<u64, (u32, Duration)> {
        let mut tenants = HashMap::<_, (u32, Duration)>::new();
        for lane in self.occupied_lanes() {
            let (waiting, longest) = tenants.entry(lane.tenant).or_default();
            *waiting += lane.waiting;
            *longest = Duration::from_micros(lane.waited_micros.into()).max(*longest);
        }
        tenants
    }
}

impl Place {
    /// `room` counts the slots that can take a request.
    pub async fn until_turn(&self, room: impl Fn() -> usize) -> Result<(), Error> {
        let wait = async {
            loop {
                let is_next = self.look_if_next(&room);
                match (self.waiter.has_turn(), is_next) {
                    (true, _) => return,
                    (false, true) => sleep(LOOK_EVERY).await,
                    (false, false) => self.waiter.wake.notified().await,
                }
            }
        };
        let late = Error::Overloaded("no worker had room within --queue-timeout-secs");
        timeout(self.queue.max_wait, wait).await.map_err(|_| late)
    }

    /// Returns whether the request is to look again.
    fn look_if_next(&self, room: impl Fn() -> usize) -> bool {
        let mut pools = lock(&self.queue.pools);
        let is_next = |pool: &FairQueue| {
            pool.next()
                .is_some_and(|next| Arc::ptr_eq(next, &self.waiter))
        };
        pools
            .get_mut(&self.pool)
            .filter(|pool| is_next(pool))
            .is_some_and(|pool| {
                pool.offer_room(room(), Instant::now());
                is_next(pool)
            })
    }

    /// Ends the turn of a request that has given a slot this many tokens to compute.
    pub fn placed(mut self, tokens: u64) {
        self.tokens = tokens.max(MIN_TOKENS);
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let now = Instant::now();
        self.queue.change(self.pool, |pool| {
            if self.waiter.has_turn() {
                pool.end_turn(self.lane, self.tokens as f64 / self.weight, now);
            }
            pool.leave(self.lane, &self.waiter, now);
        });
        self.queue.changed.notify_one();
    }
}
