//! Decides when a drained worker may be stopped.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    fleet::{
        parts::Fleet,
        worker::{AdminState, Worker},
    },
    role::Role,
    util::lock,
};

/// Long enough for every daemon to learn of a drain, and for the engine to report once more.
const SETTLE: Duration = Duration::from_secs(2);

/// Call this twice a second.
pub(crate) fn follow_drains(fleet: &Fleet) {
    for view in fleet.snapshot().views() {
        let (worker, is_out) = (&view.worker, view.admin_state != AdminState::Active);
        let is_idle = is_out && worker.requests() == 0;
        let mut state = worker.state();
        state.idle_since = is_idle.then(|| state.idle_since.unwrap_or_else(Instant::now));
        drop(state);
        let is_evacuated = is_out && fleet.settings.of_worker(&worker.name).moves_streams;
        worker.evacuation.renew(is_evacuated);
        if is_out && !may_stop(fleet, worker) {
            worker.scrape_now.notify_one();
        }
    }
    let table = lock(&fleet.registry.table);
    let departed = lock(&fleet.settings.table).forget_old(|name| table.workers.contains_key(name));
    drop(table);
    for name in departed {
        fleet.settings.end_drain_until_restart(&name);
    }
}

/// Whether the worker is drained or leaving, and no request needs it any more.
pub(crate) fn may_stop(fleet: &Fleet, worker: &Worker) -> bool {
    let state = worker.state();
    // Prefill's leg has ended by the time that decode fetches the blocks.
    let holds_blocks = worker.spec.role == Role::Prefill
        && state.reports.iter().any(|report| report.kv_usage > 0.0);
    let needed = if holds_blocks {
        SETTLE + fleet.config.deadlines.kv_hold
    } else {
        SETTLE
    };
    state
        .idle_since
        .is_some_and(|since| since.elapsed() >= needed)
        && worker.requests() == 0
}
