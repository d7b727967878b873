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

use super::{
    Fault, Shared, SimConfig,
    cache::{RankCache, TOKENS_PER_BLOCK},
    consumer::Consumer,
    post::Post,
    producer::Producer,
    request::Request,
};

pub(super) struct Rank {
    pub pool: Arc<Semaphore>,
    pub running: Cell<u64>,
    pub prompt_tokens: Cell<u64>,
}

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
    pub adapters: RefCell<Vec<String>>,
    pub ranks: Vec<Rank>,
    next_rank: Cell<u16>,
    pub started: Instant,
}

impl Engine {
    pub fn new(config: SimConfig, shared: Arc<Shared>) -> Self {
        let rank = |_| Rank {
            pool: Arc::new(Semaphore::new(config.blocks as usize)),
            running: 0.into(),
            prompt_tokens: 0.into(),
        };
        let engine = Self {
            ranks: (0..config.dp).map(rank).collect(),
            adapters: config.lora.clone().into(),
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
        };
        engine.empty_caches();
        engine
    }

    pub fn empty_caches(&self) {
        *self.shared.observed.caches.lock().unwrap() =
            self.ranks.iter().map(|_| RankCache::default()).collect();
    }

    /// Like vLLM's check of a request's model, this loads an adapter that a resolver finds.
    pub fn serves(&self, model: &str) -> bool {
        let is_in = |names: &[String]| names.iter().any(|name| name == model);
        let mut adapters = self.adapters.borrow_mut();
        if is_in(&self.config.resolvable_lora) && !is_in(&adapters) {
            adapters.push(model.to_owned());
        }
        model == self.config.model || is_in(&adapters)
    }

    /// Takes the time that a prompt needs, and returns how many of its tokens were cached.
    pub async fn compute(&self, rank: u16, request: &Request) -> u64 {
        let (observed, rank) = (&self.shared.observed, usize::from(rank));
        self.ranks[rank]
            .prompt_tokens
            .update(|tokens| tokens + request.prompt_tokens);
        let mut cached = self.config.cached_tokens;
        if let Some(chain) = &request.chain {
            let done;
            (cached, done) = observed.caches.lock().unwrap()[rank].enqueue(chain, &self.config);
            observed.tokens_cached.add(cached);
            observed.tokens_computed.add(chain.tokens - cached);
            sleep_until(done).await;
        }
        take(self.config.prefill_time).await;
        cached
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
        let pool = self.ranks[usize::from(rank)].pool.clone();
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
