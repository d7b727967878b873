//! Works out how much of one prompt each slot has cached, from the index and from KV events.

use std::{sync::Arc, time::Duration};

use arc_swap::Guard;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::{Prefix, PrefixIndex, Prefixes, entry::Entry, rounded_clock, table::WAYS};
use crate::{
    body::BYTES_PER_TOKEN,
    config::Routing,
    fleet::{Load, PrefixCache, Reported, SlotSet, Tier},
};

/// How much of a prompt a slot has.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cached {
    /// The work that this saves, in estimated tokens like the prompt's own length.
    pub worth: u64,
    /// The hits that the engine should report. They are in its own tokens if its events are followed.
    pub predicted: u64,
    /// Whether `predicted` is in the engine's tokens.
    pub is_reported: bool,
}

/// The caches that the index lists for the prefixes of one prompt.
pub(crate) struct Matches<'a> {
    index: &'a PrefixIndex,
    flags: Guard<Arc<Routing>>,
    prefixes: &'a [Prefix],
    /// For each cache, its longest matching prefix in tokens, followed by any shorter prefixes that
    /// it has used more recently.
    held: Vec<(Entry, u64)>,
    /// A Bloom filter of those caches, which rules out most others without a search.
    filter: [u64; 8],
    /// The longest prefix that more caches hold than one bucket of the index can list.
    pub widespread: Option<Prefix>,
    /// The hash of the first block that no slot has. It breaks ties, because prompts that only
    /// begin alike differ in this block.
    pub first_new_block: u64,
}

pub(crate) fn capacity_of(cache: &PrefixCache, flags: &Routing) -> u64 {
    cache.capacity().min(flags.max_tree_size / BYTES_PER_TOKEN)
}

fn filter_bit(cache: u32) -> (usize, u64) {
    (cache as usize / 64 % 8, 1 << (cache % 64))
}

impl<'a> Matches<'a> {
    pub fn find(
        index: &'a PrefixIndex,
        flags: Guard<Arc<Routing>>,
        prefixes: &'a Prefixes,
    ) -> Self {
        let mut matches = Self {
            index,
            flags,
            prefixes: prefixes.blocks(),
            held: Vec::new(),
            filter: [0; 8],
            widespread: None,
            first_new_block: prefixes.prompt_hash,
        };
        index.prefetch(prefixes);
        for &prefix in prefixes.blocks().iter().rev() {
            let mut holders = 0;
            for entry in index.holders(prefix.hash) {
                holders += 1;
                let longer = matches.entries_of(entry.cache()).next_back();
                if longer.is_none_or(|(longer, _)| longer.stamp() != entry.stamp()) {
                    let (word, bit) = filter_bit(entry.cache());
                    matches.filter[word] |= bit;
                    matches.held.push((entry, prefix.tokens));
                }
            }
            if matches.held.is_empty() {
                matches.first_new_block = prefix.hash;
            }
            // A bucket is shared with other prefixes, so one that is nearly full of this prefix
            // may already have lost some of its holders.
            if holders >= WAYS - 2 {
                matches.widespread = matches.widespread.or(Some(prefix));
            }
        }
        matches
    }

    /// The ids of the caches that the index lists for the prompt. One may come several times.
    pub fn listed_caches(&self) -> impl Iterator<Item = u32> {
        self.held.iter().map(|(entry, _)| entry.cache())
    }

    /// The parts of the prompt that the set was sent before, cached or not, and how long ago.
    pub fn repeated_parts(&self, set: &SlotSet, now: Instant) -> SmallVec<[(u64, Duration); 4]> {
        let mut parts = SmallVec::new();
        let Some(slot) = self.listed_caches().find_map(|id| set.slot_with_cache(id)) else {
            return parts;
        };
        let (cache, mut shorter) = (&slot.load.cache, 0);
        let recency = cache.recency();
        for &(entry, tokens) in self.entries_of(cache.id()).rev() {
            let gap = entry
                .last_use(cache)
                .and_then(|clock| recency.idle_since(clock, now));
            parts.extend(gap.map(|gap| (tokens - shorter, gap)));
            shorter = tokens;
        }
        parts
    }

