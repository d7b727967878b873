//! Which slot serves a leg.

mod round_robin;

use crate::fleet::{Slot, SlotSet, WorkerId};

/// Chooses among the slots, keeping off the workers in `avoid` unless there is no other.
pub(crate) fn choose<'a>(set: &'a SlotSet, avoid: &[WorkerId]) -> Option<&'a Slot> {
    let is_wanted = |slot: &Slot| !avoid.contains(&slot.worker().id);
    let settle_for_any = !set.slots.iter().any(is_wanted);
    let allowed = |slot: &Slot| settle_for_any || is_wanted(slot);
    round_robin::choose(set, allowed)
}
