//! Records which caches were given which prefixes, in a table of fixed size that takes no lock.
//!
//! A prefix's bucket lists the caches that hold it, latest first. Shards that write one bucket at the
//! same time may lose or repeat an entry, which at worst costs a cache hit.

use std::{
    hint::black_box,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use smallvec::SmallVec;

use super::{
    Prefix, Prefixes,
    entry::{Entry, Stamp, TOKENS_PER_TICK},
};
use crate::{
    fleet::{CacheUse, PrefixCache},
    routing::RoutingChange,
    util::{hash, saturate},
};

/// The number of entries in a bucket, which fills one cache line.
pub(super) const WAYS: usize = 8;
/// A prompt's blocks were last used at few different times: its system text at one, the earlier
/// turns of its conversation at another. Blocks beyond this many such runs join the last run.
const MAX_RUNS: usize = 4;

/// What [`PrefixIndex::record`] changed, so that [`PrefixIndex::retract`] can undo it.
#[derive(Clone)]
pub(crate) struct RecordedPrompt {
    /// Names the placement to peers, once they have been told of it.
    id: u64,
    prefixes: Prefixes,
    cache: u32,
    /// How far the cache's clock was advanced.
    admitted: u64,
    stamp: Stamp,
    /// The stamps that were overwritten. Each comes with the index of the first block that had it.
    old_stamps: [Option<(u8, Stamp)>; MAX_RUNS],
    /// The length of the prefix that the cache was given before.
    repeated: u64,
}

impl RecordedPrompt {
    /// The change that has a peer record the same prompt.
    pub fn placed_on(&mut self, slot: u64) -> RoutingChange {
        self.id = fastrand::u64(..);
        let blocks = self.prefixes.blocks().iter();
        RoutingChange::Placed {
            id: self.id,
            slot,
            new_tokens: saturate(self.admitted),
            prefixes: blocks.map(|prefix| prefix.hash).collect(),
            tokens: saturate(self.prefixes.tokens()),
        }
    }

    pub fn retracted(&self) -> RoutingChange {
        RoutingChange::Retracted { id: self.id }
    }

    /// `None` if the cache has been emptied since.
    pub fn as_use_of(&self, cache: &PrefixCache) -> Option<CacheUse> {
        let clock_at = |stamp| Entry::new(0, 0, stamp).last_use(cache);
        let (mut repeated, mut end) = (SmallVec::new(), self.repeated);
        for &(first, stamp) in self.old_stamps.iter().flatten().rev() {
            let before = self.prefixes.blocks()[..first.into()].last();
            let start = before.map_or(0, |prefix| prefix.tokens).min(end);
            repeated.extend(clock_at(stamp).map(|clock| (clock, end - start)));
            end = start;
        }
        Some(CacheUse {
            clock: clock_at(self.stamp).filter(|_| cache.id() == self.cache)?,
            tokens: self.prefixes.tokens(),
            repeated,
        })
    }

    fn old_stamp(&self, block: usize) -> Option<Stamp> {
        let mut runs = self.old_stamps.iter().flatten();
        let (_, stamp) = runs.rfind(|&&(first, _)| usize::from(first) <= block)?;
        Some(*stamp)
    }
}

pub(crate) struct PrefixIndex {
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

    /// Brings a prompt's buckets into the CPU's cache. No branch depends on these reads, so their
    /// misses overlap.
    pub fn prefetch(&self, prefixes: &Prefixes) {
        let first_word = |prefix: &Prefix| self.bucket(prefix.hash)[0].load(Relaxed);
        let words = prefixes.blocks().iter().map(first_word);
        black_box(words.fold(0, |all, word| all | word));
    }

    /// The caches that were last given a prefix. If they fill the bucket, [`Self::earlier_holder`]
    /// can find others.
    pub fn holders(&self, prefix: u64) -> impl Iterator<Item = Entry> {
        let entries = self.bucket(prefix).iter().map(Entry::read);
        entries.filter(move |entry| entry.has_key(prefix))
    }

    /// Finds a holder that later ones have pushed out of the prefix's bucket.
    pub fn earlier_holder(&self, prefix: u64, cache: u32) -> Option<Entry> {
        let (entry, _) = self.find(overflow_key(prefix, cache), cache)?;
        Some(entry)
    }

    /// Records that a cache is given a prompt, of which it lacks `new_tokens`.
    pub fn record(
        &self,
        prefixes: &Prefixes,
        cache: &PrefixCache,
        new_tokens: u64,
        capacity: u64,
    ) -> RecordedPrompt {
        // One capacity of new tokens already evicts everything, so a longer prompt counts as that.
        let admitted = new_tokens.min(capacity + TOKENS_PER_TICK);
        let (id, stamp) = (cache.id(), Stamp::at(cache.admit(admitted)));
        let (mut old_stamps, mut runs, mut last_stamp) = ([None; MAX_RUNS], 0, None);
        let mut repeated = 0;
        for (prefix, block) in prefixes.blocks().iter().zip(0..=u8::MAX) {
            let Some(old) = self.record_prefix(prefix.hash, id, stamp) else {
                continue;
            };
            repeated = prefix.tokens;
            if last_stamp.replace(old) != Some(old) && runs < MAX_RUNS {
                old_stamps[runs] = Some((block, old));
                runs += 1;
            }
        }
        RecordedPrompt {
            id: 0,
            prefixes: prefixes.clone(),
            cache: id,
            admitted,
            stamp,
            old_stamps,
            repeated,
        }
    }

    /// Lists a cache under a prefix that its events have reported. A new entry looks long evicted,
    /// so only the events decide whether the cache still has the prefix. An entry that was made after
    /// `events_since` keeps its stamp, for the moments when the events cannot be read.
    pub fn list_reported(&self, prefix: u64, cache: &PrefixCache, events_since: Option<u64>) {
        let max_age = events_since.map_or(u64::MAX, |since| cache.clock().saturating_sub(since));
        let mut entries = self
            .holders(prefix)
            .filter(|entry| entry.cache() == cache.id());
        if entries.all(|entry| entry.age(cache) >= max_age) {
            self.record_prefix(prefix, cache.id(), Stamp::long_before(cache.clock()));
        }
    }

    /// Every entry, with a hash that stands for its prefix. The index keeps only a hash's highest and
    /// lowest bits, so an index of another size finds only some of the prefixes by these.
    pub fn entries(&self) -> impl Iterator<Item = (u64, Entry)> {
        let words = &self.words[self.start..][..self.buckets * WAYS];
        let entries = words.iter().map(Entry::read);
        let used = entries.enumerate().filter(|(_, entry)| entry.0 != 0);
        used.map(|(position, entry)| {
            let middle_of_bucket =
                ((2 * (position / WAYS) as u128 + 1) << 63) / self.buckets as u128;
            (entry.complete_key(middle_of_bucket as u64), entry)
        })
    }

    /// Lists a prefix that the cache was given this many tokens ago.
    pub fn restore(&self, prefix: u64, cache: &PrefixCache, age: u64) {
        let stamp = Stamp::at(cache.clock().wrapping_sub(age));
        self.record_prefix(prefix, cache.id(), stamp);
    }

    /// Returns the stamp that the cache had for this prefix before.
    fn record_prefix(&self, prefix: u64, cache: u32, stamp: Stamp) -> Option<Stamp> {
        let entry = Entry::new(prefix, cache, stamp);
        let displaced = self.push(prefix, entry);
        if displaced.has_same_key_and_cache(entry) {
            let reused = displaced.with_use_added().with_stamp(stamp);
            self.bucket(prefix)[0].store(reused.0, Relaxed);
            return Some(displaced.stamp());
        }
        if displaced.has_key(prefix) {
            let key = overflow_key(prefix, displaced.cache());
            self.push(key, displaced.with_key(key));
        }
        None
    }

    /// Puts an entry first in its bucket, and returns the one that made room for it. That is an
    /// older version of the same entry, or else an empty entry, or else the bucket's last.
    fn push(&self, key: u64, entry: Entry) -> Entry {
        let mut carried = entry;
        for word in self.bucket(key) {
            let found = Entry::read(word);
            word.store(carried.0, Relaxed);
            carried = found;
            if found.0 == 0 || found.has_same_key_and_cache(entry) {
                break;
            }
        }
        carried
    }

    /// Undoes [`Self::record`]. Blocks that only this prompt used are removed, and the others get
    /// their older stamps back, unless a later prompt has stamped them since.
    pub fn retract(&self, recorded: &RecordedPrompt, cache: &PrefixCache) {
        if cache.id() != recorded.cache {
            return;
        }
        cache.retract(recorded.admitted);
        for (block, prefix) in recorded.prefixes.blocks().iter().enumerate() {
            let find = |key| self.find(key, recorded.cache);
            let found =
                find(prefix.hash).or_else(|| find(overflow_key(prefix.hash, recorded.cache)));
            let Some((entry, words)) = found else {
                continue;
            };
            let is_latest_use = entry.stamp() == recorded.stamp;
            if is_latest_use && entry.uses() == 1 {
                remove_first(words);
            } else {
                let old_stamp = recorded.old_stamp(block).filter(|_| is_latest_use);
                let restored = entry
                    .with_use_removed()
                    .with_stamp(old_stamp.unwrap_or(entry.stamp()));
                words[0].store(restored.0, Relaxed);
            }
        }
    }

    /// Returns a cache's entry for a key, and the bucket from that entry on.
    fn find(&self, key: u64, cache: u32) -> Option<(Entry, &[AtomicU64])> {
        let bucket = self.bucket(key);
        (0..WAYS)
            .map(|way| (Entry::read(&bucket[way]), &bucket[way..]))
            .find(|(entry, _)| entry.has_key(key) && entry.cache() == cache)
    }
}

/// The key under which a cache's entry is kept once later holders have filled the prefix's bucket.
fn overflow_key(prefix: u64, cache: u32) -> u64 {
    hash::join(prefix, cache.into())
}

/// Moves the later entries up, because `push` takes an empty entry for the end of the bucket.
fn remove_first(words: &[AtomicU64]) {
    for (way, word) in words.iter().enumerate() {
        let next = words.get(way + 1).map_or(0, |next| next.load(Relaxed));
        word.store(next, Relaxed);
    }
}