    /// False for most caches that have nothing, or only a widespread prefix.
    #[inline]
    pub fn may_list(&self, cache: &PrefixCache) -> bool {
        let (word, bit) = filter_bit(cache.id());
        self.filter[word] & bit != 0
    }

    #[inline(never)]
    pub fn cached(&self, load: &Load) -> Cached {
        let cache = &load.cache;
        let corrected = cache.read_reported(|reported| self.corrected(load, reported));
        corrected.unwrap_or_else(|| self.estimated(cache, |_| true))
    }

    /// Goes by the events, except for prompts that they cannot have reported.
    fn corrected(&self, load: &Load, reported: &Reported) -> Cached {
        let cache = &load.cache;
        let since = |then| cache.clock().saturating_sub(then);
        let unreported = since(reported.clock_at_last_event);
        // Prompts that still wait on the slot were placed within its last `work` tokens.
        let too_recent = unreported.max(load.work());
        let too_old = reported.clock_at_first_event.map_or(u64::MAX, since);
        let estimated = self.estimated(cache, |age| age < too_recent || age >= too_old);
        // A publisher that has fallen silent must not be believed for ever.
        if unreported >= capacity_of(cache, &self.flags) {
            return estimated;
        }
        let known = self.reported(reported);
        if estimated.worth > known.worth {
            estimated
        } else {
            known
        }
    }

    fn reported(&self, reported: &Reported) -> Cached {
        let held = |prefix: &Prefix| reported.prefixes.get(&prefix.hash);
        // A prompt is evicted and offloaded from its end, so both searches can be binary.
        let count = self
            .prefixes
            .partition_point(|prefix| held(prefix).is_some());
        let prefixes = &self.prefixes[..count];
        let Some(longest) = prefixes.last().and_then(held) else {
            return Cached::default();
        };
        let whole = &prefixes[..count - usize::from(!longest.is_whole)];
        let is_on_gpu = |prefix: &Prefix| held(prefix).is_some_and(|held| held.tier == Tier::Gpu);
        let tokens = |prefixes: &[Prefix]| prefixes.last().map_or(0, |prefix| prefix.tokens);
        let flags = &self.flags.kv_events;
        let share = match longest.tier {
            Tier::Gpu => 1.0,
            Tier::Host => flags.kv_penalty_host,
            Tier::External => flags.kv_penalty_external,
            Tier::Disk => flags.kv_penalty_disk,
        };
        let on_gpu = tokens(&whole[..whole.partition_point(is_on_gpu)]);
        Cached {
            worth: on_gpu + ((tokens(whole) - on_gpu) as f64 * share) as u64,
            predicted: longest.tokens.into(),
            is_reported: true,
        }
    }

    /// The longest prefix that the slot was sent within one turnover of its cache, at an age that counts.
    fn estimated(&self, cache: &PrefixCache, counts: impl Fn(u64) -> bool) -> Cached {
        let is_held = |entry: Entry| {
            let age = entry.age(cache);
            age < capacity_of(cache, &self.flags)
                && rounded_clock(cache) - age as i64 > cache.evicted_through()
                && counts(age)
        };
        let mut entries = self.entries_of(cache.id());
        let listed = entries.find(|&&(entry, _)| is_held(entry));
        let listed = listed.map_or(0, |&(_, tokens)| tokens);
        let holder = |prefix: &Prefix| self.index.earlier_holder(prefix.hash, cache.id());
        let widespread = self
            .widespread
            .filter(|prefix| prefix.tokens > listed && holder(prefix).is_some_and(is_held));
        let tokens = widespread.map_or(listed, |prefix| prefix.tokens);
        Cached {
            worth: tokens,
            predicted: tokens,
            is_reported: false,
        }
    }

    fn entries_of(&self, cache: u32) -> impl DoubleEndedIterator<Item = &(Entry, u64)> {
        self.held
            .iter()
            .filter(move |(entry, _)| entry.cache() == cache)
    }
}
