//! Drains a worker: it takes no new work, and its legs are waited for.
//!
//! A drain at one daemon, a removal and a pod that is no longer ready are kept in the worker's own
//! state, and a drain at every daemon is a shared setting. [`admin_state`] reads both. Every kind
//! then waits on [`idleness`], and differs only in how far that must go.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    cluster::settings::WorkerSettings,
    fleet::{AdminState, Fleet, Origin, Worker, worker::state::WorkerState},
    role::Role,
    util::lock,
};

/// Long enough for every daemon to learn of a drain, and for the engine to report once more.
const SETTLE: Duration = Duration::from_secs(2);

/// Whether a worker takes new work, and if not, why.
pub(crate) fn admin_state(state: &WorkerState, settings: &WorkerSettings) -> AdminState {
    match state.admin_state {
        AdminState::Active if settings.drain.is_some() => AdminState::Drained,
        own => own,
    }
}

/// How far the wait for a worker's legs has come. Each step includes those before it.
#[derive(PartialEq, PartialOrd)]
enum Idleness {
    Busy,
    /// This process has no leg on it.
    Here,
    /// Nor has anyone else that we know of.
    Everywhere,
    /// It is draining, and has been idle for so long that nobody else can need it either.
    Settled,
}

fn idleness(fleet: &Fleet, worker: &Worker) -> Idleness {
    let state = worker.state();
    // Prefill's leg has ended by the time that decode fetches the blocks.
    let holds_blocks = worker.spec.role == Role::Prefill
        && state.reports.iter().any(|report| report.kv_usage > 0.0);
    let needed = if holds_blocks {
        SETTLE + fleet.config().deadlines.kv_hold
    } else {
        SETTLE
    };
    if worker.open_legs() > 0 {
        Idleness::Busy
    } else if worker.requests() > 0 {
        Idleness::Here
    } else if state.idle_since.is_none_or(|at| at.elapsed() < needed) {
        Idleness::Everywhere
    } else {
        Idleness::Settled
    }
}

/// Whether the worker is drained or leaving, and no request needs it any more.
pub(crate) fn may_stop(fleet: &Fleet, worker: &Worker) -> bool {
    idleness(fleet, worker) == Idleness::Settled
}

/// Whether a worker that is leaving can be dropped from the fleet.
pub(super) fn may_drop(fleet: &Fleet, worker: &Worker) -> bool {
    let needed = match worker.origin {
        // A pod leaves every daemon at once, and a drain must go on counting their streams.
        Origin::Pod if fleet.daemons.count() > 1 => Idleness::Settled,
        Origin::Pod => Idleness::Everywhere,
        _ => Idleness::Here,
    };
    idleness(fleet, worker) >= needed
}

/// Call this twice a second.
pub(crate) fn follow_drains(fleet: &Fleet) {
    for view in fleet.snapshot().views() {
        let (worker, is_draining) = (&view.worker, view.is_draining());
        let is_idle = is_draining && idleness(fleet, worker) >= Idleness::Everywhere;
        let mut state = worker.state();
        state.idle_since = is_idle.then(|| state.idle_since.unwrap_or_else(Instant::now));
        drop(state);
        let is_evacuated = is_draining && fleet.settings.of_worker(&worker.name).moves_streams;
        worker.evacuation.renew(is_evacuated);
        if is_draining && !may_stop(fleet, worker) {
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
