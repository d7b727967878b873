//! The less busy of two slots drawn at random. Daemons with the same stale view do not all agree.

use super::{Candidates, Placement, Reason};

pub(super) fn choose(candidates: Candidates<'_>) -> Option<Placement> {
    let count = candidates.count();
    let first = fastrand::choice(0..count)?;
    let second = (first + fastrand::choice(1..count).unwrap_or(0)) % count;
    let drawn = [first, second]
        .into_iter()
        .filter_map(|index| candidates.nth(index));
    Some(Placement::new(
        drawn.min_by_key(|slot| slot.load.work())?,
        Reason::BetterOfTwo,
    ))
}
