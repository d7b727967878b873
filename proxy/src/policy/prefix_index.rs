//! Which caches were last given which prefixes: a table of fixed size, with no lock.
//!
//! A prefix's bucket lists its latest holders first. Shards that write one bucket at once may lose
//! or repeat an entry, which costs a cache hit at worst.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::{fleet::PrefixCache, hash};

/// Entries in a bucket, which is one cache line.
pub(super) const WAYS: usize = 8;
const STAMP_BITS: u32 = 22;
/// Stamps count in these, and so wrap after a billion tokens.
const TOKENS_PER_TICK: u64 = 256;
const TAG_SHIFT: u32 = STAMP_BITS + PrefixCache::ID_BITS;

/// From the top: some bits of the prefix's hash, a cache's id, and that cache's clock.
#[derive(Clone, Copy)]
pub(super) struct Entry(u64);

fn stamp(clock: u64) -> u64 {
    (clock / TOKENS_PER_TICK) % (1 << STAMP_BITS)
}

impl Entry {
    fn new(prefix: u64, cache: u32, clock: u64) -> Self {
        Self(prefix << TAG_SHIFT | u64::from(cache) << STAMP_BITS | stamp(clock))
    }

    fn is_of(self, prefix: u64) -> bool {
        self.0 != 0 && (self.0 ^ prefix << TAG_SHIFT) >> TAG_SHIFT == 0
    }

    pub fn cache(self) -> u32 {
        (self.0 >> STAMP_BITS) as u32 % (1 << PrefixCache::ID_BITS)
    }

    pub fn is_as_old_as(self, other: Self) -> bool {
        (self.0 ^ other.0).is_multiple_of(1 << STAMP_BITS)
    }

    /// Tokens that have entered its cache since.
    pub fn age(self, clock: u64) -> u64 {
        stamp(clock).wrapping_sub(self.0) % (1 << STAMP_BITS) * TOKENS_PER_TICK
    }
}

pub(super) struct PrefixIndex {
    /// The kernel supplies its pages only as they are first written.
    words: Box<[AtomicU64]>,
    /// The first word that starts a cache line.
    start: usize,
    buckets: usize,
}

impl PrefixIndex {
    pub fn new(bytes: usize) -> Self {
        let words: Box<[AtomicU64]> = bytemuck::zeroed_slice_box(bytes / 8);
        let start = words.as_ptr().align_offset(8 * WAYS) % WAYS;
        Self {
            buckets: words.len() / WAYS - 1,
            words,
            start,
        }
    }

    fn bucket(&self, prefix: u64) -> &[AtomicU64] {
        let index = ((u128::from(prefix) * self.buckets as u128) >> 64) as usize;
        &self.words[self.start + index * WAYS..][..WAYS]
    }

    /// The latest holders. If they fill the bucket there may be more: see [`Self::earlier_holder`].
    pub fn holders(&self, prefix: u64) -> impl Iterator<Item = Entry> {
        let entries = self
            .bucket(prefix)
            .iter()
            .map(|word| Entry(word.load(Relaxed)));
        entries.filter(move |entry| entry.is_of(prefix))
    }

    /// Finds a holder that later ones have pushed out of the prefix's bucket.
    pub fn earlier_holder(&self, prefix: u64, cache: u32) -> Option<Entry> {
        self.holders(hash::join(prefix, cache.into()))
            .find(|entry| entry.cache() == cache)
    }

    pub fn record(&self, prefix: u64, cache: u32, clock: u64) {
        if let Some(pushed_out) = self.push(prefix, Entry::new(prefix, cache, clock))
            && pushed_out.is_of(prefix)
        {
            let own_key = hash::join(prefix, pushed_out.cache().into());
            self.push(
                own_key,
                Entry(own_key << TAG_SHIFT | (pushed_out.0 % (1 << TAG_SHIFT))),
            );
        }
    }

    /// Puts an entry first, in place of its older self or else of the last, which is returned.
    fn push(&self, key: u64, entry: Entry) -> Option<Entry> {
        let mut carried = entry.0;
        for word in self.bucket(key) {
            let found = word.load(Relaxed);
            word.store(carried, Relaxed);
            if found == 0 || (found ^ entry.0) >> STAMP_BITS == 0 {
                return None;
            }
            carried = found;
        }
        Some(Entry(carried))
    }
}
