//! One life of a simulated engine: its clock, its KV blocks and its transfers.

use std::{
    cell::{Cell, RefCell},
    collections::{HashSet, VecDeque},
    sync::Arc,
};

use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep, sleep_until},
};

use super::{Fault, Shared, SimConfig, consumer::Consumer, post::Post, producer::Producer};

const TOKENS_PER_BLOCK: u64 = 16;

pub(super) struct Engine {
    pub config: SimConfig,
    pub shared: Arc<Shared>,
    /// Differs after a restart, which makes old block ids useless.
    pub boot: u64,
    pub post: Post,
    pub producer: Producer,
    pub consumer: Consumer,
    pub crashed: Notify,
    pub seen_transfers: RecentIds,
    pub stored_responses: RecentIds,
    pools: Vec<Arc<Semaphore>>,
    next_rank: Cell<u16>,
    started: Instant,
}

impl Engine {
    pub fn new(config: SimConfig, shared: Arc<Shared>) -> Self {
        Self {
            pools: (0..config.dp)
                .map(|_| Arc::new(Semaphore::new(config.blocks as usize)))
                .collect(),
            config,
            shared,
            boot: fastrand::u64(1..1 << 31),
            post: Post::start(),
            producer: Producer::default(),
            consumer: Consumer::default(),
            crashed: Notify::new(),
            seen_transfers: RecentIds::default(),
            stored_responses: RecentIds::default(),
            next_rank: Cell::new(0),
            started: Instant::now(),
        }
    }

    pub fn has(&self, fault: Fault) -> bool {
        self.shared.faults.lock().unwrap().has(fault)
    }

    pub fn violation(&self, what: impl std::fmt::Display) {
        self.shared.observed.violation(format!(
            "{:?} {}: {what}",
            self.config.role, self.config.port
        ));
    }

    /// Records a violation unless `holds`.
    pub fn expect(&self, holds: bool, otherwise: &str) {
        if !holds {
            self.violation(otherwise);
        }
    }

    pub fn choose_rank(&self) -> u16 {
        self.next_rank
            .replace((self.next_rank.get() + 1) % self.config.ranks().len() as u16)
    }

    /// A rank's engine id, for NIXL and Mooncake.
    pub fn id_of(&self, rank: u16) -> String {
        match self.config.dp {
            1 => format!("engine-{}", self.boot),
            _ => format!("engine-{}_dp{rank}", self.boot),
        }
    }

    /// Waits until the rank has room.
    pub async fn allocate(&self, rank: u16, tokens: u64) -> Blocks {
        let count = tokens
            .div_ceil(TOKENS_PER_BLOCK)
            .min(self.config.blocks.into()) as u32;
        let pool = self.pools[usize::from(rank)].clone();
        let permit = pool
            .acquire_many_owned(count)
            .await
            .expect("pools are never closed");
        self.shared.observed.blocks_used.add(count.into());
        Blocks {
            permit,
            shared: self.shared.clone(),
        }
    }

    /// All streams get their tokens on the same ticks, as in a batch.
    pub async fn next_step(&self) {
        let step = self.config.step.as_nanos();
        if let Some(steps) = self.started.elapsed().as_nanos().checked_div(step) {
            sleep_until(self.started + self.config.step * (steps as u32 + 1)).await;
        }
    }
}

/// Unlike `sleep`, this takes no time at all for zero.
pub(super) async fn take(time: std::time::Duration) {
    if !time.is_zero() {
        sleep(time).await;
    }
}

pub(super) struct Blocks {
    permit: OwnedSemaphorePermit,
    shared: Arc<Shared>,
}

impl Drop for Blocks {
    fn drop(&mut self) {
        self.shared
            .observed
            .blocks_used
            .subtract(self.permit.num_permits() as u64);
    }
}

/// The last ids that were added.
#[derive(Default)]
pub(super) struct RecentIds(RefCell<(HashSet<String>, VecDeque<String>)>);

impl RecentIds {
    const CAPACITY: usize = 65_536;

    /// False if it was there already.
    pub fn insert(&self, id: &str) -> bool {
        let (set, order) = &mut *self.0.borrow_mut();
        if !set.insert(id.to_owned()) {
            return false;
        }
        order.push_back(id.to_owned());
        if order.len() > Self::CAPACITY {
            set.remove(&order.pop_front().unwrap_or_default());
        }
        true
    }

    pub fn contains(&self, id: &str) -> bool {
        self.0.borrow().0.contains(id)
    }
}
