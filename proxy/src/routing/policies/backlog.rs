//! Keeps a policy from filling one slot beyond `--max-prefill-backlog-tokens` while another has room.

use super::Candidates;
use crate::{
    fleet::Now,
    routing::{Placement, Reason},
};

/// A slot that has the request's prefix or session may take this many backlogs. Waiting a little
/// longer there is cheaper than computing the prompt again.
const BACKLOGS_WITH_AFFINITY: u64 = 2;

/// The slot to use instead, if the chosen one is too full.
pub(crate) fn spill(
    chosen: &Placement,
    candidates: Candidates<'_>,
    limit: u64,
) -> Option<Placement> {
    let has_affinity = chosen.cached > 0 || matches!(chosen.reason, Reason::Hash | Reason::Session);
    let allowed = if has_affinity {
        BACKLOGS_WITH_AFFINITY * limit
    } else {
        limit
    };
    // A slot that is nearly through a long prompt may be the quickest, although it counts as full.
    if chosen.slot.load.backlog_left(Now::read()) < allowed {
        return None;
    }
    let emptiest = candidates.iter().min_by_key(|slot| slot.load.backlog())?;
    (emptiest.load.backlog() < limit).then(|| Placement::new(emptiest, Reason::Backlog))
}
