//! The `cache_aware` policy takes the slot with the shortest expected wait. That wait is the work that
//! the slot already has, plus the part of the prompt that is not in its prefix cache.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    Candidates, rendezvous_hash,
    sample::{MAX_COMPARED, PromptSample, listed_slots},
};
use crate::{
    config::Routing,
    fleet::{Now, Slot, SlotSet},
    routing::{Placement, Reason, prefix_index::Matches},
};

/// The most slots that are looked up one by one for a widespread prefix.
const MAX_LOOKUPS: usize = 16;
/// The value of `SlotSet::busy_share` when every slot is busy.
const ALL_BUSY: u32 = 1 << 16;

const WEIGHT_SCALE: u64 = 16;
const MAX_WEIGHT: f64 = 8.0;

/// What a slot must do for the tokens that it lacks.
#[derive(Clone, Copy)]
pub(crate) enum Missing {
    Compute,
    /// A fetched token is taken to cost a sixteenth of a computed one.
    Fetch,
}

/// `tokens` is the prompt's length.
pub(crate) fn choose(
    flags: &Routing,
    candidates: Candidates<'_>,
    matches: &Matches<'_>,
    tokens: u64,
    missing: Missing,
) -> Option<Placement> {
    let min_match = (tokens as f64 * flags.cache_threshold) as u64;
    let above_threshold = |cached: u64| if cached >= min_match { cached } else { 0 };

    let weight = match missing {
        Missing::Compute => (new_work_weight(candidates.set) * WEIGHT_SCALE as f64) as u64,
        Missing::Fetch => 1,
    };
    let cost = |uncached: u64| uncached * weight / WEIGHT_SCALE;
    let now = Now::read();

    // Among equal waits, the slot that has the prefix saves the work.
    let (mut best, mut best_rank) = (None, (u64::MAX, u64::MAX, u64::MAX));
    let (mut most_cached, mut fewest_requests, mut busy) = (0, u32::MAX, 0);
    let (full_cost, mut least_work) = (cost(tokens), u64::MAX);
    let (sample, mut compared) = (PromptSample::new(candidates, matches), 0);
    for slot in sample.iter() {
        let work = slot.weigh(slot.load.work_left(now));
        let (mut cached, mut new_work) = (0, full_cost);
        if matches.may_list(&slot.load.cache) {
            cached = above_threshold(matches.cached(&slot.load).worth);
            new_work = cost(tokens - cached);
            most_cached = most_cached.max(cached);
        }
        let wait = slot.load.time_for(work + new_work);
        if wait <= best_rank.0 {
            let score =
                rendezvous_hash::score(matches.first_new_block, slot, candidates.is_weighted());
            let rank = (wait, tokens - cached, score);
            if rank < best_rank {
                (best, best_rank) = (Some(slot), rank);
            }
        }
        least_work = least_work.min(work);
        let requests = slot.weighed_requests();
        if !slot.load.is_warming_up() {
            fewest_requests = fewest_requests.min(requests);
        }
        busy += usize::from(requests > 0);
        compared += 1;
    }
    let mut slot = best?;
    note_busy_slots(candidates.set, busy, compared);

    if let Some(widespread) = matches.widespread
        && above_threshold(widespread.tokens) > 0
    {
        let cost_if_held = cost(tokens - widespread.tokens);
        let wait_if_held = |slot: &Slot| {
            slot.load
                .time_for(slot.weigh(slot.load.work_left(now)) + cost_if_held)
        };
        let (mut wait_to_beat, mut lookups) = (best_rank.0, 0);
        let mut others = candidates.in_turn().take(MAX_COMPARED);
        while wait_to_beat > least_work + cost_if_held
            && lookups < MAX_LOOKUPS
            && let Some(other) = others.find(|other| wait_if_held(other) < wait_to_beat)
        {
            if matches.cached(&other.load).worth >= widespread.tokens {
                (slot, wait_to_beat) = (other, wait_if_held(other));
            }
            lookups += 1;
        }
    }

    let requests = slot.weighed_requests();
    let is_imbalanced = requests.saturating_sub(fewest_requests) > flags.balance_abs_threshold
        && f64::from(requests) > f64::from(fewest_requests) * flags.balance_rel_threshold;
    if is_imbalanced {
        slot = candidates
            .in_turn()
            .min_by_key(|slot| (slot.load.is_warming_up(), slot.weighed_requests()))?;
    }
    let cached = matches.cached(&slot.load);
    let reason = match above_threshold(cached.worth) {
        _ if is_imbalanced => Reason::Imbalance,
        0 if most_cached == 0 => Reason::NewPrefix,
        counted if counted < most_cached => Reason::Spill,
        _ => Reason::CachedPrefix,
    };
    Some(Placement::new(slot, reason).with_cached(cached))
}

/// The most of the prompt that any of these slots is known to have.
pub(crate) fn most_cached(set: &SlotSet, matches: &Matches<'_>) -> u64 {
    let cached = listed_slots(set, matches).map(|slot| matches.cached(&slot.load).worth);
    cached.max().unwrap_or(0)
}

/// A token that is computed again also delays every request that reaches its slot before the slot
/// is next idle. In a queue that is busy for a share of the time, that multiplies the token's cost
/// by 1 / (1 - share). Without this weight, spills would add load and so cause more spills. The second
/// copy also evicts other prefixes, and the power of 1.5 allows for that.
pub(crate) fn new_work_weight(set: &SlotSet) -> f64 {
    let idle_share = 1.0 - f64::from(set.busy_share.load(Relaxed)) / f64::from(ALL_BUSY);
    (idle_share * idle_share.sqrt()).recip().min(MAX_WEIGHT)
}

/// One busy slot is left out, because a popular prefix's own queue says nothing about the slot that
/// it would spill to.
fn note_busy_slots(set: &SlotSet, busy: usize, compared: usize) {
    let share = (busy.saturating_sub(1) * ALL_BUSY as usize)
        .checked_div(compared - 1)
        .unwrap_or(0) as u32;
    set.busy_share
        .store((31 * set.busy_share.load(Relaxed) + share) / 32, Relaxed);
}
