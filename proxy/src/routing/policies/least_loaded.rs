//! The `least_loaded` policy takes the slot with the least work, and breaks ties by round robin.

use super::{Candidates, sample};
use crate::routing::{Placement, Reason};

pub(crate) fn choose(candidates: Candidates<'_>) -> Option<Placement> {
    let slot = sample::in_turn(candidates).min_by_key(|slot| slot.weigh(slot.load.wait()))?;
    Some(Placement::new(slot, Reason::LeastWork))
}
