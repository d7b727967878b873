//! Limits the load that the hash policies put on one slot, so that a popular key cannot swamp it.

use super::Candidates;
use crate::{
    fleet::Slot,
    routing::{Placement, Reason},
};

/// A slot with fewer requests is never passed over. In an idle fleet any work at all is far above
/// the mean, and a session should still stay on its slot.
const MIN_REQUESTS_TO_OVERFLOW: u32 = 4;

/// `best_among` returns the key's preferred slot among those that pass a filter.
pub(super) fn choose<'a>(
    candidates: Candidates<'a>,
    best_among: impl Fn(&dyn Fn(&Slot) -> bool) -> Option<&'a Slot>,
) -> Option<Placement> {
    let preferred = best_among(&|_| true)?;
    if preferred.load.requests() < MIN_REQUESTS_TO_OVERFLOW {
        return Some(Placement::new(preferred, Reason::Hash));
    }
    let work = |slot: &Slot| slot.weigh(slot.load.work());
    let mean = candidates.iter().map(work).sum::<u64>() / candidates.count() as u64;
    let has_room = |slot: &Slot| {
        slot.load.requests() < MIN_REQUESTS_TO_OVERFLOW || work(slot) <= mean + mean / 4
    };
    if !has_room(preferred)
        && let Some(next_best) = best_among(&has_room)
    {
        return Some(Placement::new(next_best, Reason::HashOverflow));
    }
    Some(Placement::new(preferred, Reason::Hash))
}
