//! Estimates how far a slot's prefix cache has turned over. `routing::prefix_index` records which
//! prefixes the cache holds.
//!
//! The cache's *clock* counts the tokens that have entered it. A prefix is taken to be evicted once
//! the clock has advanced by the cache's capacity since the prefix was last used, or once the
//! scheduler's `recency.rs` says so. Where the slot's KV events are followed, what they report goes before both.

use std::sync::{
    Mutex, MutexGuard, PoisonError, RwLock, RwLockWriteGuard,
    atomic::{AtomicBool, AtomicI64, AtomicU32, AtomicU64, Ordering::Relaxed},
};

use super::recency::Recency;
use crate::{fleet::Reported, util::lock};

#[derive(Default)]
#[repr(C)]
pub(crate) struct PrefixCache {
    id: AtomicU32,
    capacity_tokens: AtomicU32,
    clock: AtomicU64,
    /// The highest value that the clock has been wound back from.
    peak_clock: AtomicU64,
    /// See [`Recency::evicted_through`].
    evicted_through: AtomicI64,
    has_events: AtomicBool,
    /// The bits of an `f32`: how many of the engine's tokens an estimated one makes.
    tokens_per_estimate: AtomicU32,
    recency: Mutex<Recency>,
    reported: RwLock<Option<Box<Reported>>>,
    slot_hash: u64,
}

/// For each id, the hash of the slot that it was issued to. Only the used part takes memory.
static SLOT_HASHES: [AtomicU64; 1 << PrefixCache::ID_BITS] = [const { AtomicU64::new(0) }; _];

fn fresh_id(slot_hash: u64) -> u32 {
    static ISSUED: AtomicU32 = AtomicU32::new(0);
    let id = ISSUED.fetch_add(1, Relaxed) % ((1 << PrefixCache::ID_BITS) - 1) + 1;
    SLOT_HASHES[id as usize].store(slot_hash, Relaxed);
    id
}

impl PrefixCache {
    pub const ID_BITS: u32 = 19;

    pub(super) fn new(slot_hash: u64) -> Self {
        Self {
            id: fresh_id(slot_hash).into(),
            capacity_tokens: u32::MAX.into(),
            evicted_through: i64::MIN.into(),
            tokens_per_estimate: 1_f32.to_bits().into(),
            slot_hash,
            ..Self::default()
        }
    }

    /// The hash of the slot whose cache has this id, or once had it.
    pub fn slot_hash_of(id: u32) -> u64 {
        SLOT_HASHES[id as usize].load(Relaxed)
    }

    /// Identifies the cache in the index. It is never 0.
    #[inline]
    pub fn id(&self) -> u32 {
        self.id.load(Relaxed)
    }

    /// Takes a new id, so that no entry in the index refers to this cache any more.
    pub fn forget(&self) {
        self.id.store(fresh_id(self.slot_hash), Relaxed);
        self.change_recency(|recency, _| *recency = Recency::default());
    }

    pub fn recency(&self) -> MutexGuard<'_, Recency> {
        lock(&self.recency)
    }

    /// `change` is also given the capacity.
    pub fn change_recency(&self, change: impl FnOnce(&mut Recency, u64)) {
        let (mut recency, capacity) = (self.recency(), self.estimated_capacity());
        change(&mut recency, capacity);
        self.evicted_through
            .store(recency.evicted_through(capacity), Relaxed);
    }

    #[inline]
    pub fn evicted_through(&self) -> i64 {
        self.evicted_through.load(Relaxed)
    }

    /// The capacity in the proxy's own estimate of tokens.
    pub fn estimated_capacity(&self) -> u64 {
        (self.capacity() as f32 / f32::from_bits(self.tokens_per_estimate.load(Relaxed))) as u64
    }

    pub fn set_tokens_per_estimate(&self, ratio: f64) {
        self.tokens_per_estimate
            .store((ratio as f32).to_bits(), Relaxed);
    }

    /// Whether the worker has said how large it is.
    pub fn has_known_capacity(&self) -> bool {
        self.capacity() < u32::MAX.into()
    }

    /// Whether the slot publishes KV events, so that its legs are worth tagging.
    pub fn has_events(&self) -> bool {
        self.has_events.load(Relaxed)
    }

    pub fn set_has_events(&self, has_events: bool) {
        self.has_events.store(has_events, Relaxed);
    }

    /// Reads what the events report. A shard never waits for the thread that follows them, so this
    /// is `None` for the moment that an update takes.
    pub fn read_reported<T>(&self, read: impl FnOnce(&Reported) -> T) -> Option<T> {
        let guard = self.has_events().then(|| self.reported.try_read().ok())??;
        let reported = guard.as_deref()?;
        (reported.cache_id == self.id()).then(|| read(reported))
    }

    pub fn write_reported(&self) -> RwLockWriteGuard<'_, Option<Box<Reported>>> {
        self.reported
            .write()
            .unwrap_or_else(PoisonError::into_inner)
    }

    pub fn capacity(&self) -> u64 {
        self.capacity_tokens.load(Relaxed).into()
    }

    pub(super) fn set_capacity(&self, tokens: Option<u32>) {
        self.capacity_tokens
            .store(tokens.unwrap_or(u32::MAX), Relaxed);
    }

    pub fn clock(&self) -> u64 {
        self.clock.load(Relaxed)
    }

    /// Prefixes may carry a time up to this one, even while the clock is behind it.
    pub fn peak_clock(&self) -> u64 {
        self.peak_clock.load(Relaxed)
    }

    /// Advances the clock by these tokens, and returns its new value.
    pub fn admit(&self, tokens: u64) -> u64 {
        self.clock.fetch_add(tokens, Relaxed) + tokens
    }

    /// Undoes [`Self::admit`].
    pub fn retract(&self, tokens: u64) {
        self.peak_clock.fetch_max(self.clock(), Relaxed);
        self.clock.fetch_sub(tokens, Relaxed);
    }
}
