//! The `cache_aware` policy takes the slot with the shortest expected wait. That wait is the work that
//! the slot already has, plus the part of the prompt that is not in its prefix cache.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    Placement, PlacementRequest, Reason,
    candidates::Candidates,
    index_entry::Entry,
    prefix_index::{PrefixIndex, WAYS},
    prefixes::{Prefix, Prefixes},
    rendezvous_hash,
};
use crate::{
    body::BYTES_PER_TOKEN,
    config::Routing,
    fleet::{PrefixCache, SlotSet},
};

/// The most slots that are looked up one by one for a widespread prefix.
const MAX_LOOKUPS: usize = 16;
/// The value of `SlotSet::busy_share` when every slot is busy.
const ALL_BUSY: u32 = 1 << 16;
const WEIGHT_SCALE: u64 = 16;
const MAX_WEIGHT: u64 = 8;

pub(super) struct CacheAware {
    index: PrefixIndex,
    max_cache_tokens: u64,
}

/// The caches that the index lists for the prefixes of one prompt.
struct Matches<'a> {
    policy: &'a CacheAware,
    /// For each cache, its longest matching prefix in tokens, followed by any shorter prefixes that
    /// it has used more recently.
    held: Vec<(Entry, u64)>,
    /// A Bloom filter of those caches, which rules out most others without a search.
    filter: [u64; 8],
    /// The longest prefix that more caches hold than one bucket of the index can list.
    widespread: Option<Prefix>,
    /// The hash of the first block that no slot has. It breaks ties, because prompts that only
    /// begin alike differ in this block.
    first_new_block: u64,
}

impl CacheAware {
    pub fn new(flags: &Routing) -> Self {
        Self {
            index: PrefixIndex::new(flags.prefix_index_bytes as usize),
            max_cache_tokens: flags.max_tree_size / BYTES_PER_TOKEN,
        }
    }

    pub fn choose(
        &self,
        flags: &Routing,
        candidates: Candidates<'_>,
        request: &PlacementRequest<'_>,
    ) -> Option<Placement> {
        let (prefixes, tokens) = (request.prefixes(), request.prompt.tokens);
        let matches = Matches::find(self, prefixes);
        let min_match = (tokens as f64 * flags.cache_threshold) as u64;
        let above_threshold = |cached: u64| if cached >= min_match { cached } else { 0 };

        let weight = weight_of_new_work(candidates.set);
        let cost = |uncached: u64| uncached * weight / WEIGHT_SCALE;

        // Among equal waits, the slot that has the prefix saves the work.
        let (mut best, mut best_rank) = (None, (u64::MAX, u64::MAX, u64::MAX));
        let (mut most_cached, mut fewest_requests, mut busy) = (0, u32::MAX, 0);
        let (full_cost, mut least_work) = (cost(tokens), u64::MAX);
        for slot in candidates.iter() {
            let work = slot.load.work();
            let (mut cached, mut wait) = (0, work + full_cost);
            if matches.may_list(slot.load.cache.id()) {
                cached = above_threshold(matches.listed(&slot.load.cache));
                wait = work + cost(tokens - cached);
                most_cached = most_cached.max(cached);
            }
            if wait <= best_rank.0 {
                let rank = (
                    wait,
                    tokens - cached,
                    rendezvous_hash::score(matches.first_new_block, slot),
                );
                if rank < best_rank {
                    (best, best_rank) = (Some(slot), rank);
                }
            }
            least_work = least_work.min(work);
            let requests = slot.load.requests();
            if !slot.load.is_warming_up() {
                fewest_requests = fewest_requests.min(requests);
            }
            busy += usize::from(requests > 0);
        }
        note_busy_slots(candidates.set, busy);
        let mut slot = best?;

        if let Some(widespread) = matches
            .widespread
            .filter(|prefix| above_threshold(prefix.tokens) > 0)
        {
            let cost_if_held = cost(tokens - widespread.tokens);
            let (mut work_to_beat, mut lookups) = (best_rank.0.saturating_sub(cost_if_held), 0);
            let mut others = candidates.in_turn();
            while work_to_beat > least_work
                && lookups < MAX_LOOKUPS
                && let Some(other) = others.find(|other| other.load.work() < work_to_beat)
            {
                if matches.cached(&other.load.cache) >= widespread.tokens {
                    (slot, work_to_beat) = (other, other.load.work());
                }
                lookups += 1;
            }
        }

        let requests = slot.load.requests();
        let is_imbalanced = requests.saturating_sub(fewest_requests) > flags.balance_abs_threshold
            && f64::from(requests) > f64::from(fewest_requests) * flags.balance_rel_threshold;
        if is_imbalanced {
            slot = candidates
                .in_turn()
                .min_by_key(|slot| (slot.load.is_warming_up(), slot.load.requests()))?;
        }
        let cache = &slot.load.cache;
        let cached = matches.cached(cache);
        let reason = match above_threshold(cached) {
            _ if is_imbalanced => Reason::Imbalance,
            0 if most_cached == 0 => Reason::NewPrefix,
            counted if counted < most_cached => Reason::Spill,
            _ => Reason::CachedPrefix,
        };

        // Record the prompt before its leg is sent, so that the next request with this prefix
        // follows it.
        let recorded = self
            .index
            .record(prefixes, cache, tokens - cached, self.capacity_of(cache));
        Some(Placement {
            slot: slot.clone(),
            reason,
            cached,
            recorded: Some(recorded),
        })
    }

