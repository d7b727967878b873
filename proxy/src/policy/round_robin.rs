//! Every slot in turn.

use super::{Candidates, Placement, Reason};

pub(super) fn choose(candidates: Candidates<'_>) -> Option<Placement> {
    Some(Placement::new(candidates.in_turn().next()?, Reason::Turn))
}
