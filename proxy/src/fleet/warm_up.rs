//! Keeps a worker that joins a busy fleet from being flooded. With no work of its own it would get
//! every new request, so it starts with the average work of similar workers, which then fades.

use std::time::Duration;

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;

use super::{Member, Snapshot, Worker, worker_state::WarmUp};

/// Starts a warm-up for each worker that serves in `fresh` and did not serve in `previous`.
pub(super) fn begin(previous: &Snapshot, fresh: &Snapshot, length: Duration) {
    let peers = &previous.all_models.serving.slots;
    let served: HashSet<_> = peers.iter().map(|slot| slot.worker().id).collect();
    let kind = |member: &Member| (member.worker.spec.role, member.family);
    let mut totals = HashMap::<_, (u64, u64)>::default();
    for slot in peers {
        let (slots, work) = totals.entry(kind(&slot.member)).or_default();
        (*slots, *work) = (*slots + 1, *work + slot.load.work());
    }
    let members = fresh.members().iter();
    for member in members.filter(|member| member.serving && !served.contains(&member.worker.id)) {
        let (slots, work) = totals.get(&kind(member)).copied().unwrap_or_default();
        member.worker.state().warm_up = Some(WarmUp {
            began: Instant::now(),
            initial_work: u64::checked_div(work, slots).unwrap_or(0),
        });
        advance(&member.worker, length);
    }
}

/// Lowers a worker's added work in proportion to the time that has passed.
pub(super) fn advance(worker: &Worker, length: Duration) {
    let mut state = worker.state();
    let Some(WarmUp {
        began,
        initial_work,
    }) = state.warm_up
    else {
        return;
    };
    let left = length.saturating_sub(began.elapsed());
    let share_left = if left.is_zero() {
        0.0
    } else {
        left.div_duration_f64(length)
    };
    for load in &worker.loads {
        load.set_warm_up_work((initial_work as f64 * share_left) as u64);
    }
    state.warm_up.take_if(|_| left.is_zero());
}
