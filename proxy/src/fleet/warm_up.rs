//! Keeps a worker that joins a busy fleet from being flooded. With no work of its own it would get
//! every new request, so it starts with the average work of similar workers, which then fades.

use std::{collections::HashSet, time::Duration};

use tokio::time::Instant;

use super::{Snapshot, Worker, worker_state::WarmUp};

/// Starts a warm-up for each worker that serves in `fresh` and did not serve in `previous`.
pub(super) fn begin(previous: &Snapshot, fresh: &Snapshot, length: Duration) {
    let peers = &previous.all_models.serving.slots;
    let served: HashSet<_> = peers.iter().map(|slot| slot.worker().id).collect();
    for member in fresh
        .members()
        .iter()
        .filter(|member| member.serving && !served.contains(&member.worker.id))
    {
        let similar = peers.iter().filter(|slot| {
            slot.worker().spec.role == member.worker.spec.role
                && slot.member.family == member.family
        });
        let (slots, work) = similar.fold((0, 0), |(slots, work), slot| {
            (slots + 1, work + slot.load.work())
        });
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
