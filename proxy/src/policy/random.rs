//! Any slot, with equal chances.

use super::{Candidates, Placement, Reason};

pub(super) fn choose(candidates: Candidates<'_>) -> Option<Placement> {
    let index = fastrand::choice(0..candidates.count())?;
    Some(Placement::new(candidates.nth(index)?, Reason::Random))
}
