//! The `consistent_hash` policy. Slots own points on a ring, and a key goes to the owner of the next
//! point that is not overloaded.

use super::{Candidates, bounded};
use crate::{fleet::Slot, routing::Placement, util::hash};

pub(crate) fn choose(candidates: Candidates<'_>, key: u64) -> Option<Placement> {
    let set = candidates.set;
    let indices = set.ring.as_ref()?.slots_from(key);
    // A key passes over a share of a lighter slot's points, and always over the same ones.
    let stops_at = |slot: &Slot, step| {
        slot.weight >= 1.0 || (hash::join(key, step) as f32) < slot.weight * u64::MAX as f32
    };
    bounded::choose(candidates, |has_room| {
        let owners = indices.clone().map(|index| &set.slots[index]).zip(0..);
        let mut owners = owners.filter(|(slot, _)| candidates.includes(slot) && has_room(slot));
        let found = owners.clone().find(|&(slot, step)| stops_at(slot, step));
        let (slot, _) = found.or_else(|| owners.next())?;
        Some(slot)
    })
}
