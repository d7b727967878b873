//! The `least_loaded` policy takes the slot with the least work, and breaks ties by round robin.

use super::{Placement, Reason, candidates::Candidates};

pub(super) fn choose(candidates: Candidates<'_>) -> Option<Placement> {
    let slot = candidates
        .in_turn()
        .min_by_key(|slot| slot.weigh(slot.load.wait()))?;
    Some(Placement::new(slot, Reason::LeastWork))
}
