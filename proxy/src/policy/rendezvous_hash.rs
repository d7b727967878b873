//! Each key scores every slot, and takes the best that has room.

use super::{Candidates, Placement, bounded};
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
