//! The `power_of_two` policy takes the less busy of two random slots. This keeps daemons that have
//! the same stale view of the load from all choosing the same slot.

use super::Candidates;
use crate::routing::{Placement, Reason};

pub(crate) fn choose(candidates: Candidates<'_>) -> Option<Placement> {
    let drawn = if candidates.is_weighted() {
        [candidates.draw_by_weight(), candidates.draw_by_weight()]
    } else {
        let count = candidates.count();
        let first = fastrand::choice(0..count)?;
        let second = (first + fastrand::choice(1..count).unwrap_or(0)) % count;
        [first, second].map(|index| candidates.nth(index))
    };
    let drawn = drawn.into_iter().flatten();
    let slot = drawn.min_by_key(|slot| slot.weigh(slot.load.wait()))?;
    Some(Placement::new(slot, Reason::BetterOfTwo))
}
