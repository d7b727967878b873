//! Picks the slots that a policy compares. In a large set that is a sample, so that a choice costs
//! the same however large the fleet is. The best of 16 slots is nearly as idle as the best of all.

use std::iter::repeat_with;

use super::Candidates;
use crate::{
    fleet::{Slot, SlotSet},
    routing::prefix_index::Matches,
};

/// A set of up to this many slots is compared whole.
pub(super) const MAX_COMPARED: usize = 256;
const SAMPLE: usize = 16;

/// A retry compares all slots, because a sample might have only workers that have failed it.
fn is_sampled(candidates: Candidates<'_>) -> bool {
    candidates.set.slots.len() > MAX_COMPARED && !candidates.avoids_any()
}

fn random_slots(candidates: Candidates<'_>) -> impl Iterator<Item = &Slot> {
    let slots = &candidates.set.slots;
    repeat_with(|| &slots[fastrand::usize(..slots.len())])
}

/// The slot whose turn it is, followed by all others or by a random sample of them.
pub(super) fn in_turn(candidates: Candidates<'_>) -> impl Iterator<Item = &Slot> {
    let (ordered, random) = if is_sampled(candidates) {
        (1, SAMPLE - 1)
    } else {
        (usize::MAX, 0)
    };
    let first = candidates.in_turn().take(ordered);
    first.chain(random_slots(candidates).take(random))
}

/// The slots of the set that the index lists for a prompt.
pub(crate) fn listed_slots<'a>(
    set: &'a SlotSet,
    matches: &Matches<'_>,
) -> impl Iterator<Item = &'a Slot> {
    matches
        .listed_caches()
        .filter_map(|id| set.slot_with_cache(id))
}

/// The slots to compare for one prompt.
pub(super) struct PromptSample<'a> {
    candidates: Candidates<'a>,
    /// It is empty if all candidates are compared.
    slots: Vec<&'a Slot>,
}

impl<'a> PromptSample<'a> {
    /// A sample has every slot that the index lists for the prompt. The others follow from the
    /// prompt's hash, so that separate daemons agree on them.
    pub fn new(candidates: Candidates<'a>, matches: &Matches<'_>) -> Self {
        let mut slots = Vec::new();
        if is_sampled(candidates) {
            let set = candidates.set;
            slots.extend(set.slots_from_hash(matches.first_new_block).take(SAMPLE));
            // Without these, a flood of equal prompts could never leave the same few slots.
            // Counting the idle ones, rather than stopping at the first, lets cache misses overlap.
            let idle = slots.iter().filter(|slot| slot.load.requests() == 0);
            if idle.count() == 0 {
                slots.extend(random_slots(candidates).take(SAMPLE));
            }
            slots.extend(listed_slots(set, matches));
        }
        Self { candidates, slots }
    }

    pub fn iter(&self) -> impl Iterator<Item = &'a Slot> {
        let whole = if self.slots.is_empty() { usize::MAX } else { 0 };
        let all = self.candidates.iter().take(whole);
        all.chain(self.slots.iter().copied())
    }
}
