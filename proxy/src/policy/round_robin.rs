//! The `round_robin` policy takes the slots in turn.

use super::{Placement, Reason, candidates::Candidates};

pub(super) fn choose(candidates: Candidates<'_>) -> Option<Placement> {
    Some(Placement::new(candidates.in_turn().next()?, Reason::Turn))
}
