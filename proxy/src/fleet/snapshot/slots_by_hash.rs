//! Finds a slot by the hash of its worker's address and its rank, which is how one process names a
//! slot to another.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use crate::fleet::{Fleet, Slot, Snapshot};

/// Every rank of every worker in one snapshot, whatever its health.
pub(crate) struct SlotsByHash {
    snapshot: Arc<Snapshot>,
    slots: HashMap<u64, Slot>,
    groups: HashSet<u64>,
}

impl SlotsByHash {
    pub fn of(fleet: &Fleet) -> Self {
        let snapshot = Arc::clone(&fleet.snapshot());
        let (mut slots, mut groups) = (HashMap::new(), HashSet::new());
        for view in snapshot.views() {
            let ranks = (0..view.worker.spec.dp_size).map(|rank| Slot::new(view, rank));
            slots.extend(ranks.map(|slot| (slot.load.hash, slot)));
            groups.insert(view.group.key.hash);
        }
        Self {
            snapshot,
            slots,
            groups,
        }
    }

    /// Does nothing unless the fleet has a newer snapshot.
    pub fn update(&mut self, fleet: &Fleet) {
        if !Arc::ptr_eq(&self.snapshot, &fleet.snapshot()) {
            *self = Self::of(fleet);
        }
    }

    pub fn get(&self, hash: u64) -> Option<&Slot> {
        self.slots.get(&hash)
    }

    pub fn has_group(&self, hash: u64) -> bool {
        self.groups.contains(&hash)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Slot> {
        self.slots.values()
    }
}
