//! The slot with the least work. Ties go round in turn.

use super::{Candidates, Placement, Reason};

pub(super) fn choose(candidates: Candidates<'_>) -> Option<Placement> {
    let slot = candidates.in_turn().min_by_key(|slot| slot.load.work())?;
    Some(Placement::new(slot, Reason::LeastWork))
}
