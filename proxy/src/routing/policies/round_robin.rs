//! The `round_robin` policy takes the slots in turn.

use super::Candidates;
use crate::routing::{Placement, Reason};

pub(crate) fn choose(candidates: Candidates<'_>) -> Option<Placement> {
    Some(Placement::new(candidates.in_turn().next()?, Reason::Turn))
}
