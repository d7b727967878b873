//! The ring that `consistent_hash` chooses from. Sorting it takes long in a large fleet, so it is
//! built with the snapshot on the control thread, and from the previous ring where possible.

use std::{collections::HashMap, sync::Arc};

use crate::util::hash;

/// With this many points, the slots' shares of the ring differ by about a tenth.
const POINTS_PER_SLOT: u64 = 128;

#[derive(Default)]
pub(crate) struct HashRing {
    slot_hashes: Vec<u64>,
    /// Each point's position and the index of its slot, sorted by position.
    points: Vec<(u32, u32)>,
}

fn position(hash: u64) -> u32 {
    (hash >> 32) as u32
}

impl HashRing {
    pub(super) fn new(slot_hashes: Vec<u64>, previous: Option<&Arc<Self>>) -> Arc<Self> {
        let previous = previous.cloned().unwrap_or_default();
        if previous.slot_hashes == slot_hashes {
            return previous;
        }
        let mut added: HashMap<u64, u32> = slot_hashes.iter().copied().zip(0..).collect();
        let old_slots = previous.slot_hashes.iter();
        let new_indices: Vec<_> = old_slots.map(|hash| added.remove(hash)).collect();

        let mut points = Vec::with_capacity(slot_hashes.len() * POINTS_PER_SLOT as usize);
        for &(position, index) in &previous.points {
            points.extend(new_indices[index as usize].map(|index| (position, index)));
        }
        for (slot, index) in added {
            for point in 0..POINTS_PER_SLOT {
                points.push((position(hash::join(slot, point)), index));
            }
        }
        // The stable sort is quick on the part that is in order already.
        points.sort();
        Arc::new(Self {
            slot_hashes,
            points,
        })
    }

    /// Goes once round the ring from a key's position, and yields the index of each point's slot.
    pub fn slots_from(&self, key: u64) -> impl Iterator<Item = usize> + Clone {
        let start = self
            .points
            .partition_point(|&(point, _)| point < position(key));
        let (before, after) = self.points.split_at(start);
        after.iter().chain(before).map(|&(_, index)| index as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ring_does_not_depend_on_the_one_that_it_was_built_from() {
        let previous = HashRing::new(vec![1, 2, 3, 4], None);
        assert_eq!(
            HashRing::new(vec![5, 1, 4, 3], Some(&previous)).points,
            HashRing::new(vec![5, 1, 4, 3], None).points
        );
    }
}
