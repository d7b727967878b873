//! Every slot in turn. All shards share the count, so the spread is exact.

use std::sync::atomic::Ordering::Relaxed;

use crate::fleet::{Slot, SlotSet};

pub(super) fn choose(set: &SlotSet, allowed: impl Fn(&Slot) -> bool) -> Option<&Slot> {
    let start = set
        .turn
        .fetch_add(1, Relaxed)
        .checked_rem(set.slots.len())?;
    let (before, from) = set.slots.split_at(start);
    from.iter().chain(before).find(|slot| allowed(slot))
}
