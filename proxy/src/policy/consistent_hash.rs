//! The `consistent_hash` policy. Slots own points on a ring, and a key goes to the owner of the next
//! point that is not overloaded.

use super::{Placement, bounded, candidates::Candidates};

pub(super) fn choose(candidates: Candidates<'_>, key: u64) -> Option<Placement> {
    let set = candidates.set;
    let indices = set.ring.as_ref()?.slots_from(key);
    bounded::choose(candidates, |has_room| {
        let mut owners = indices.clone().map(|index| &set.slots[index]);
        owners.find(|slot| candidates.includes(slot) && has_room(slot))
    })
}