    pub fn retract(&self, placement: &Placement) {
        if let Some(recorded) = &placement.recorded {
            self.index.retract(recorded, &placement.slot.load.cache);
        }
    }

    fn capacity_of(&self, cache: &PrefixCache) -> u64 {
        cache.capacity().min(self.max_cache_tokens)
    }

    fn still_holds(&self, cache: &PrefixCache, entry: Entry) -> bool {
        entry.age(cache) < self.capacity_of(cache)
    }
}

/// A token that is computed again also delays every request that reaches its slot before the slot
/// is next idle. In a queue that is busy for a share of the time, that multiplies the token's cost
/// by 1 / (1 - share). Without this weight, spills would add load and so cause more spills.
fn weight_of_new_work(set: &SlotSet) -> u64 {
    let idle_share = u64::from(ALL_BUSY - set.busy_share.load(Relaxed));
    (WEIGHT_SCALE * u64::from(ALL_BUSY) / idle_share.max(1)).min(MAX_WEIGHT * WEIGHT_SCALE)
}

/// One busy slot is left out, because a popular prefix's own queue says nothing about the slot that
/// it would spill to.
fn note_busy_slots(set: &SlotSet, busy: usize) {
    let share = (busy.saturating_sub(1) * ALL_BUSY as usize)
        .checked_div(set.slots.len() - 1)
        .unwrap_or(0) as u32;
    set.busy_share
        .store((31 * set.busy_share.load(Relaxed) + share) / 32, Relaxed);
}

fn filter_bit(cache: u32) -> (usize, u64) {
    (cache as usize / 64 % 8, 1 << (cache % 64))
}

impl<'a> Matches<'a> {
    fn find(policy: &'a CacheAware, prefixes: &Prefixes) -> Self {
        let mut matches = Self {
            policy,
            held: Vec::new(),
            filter: [0; 8],
            widespread: None,
            first_new_block: prefixes.prompt_hash,
        };
        for &prefix in prefixes.blocks().iter().rev() {
            let mut holders = 0;
            for entry in policy.index.holders(prefix.hash) {
                holders += 1;
                let longer = matches.entries_of(entry.cache()).next_back();
                if longer.is_none_or(|(longer, _)| !longer.has_same_stamp(entry)) {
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

    #[inline]
    fn may_list(&self, cache: u32) -> bool {
        let (word, bit) = filter_bit(cache);
        self.filter[word] & bit != 0
    }

    fn entries_of(&self, cache: u32) -> impl DoubleEndedIterator<Item = &(Entry, u64)> {
        self.held
            .iter()
            .filter(move |(entry, _)| entry.cache() == cache)
    }

    /// How many of the prompt's tokens a cache holds, counting only the entries in `held`.
    #[inline(never)]
    fn listed(&self, cache: &PrefixCache) -> u64 {
        let held = self
            .entries_of(cache.id())
            .find(|&&(entry, _)| self.policy.still_holds(cache, entry));
        held.map_or(0, |&(_, tokens)| tokens)
    }

    fn cached(&self, cache: &PrefixCache) -> u64 {
        let is_held = |prefix: &Prefix| {
            let entry = self.policy.index.earlier_holder(prefix.hash, cache.id());
            entry.is_some_and(|entry| self.policy.still_holds(cache, entry))
        };
        self.listed(cache).max(
            self.widespread
                .filter(is_held)
                .map_or(0, |prefix| prefix.tokens),
        )
    }
}
