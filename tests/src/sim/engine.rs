//! One life of a simulated engine: its clock, its KV blocks and its transfers.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    io,
    net::IpAddr,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::Waker,
    time::SystemTime,
};

use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep, sleep_until},
};

use super::{
    Fault, Shared, SimConfig,
    cache::{CacheChange, RankCache, TOKENS_PER_BLOCK},
    consumer::Consumer,
    kv_publisher::KvPublisher,
    model::Digest,
    peer::Peer,
    post::Post,
    producer::Producer,
    request::Request,
};
use crate::sim::kv::rooms::Rooms;

pub(crate) struct Rank {
    pub pool: Arc<Semaphore>,
    pub sequences: Arc<Semaphore>,
    /// Requests that wait for one of those count as running here too.
    pub running: Cell<u64>,
    pub prompt_tokens: Cell<u64>,
}

pub(crate) struct Engine {
    pub config: SimConfig,
    pub shared: Arc<Shared>,
    /// Differs after a restart, which makes old block ids useless.
    pub boot: u64,
    pub post: Post,
    pub producer: Producer,
    pub consumer: Consumer,
    pub rooms: Rooms,
    pub crashed: Notify,
    /// The verdict of SGLang's last `/health`.
    pub failed_test: Cell<bool>,
    pub seen_transfers: RecentIds,
    pub stored_responses: RecentIds,
    /// Each background response as it stands, by its id.
    pub background: RefCell<HashMap<String, serde_json::Value>>,
    pub adapters: RefCell<Vec<String>>,
    /// The prompts whose cached KV came from a late READ, by rank and salt.
    pub spoiled: RefCell<HashSet<(u16, Option<String>, Digest)>>,
    /// The connections that wait for the fault `stalled` to end.
    pub stalled: RefCell<Vec<Waker>>,
    pub ranks: Vec<Rank>,
    /// By rank. It is empty unless KV events are on.
    pub publishers: BTreeMap<u16, Rc<KvPublisher>>,
    next_rank: Cell<u16>,
    started: Instant,
    pub started_at: SystemTime,
    /// The `boot` that each MoRI-IO peer had when it was first met, by its handshake address.
    peers: RefCell<HashMap<(IpAddr, u16), u64>>,
}

impl Engine {
    pub fn new(config: SimConfig, shared: Arc<Shared>) -> io::Result<Self> {
        *shared.observed.caches.lock().unwrap() =
            (0..config.dp).map(|_| RankCache::default()).collect();
        let mut publishers = BTreeMap::new();
        for rank in config.ranks().filter(|_| config.kv_events) {
            publishers.insert(rank, KvPublisher::start(&config, shared.clone(), rank)?);
        }
        let rank = |_| Rank {
            pool: Arc::new(Semaphore::new(config.blocks as usize)),
            sequences: Arc::new(Semaphore::new(config.max_num_seqs as usize)),
            running: 0.into(),
            prompt_tokens: 0.into(),
        };
        Ok(Self {
            publishers,
            ranks: (0..config.dp).map(rank).collect(),
            adapters: config.lora.clone().into(),
            // Servers with one rank each are parts of one start of their instance.
            boot: match config.own_rank {
                Some(_) => config.notify_port.into(),
                None => fastrand::u64(1..1 << 31),
            },
            config,
            shared,
            post: Post::start(),
            producer: Producer::default(),
            consumer: Consumer::default(),
            rooms: Rooms::default(),
            spoiled: RefCell::default(),
            stalled: RefCell::default(),
            crashed: Notify::new(),
            failed_test: Cell::new(false),
            seen_transfers: RecentIds::default(),
            stored_responses: RecentIds::default(),
            background: RefCell::default(),
            next_rank: Cell::new(0),
            started: Instant::now(),
            started_at: SystemTime::now(),
            peers: RefCell::default(),
        })
    }

    pub fn weights(&self) -> u64 {
        self.config.weights + self.shared.training_steps.load(Relaxed)
    }

    pub fn empty_caches(&self) {
        self.shared
            .observed
            .caches
            .lock()
            .unwrap()
            .fill_with(RankCache::default);
        for publisher in self.publishers.values() {
            publisher.note_cleared();
        }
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
        let (observed, config) = (&self.shared.observed, &self.config);
        self.ranks[usize::from(rank)]
            .prompt_tokens
            .update(|tokens| tokens + request.prompt_tokens);
        let mut cached = self.config.cached_tokens;
        if let Some(chain) = &request.chain {
            let (change, done) = {
                let cache = &mut observed.caches.lock().unwrap()[usize::from(rank)];
                let change = cache.store(chain, config);
                cached = change.cached_tokens;
                (change, cache.enqueue(chain.tokens - cached, config))
            };
            self.report(rank, request, &change, Some(done + config.prefill_time));
            observed.tokens_cached.add(cached);
            observed.tokens_computed.add(chain.tokens - cached);
            sleep_until(done).await;
        }
        take(self.config.prefill_time).await;
        cached
    }

    /// Caches a prompt whose KV has come from prefill.
    pub fn store_fetched(&self, rank: u16, request: &Request) {
        let observed = &self.shared.observed;
        let Some(chain) = request.chain.as_ref().filter(|_| !self.config.hybrid) else {
            return observed.tokens_fetched.add(request.prompt_tokens);
        };
        let change = observed.caches.lock().unwrap()[usize::from(rank)].store(chain, &self.config);
        observed
            .tokens_fetched
            .add(chain.tokens - change.cached_tokens);
        self.report(rank, request, &change, None);
    }

    /// Schedules a change's events. A prompt that is computed arrives in chunks until `done`, and
    /// one that was transferred is there at once.
    fn report(&self, rank: u16, request: &Request, change: &CacheChange, done: Option<Instant>) {
        let (Some(chain), Some(fields)) = (&request.chain, &request.event_fields) else {
            return;
        };
        for step in fields.steps(chain, change, done.and(self.config.kv_chunk_tokens)) {
            let time_left = self.config.token_time * step.tokens_left as u32;
            let due = done.map_or_else(Instant::now, |done| done - time_left);
            self.publishers[&rank].schedule(due, step.events);
        }
    }

    /// Whether a MoRI-IO transfer with this peer would use the memory keys of its earlier process.
    /// Each node of an instance is a process of its own.
    pub fn has_stale_keys_for(&self, peer: &Peer, rank: u16, boot: u64) -> bool {
        let address = (peer.host_of(rank), peer.handshake_port);
        let is_stale = self.config.mode.is_moriio()
            && *self.peers.borrow_mut().entry(address).or_insert(boot) != boot;
        self.shared.observed.stale_transfers.add(is_stale.into());
        is_stale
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
pub(crate) async fn take(time: std::time::Duration) {
    if !time.is_zero() {
        sleep(time).await;
    }
}

pub(crate) struct Blocks {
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
pub(crate) struct RecentIds(RefCell<(HashSet<String>, VecDeque<String>)>);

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

    pub fn remove(&self, id: &str) {
        self.0.borrow_mut().0.remove(id);
    }

    pub fn contains(&self, id: &str) -> bool {
        self.0.borrow().0.contains(id)
    }
}
