//! Keeps a worker that joins a busy fleet from being flooded. With no work of its own it would get
//! every new request, so it starts with the average work of similar workers, which then fades.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;

use crate::fleet::{Snapshot, Worker, worker::WarmUp};

/// Starts a warm-up for each worker that serves in `fresh` and did not serve in `previous`.
pub(crate) fn begin(previous: &Snapshot, fresh: &Snapshot, length: Duration) {
    let peers = &previous.all_models.serving.slots;
    let served: HashSet<_> = peers.iter().map(|slot| slot.worker().id).collect();
    let mut totals = HashMap::<_, (u64, u64)>::default();
    for slot in peers {
        let (slots, work) = totals.entry(slot.view.job()).or_default();
        (*slots, *work) = (*slots + 1, *work + slot.load.work());
    }
    let views = fresh.views().iter();
    for view in views.filter(|view| view.serving && !served.contains(&view.worker.id)) {
        let (slots, work) = totals.get(&view.job()).copied().unwrap_or_default();
        view.worker.state().warm_up = Some(WarmUp {
            began: Instant::now(),
            initial_work: u64::checked_div(work, slots).unwrap_or(0),
        });
        advance(&view.worker, length);
    }
}

/// Lowers a worker's added work in proportion to the time that has passed.
pub(crate) fn advance(worker: &Worker, length: Duration) {
    let mut state = worker.state();
    let Some(warm_up) = state.warm_up else {
        return;
    };
    let left = length.saturating_sub(warm_up.began.elapsed());
    let share_left = if left.is_zero() {
        0.0
    } else {
        left.div_duration_f64(length)
    };
    let work = (warm_up.initial_work as f64 * share_left) as u64;
    for load in &worker.loads {
        load.warm_up_work.store(work, Relaxed);
    }
    state.warm_up.take_if(|_| left.is_zero());
}
