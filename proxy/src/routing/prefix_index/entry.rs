//! Packs an entry of the prefix index into one word, so that shards can read and write it atomically.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::fleet::PrefixCache;

/// Stamps count in units of this many tokens, and so wrap after a billion tokens.
pub(super) const TOKENS_PER_TICK: u64 = 256;
const STAMP_BITS: u32 = 22;
const USES_BITS: u32 = 2;
const CACHE_SHIFT: u32 = STAMP_BITS + USES_BITS;
const TAG_SHIFT: u32 = CACHE_SHIFT + PrefixCache::ID_BITS;
const STAMP_MASK: u64 = (1 << STAMP_BITS) - 1;
const ONE_USE: u64 = 1 << STAMP_BITS;
/// The count of uses stops here, and is never lowered again.
const MAX_USES: u64 = (1 << USES_BITS) - 1;

/// A reading of a cache's clock, in ticks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stamp(u32);

impl Stamp {
    pub fn at(clock: u64) -> Self {
        Self(((clock / TOKENS_PER_TICK) & STAMP_MASK) as u32)
    }

    /// Half of the stamps' range earlier, which is more than any cache holds.
    pub fn long_before(clock: u64) -> Self {
        Self(Self::at(clock).0 ^ (1 << (STAMP_BITS - 1)))
    }
}

/// Says that a cache was given a prefix. From the highest bits down, an entry holds part of the
/// prefix's hash, the cache's id, how many placements have used the prefix there, and the stamp of
/// the latest one. An empty entry is 0.
#[derive(Clone, Copy)]
pub(crate) struct Entry(pub u64);

impl Entry {
    pub fn new(key: u64, cache: u32, stamp: Stamp) -> Self {
        Self(key << TAG_SHIFT | u64::from(cache) << CACHE_SHIFT | ONE_USE).with_stamp(stamp)
    }

    pub fn read(word: &AtomicU64) -> Self {
        Self(word.load(Relaxed))
    }

    pub fn has_key(self, key: u64) -> bool {
        self.0 != 0 && (self.0 ^ key << TAG_SHIFT) >> TAG_SHIFT == 0
    }

    pub fn with_key(self, key: u64) -> Self {
        Self(key << TAG_SHIFT | (self.0 % (1 << TAG_SHIFT)))
    }

    /// A key with the low bits that the entry keeps, and the other bits of `rest`.
    pub fn complete_key(self, rest: u64) -> u64 {
        rest & !(u64::MAX >> TAG_SHIFT) | self.0 >> TAG_SHIFT
    }

    pub fn has_same_key_and_cache(self, other: Self) -> bool {
        (self.0 ^ other.0) >> CACHE_SHIFT == 0
    }

    pub fn cache(self) -> u32 {
        (self.0 >> CACHE_SHIFT) as u32 % (1 << PrefixCache::ID_BITS)
    }

    pub fn uses(self) -> u64 {
        (self.0 >> STAMP_BITS) & MAX_USES
    }

    pub fn with_use_added(self) -> Self {
        Self(self.0 + u64::from(self.uses() < MAX_USES) * ONE_USE)
    }

    pub fn with_use_removed(self) -> Self {
        Self(self.0 - u64::from((2..MAX_USES).contains(&self.uses())) * ONE_USE)
    }

    pub fn stamp(self) -> Stamp {
        Stamp((self.0 & STAMP_MASK) as u32)
    }

    pub fn with_stamp(self, stamp: Stamp) -> Self {
        Self(self.0 & !STAMP_MASK | u64::from(stamp.0))
    }

    /// How many tokens have entered the cache since the stamp. A retraction can wind the clock back
    /// behind a stamp, and the age is then 0 until the clock has caught up.
    pub fn age(self, cache: &PrefixCache) -> u64 {
        let now = cache.clock() / TOKENS_PER_TICK;
        let peak = now.max(cache.peak_clock() / TOKENS_PER_TICK);
        let age_at_peak = peak.wrapping_sub(self.0) & STAMP_MASK;
        age_at_peak.saturating_sub(peak - now) * TOKENS_PER_TICK
    }

    /// The cache's clock at the stamp. `None` if only the slot's events have listed the prefix.
    pub fn last_use(self, cache: &PrefixCache) -> Option<i64> {
        let age = self.age(cache);
        (age < TOKENS_PER_TICK << (STAMP_BITS - 2)).then(|| rounded_clock(cache) - age as i64)
    }
}

/// The clock as a stamp keeps it.
pub(crate) fn rounded_clock(cache: &PrefixCache) -> i64 {
    (cache.clock() / TOKENS_PER_TICK * TOKENS_PER_TICK) as i64
}
