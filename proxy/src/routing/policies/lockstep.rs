//! Chooses a decode slot where workers have several ranks. A worker's ranks take each step together, so all
//! of them are as slow as the busiest, and work below that one's is free.

use super::{Candidates, sample};
use crate::{
    fleet::{CONTEXT_PER_UNIT, Slot, WORK_PER_LEG},
    routing::{Placement, Reason},
};

/// Takes the slot where the request adds least to the sum of all sequences' steps, its own included.
pub(crate) fn choose(candidates: Candidates<'_>, context: u64) -> Option<Placement> {
    let added = WORK_PER_LEG + context / CONTEXT_PER_UNIT;
    let mut seen = Vec::new();
    let one_of_each_worker = sample::in_turn(candidates).filter(|slot| {
        let is_new = !seen.contains(&slot.worker().id);
        seen.extend(is_new.then_some(slot.worker().id));
        is_new
    });
    let costs = one_of_each_worker.map(|slot| {
        let ranks = &slot.worker().loads[..slot.view.rank_count().into()];
        let idlest = ranks
            .iter()
            .min_by_key(|load| load.work())
            .unwrap_or(&slot.load);
        let slowest = ranks.iter().map(|load| load.work()).max().unwrap_or(0);
        let sequences: u64 = ranks.iter().map(|load| u64::from(load.requests())).sum();
        let step = slowest.max(idlest.work() + added);
        (
            slot.weigh(step + (step - slowest) * sequences),
            slot,
            idlest.hash,
        )
    });
    let (_, of_worker, idlest) = costs.min_by_key(|&(cost, ..)| cost)?;
    let slot: &Slot = candidates.set.slot(idlest).unwrap_or(of_worker);
    Some(Placement::new(slot, Reason::LeastWork))
}
