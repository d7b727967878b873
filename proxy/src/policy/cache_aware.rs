//! The slot with the least expected wait: the work that it has, and what it lacks of this prompt.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    Candidates, Placement, PlacementRequest, Reason,
    prefix_index::{Entry, PrefixIndex, WAYS},
    prefixes::{Prefix, Prefixes},
    rendezvous_hash,
};
use crate::{
    body::BYTES_PER_TOKEN,
    config::Routing,
    fleet::{PrefixCache, SlotSet},
};

/// Most slots that are asked, one by one, whether they hold a widespread prefix.
const MAX_PROBES: usize = 16;
const ALL_BUSY: u32 = 1 << 16;
const WEIGHT_SCALE: u64 = 16;
const MAX_WEIGHT: u64 = 8;

pub(super) struct CacheAware {
    index: PrefixIndex,
    max_cache_tokens: u64,
}

/// What the index says of one prompt.
struct Matches<'a> {
    policy: &'a CacheAware,
    /// Each cache's longest prefix in tokens, and then shorter ones that it was given since.
    held: Vec<(Entry, u64)>,
    /// A bit for each of those caches, so that most others are ruled out at once.
    filter: [u64; 8],
    /// The longest prefix with more holders than the index lists.
    widespread: Option<Prefix>,
    /// The first block that no slot was given. Prompts that only begin alike differ in it.
    novel: u64,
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
        ask: &PlacementRequest<'_>,
    ) -> Option<Placement> {
        let (prefixes, tokens) = (ask.prefixes(), ask.prompt.tokens);
        let matches = Matches::find(self, prefixes);
        let worth_heeding = (tokens as f64 * flags.cache_threshold) as u64;
        let heeded = |cached: u64| if cached >= worth_heeding { cached } else { 0 };

        let weight = weight_of_new_work(candidates.set);
        let cost = |uncached: u64| uncached * weight / WEIGHT_SCALE;

        // Among equal waits, the slot that has the prefix saves the work.
        let (mut best, mut best_rank) = (None, (u64::MAX, u64::MAX, u64::MAX));
        let (mut most_cached, mut fewest_requests, mut busy) = (0, u32::MAX, 0);
        let (whole_cost, mut least_work) = (cost(tokens), u64::MAX);
        for slot in candidates.iter() {
            let work = slot.load.work();
            let (mut cached, mut wait) = (0, work + whole_cost);
            if matches.may_list(slot.load.cache.id()) {
                cached = heeded(matches.listed(&slot.load.cache));
                wait = work + cost(tokens - cached);
                most_cached = most_cached.max(cached);
            }
            if wait <= best_rank.0 {
                let rank = (
                    wait,
                    tokens - cached,
                    rendezvous_hash::score(matches.novel, slot),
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
            .filter(|prefix| heeded(prefix.tokens) > 0)
        {
            let cost_if_held = cost(tokens - widespread.tokens);
            let (mut work_to_beat, mut probes) = (best_rank.0.saturating_sub(cost_if_held), 0);
            let mut others = candidates.in_turn();
            while work_to_beat > least_work
                && probes < MAX_PROBES
                && let Some(other) = others.find(|other| other.load.work() < work_to_beat)
            {
                if matches.cached(&other.load.cache) >= widespread.tokens {
                    (slot, work_to_beat) = (other, other.load.work());
                }
                probes += 1;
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
        let reason = match heeded(cached) {
            _ if is_imbalanced => Reason::Imbalance,
            0 if most_cached == 0 => Reason::NewPrefix,
            heeded if heeded < most_cached => Reason::Spill,
            _ => Reason::CachedPrefix,
        };

        // Recorded before the leg leaves, so that the next request with this prefix can follow it.
        let (id, clock) = (cache.id(), cache.admit(tokens - cached));
        prefixes
            .blocks
            .iter()
            .for_each(|prefix| self.index.record(prefix.hash, id, clock));
        Some(Placement {
            slot: slot.clone(),
            reason,
            cached,
            admitted: tokens - cached,
        })
    }

    fn still_holds(&self, cache: &PrefixCache, entry: Entry) -> bool {
        entry.age(cache.clock()) < cache.capacity().min(self.max_cache_tokens)
    }
}

/// A token computed again also delays whatever comes to its slot until that is next idle. In a
/// queue that is busy a share of the time, that multiplies its cost by 1 / (1 - share). Without
/// this, spills add load, which causes more spills.
fn weight_of_new_work(set: &SlotSet) -> u64 {
    let idle_share = u64::from(ALL_BUSY - set.busy_share.load(Relaxed));
    (WEIGHT_SCALE * u64::from(ALL_BUSY) / idle_share.max(1)).min(MAX_WEIGHT * WEIGHT_SCALE)
}

/// One busy slot is left out, as a hot prefix's own queue says nothing of the slot it would spill to.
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
            novel: prefixes.whole,
        };
        for &prefix in prefixes.blocks.iter().rev() {
            let mut holders = 0;
            for entry in policy.index.holders(prefix.hash) {
                holders += 1;
                let longer = matches.entries_of(entry.cache()).next_back();
                if longer.is_none_or(|(longer, _)| !longer.is_as_old_as(entry)) {
                    let (word, bit) = filter_bit(entry.cache());
                    matches.filter[word] |= bit;
                    matches.held.push((entry, prefix.tokens));
                }
            }
            if matches.held.is_empty() {
                matches.novel = prefix.hash;
            }
            // Other prefixes may have taken a place or two in its bucket.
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

    /// The tokens that a cache has, going by the latest holders alone.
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
