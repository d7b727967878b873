//! Slots own points on a ring, and a key takes the next one along that has room.

use super::{Candidates, Placement, bounded};
use crate::{fleet::SlotSet, hash};

/// Shares of the ring then differ by about a tenth.
const POINTS_PER_SLOT: u64 = 128;

fn position(hash: u64) -> u32 {
    (hash >> 32) as u32
}

fn ring_of(set: &SlotSet) -> Box<[(u32, u32)]> {
    let points = set.slots.iter().zip(0..).flat_map(|(slot, index)| {
        (0..POINTS_PER_SLOT).map(move |point| (position(hash::join(slot.load.hash, point)), index))
    });
    let mut ring: Box<[_]> = points.collect();
    ring.sort_unstable();
    ring
}

pub(super) fn choose(candidates: Candidates<'_>, key: u64) -> Option<Placement> {
    let set = candidates.set;
    let ring = set.ring.get_or_init(|| ring_of(set));
    let (before, from) = ring.split_at(ring.partition_point(|&(point, _)| point < position(key)));
    bounded::choose(candidates, |has_room| {
        let mut owners = from
            .iter()
            .chain(before)
            .map(|&(_, index)| &set.slots[index as usize]);
        owners.find(|slot| candidates.includes(slot) && has_room(slot))
    })
}
