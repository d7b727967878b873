//! The `rendezvous_hash` policy. A key gives every slot a score, and goes to the best slot that is not
//! overloaded.

use super::{Candidates, bounded};
use crate::{
    fleet::{Slot, SlotSet},
    routing::Placement,
    util::hash,
};

/// Lower is better.
#[inline]
pub(super) fn score(key: u64, slot: &Slot, is_weighted: bool) -> u64 {
    let hash = hash::join(key, slot.load.hash);
    if is_weighted {
        weighted_score(hash, slot.weight)
    } else {
        hash
    }
}

/// Chooses among equal slots as `cache_aware` does. Lower is better.
pub(crate) fn tie_break(key: u64, slot: &Slot, set: &SlotSet) -> u64 {
    score(key, slot, !set.weight_sums.is_empty())
}

/// Of several such scores, each is the lowest with a chance in proportion to its weight.
pub(crate) fn weighted_score(hash: u64, weight: f32) -> u64 {
    let uniform = (hash >> 11) as f64 / (1_u64 << 53) as f64;
    // The bits of floats without a sign are ordered as the floats are.
    ((-uniform).ln_1p().abs() / f64::from(weight)).to_bits()
}

pub(crate) fn choose(candidates: Candidates<'_>, key: u64) -> Option<Placement> {
    bounded::choose(candidates, |has_room| {
        candidates
            .iter()
            .filter(|slot| has_room(slot))
            .min_by_key(|slot| score(key, slot, candidates.is_weighted()))
    })
}
