//! The `random` policy gives every slot a chance in proportion to its weight.

use super::Candidates;
use crate::routing::{Placement, Reason};

pub(crate) fn choose(candidates: Candidates<'_>) -> Option<Placement> {
    let slot = if candidates.is_weighted() {
        candidates.draw_by_weight()
    } else {
        candidates.nth(fastrand::choice(0..candidates.count())?)
    };
    Some(Placement::new(slot?, Reason::Random))
}
