//! The `rendezvous_hash` policy. A key gives every slot a score, and goes to the best slot that is not
//! overloaded.

use super::{Placement, bounded, candidates::Candidates};
use crate::{fleet::Slot, hash};

/// Lower is better.
#[inline]
pub(super) fn score(key: u64, slot: &Slot) -> u64 {
    hash::join(key, slot.load.hash)
}

pub(super) fn choose(candidates: Candidates<'_>, key: u64) -> Option<Placement> {
    bounded::choose(candidates, |has_room| {
        candidates
            .iter()
            .filter(|slot| has_room(slot))
            .min_by_key(|slot| score(key, slot))
    })
}
