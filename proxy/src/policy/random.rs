//! The `random` policy gives every slot an equal chance.

use super::{Placement, Reason, candidates::Candidates};

pub(super) fn choose(candidates: Candidates<'_>) -> Option<Placement> {
    let index = fastrand::choice(0..candidates.count())?;
    Some(Placement::new(candidates.nth(index)?, Reason::Random))
}
