//! The bound on load that keeps one hot key from swamping its slot.

use super::{Candidates, Placement, Reason};
use crate::fleet::Slot;

/// In an idle fleet any work at all is far over the mean, and a session should still stay put.
const ALWAYS_ROOM_FOR: u32 = 4;

/// `best_among` gives the key's favourite of the slots that a test lets through.
pub(super) fn choose<'a>(
    candidates: Candidates<'a>,
    best_among: impl Fn(&dyn Fn(&Slot) -> bool) -> Option<&'a Slot>,
) -> Option<Placement> {
    let favourite = best_among(&|_| true)?;
    if favourite.load.requests() < ALWAYS_ROOM_FOR {
        return Some(Placement::new(favourite, Reason::Hash));
    }
    let mean =
        candidates.iter().map(|slot| slot.load.work()).sum::<u64>() / candidates.count() as u64;
    let has_room =
        |slot: &Slot| slot.load.requests() < ALWAYS_ROOM_FOR || slot.load.work() <= mean + mean / 4;
    Some(
        match Some(favourite)
            .filter(|slot| !has_room(slot))
            .and_then(|_| best_among(&has_room))
        {
            Some(next_best) => Placement::new(next_best, Reason::HashOverflow),
            None => Placement::new(favourite, Reason::Hash),
        },
    )
}
