//! Changes a worker's health, by what its probes and its legs show.

use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;
use tracing::{info, warn};

use crate::{
    error::{Fault, LegError},
    fleet::{Fleet, Health, HealthStatus, Worker},
    role::Role,
    util::lock,
};

pub(crate) fn probed(fleet: &Fleet, worker: &Worker, result: Result<(), &LegError>) {
    worker.state().probe_fault = result.err().map(|error| error.fault);
    if worker.state().is_unconfirmed() {
        return;
    }
    if result.is_err_and(|error| error.fault.is_refusal()) {
        lock(&fleet.starts).note_refusal(&worker.spec);
    }
    let (checks, breaker) = (&fleet.config().health, &fleet.config().breaker);
    update_health(fleet, worker, result.err(), |health| match result {
        Ok(()) => health.probe_passed(checks, breaker, Instant::now()),
        Err(error) => health.probe_failed(checks, error.fault.is_refusal()),
    });
}

/// Counts a leg that failed at the given time towards ejecting its worker.
pub(crate) fn leg_failed(fleet: &Fleet, worker: &Worker, fault: Fault, failed_at: Instant) {
    update_health(fleet, worker, Some(&fault.into()), |health| {
        health.leg_failed(&fleet.config().breaker, failed_at, Instant::now())
    });
}

pub(crate) fn leg_succeeded(fleet: &Fleet, worker: &Worker, ended_at: Instant) {
    if worker.has_recent_failures.load(Relaxed) {
        update_health(fleet, worker, None, |health| health.leg_succeeded(ended_at));
    }
}

pub(crate) fn update_health(
    fleet: &Fleet,
    worker: &Worker,
    error: Option<&LegError>,
    change: impl FnOnce(&mut Health),
) {
    let mut state = worker.state();
    let before = state.health.status;
    change(&mut state.health);
    worker
        .has_recent_failures
        .store(state.health.has_recent_failures(), Relaxed);
    let after = state.health.status;
    if after == before {
        return;
    }
    state.cause = error.map(|error| error.fault.label());
    match after {
        HealthStatus::Down => worker.note_outage(&mut state),
        HealthStatus::Ejected => drop(worker.ejections.fetch_add(1, Relaxed)),
        HealthStatus::Starting | HealthStatus::Healthy => {}
    }
    drop(state);
    let (role, name, health) = (worker.spec.role, &worker.name, after.name());
    match (error, before, role) {
        (Some(error), ..) => warn!("{role} worker {name} is {health}: it {error}"),
        // Launch scripts that were written for vllm-router wait for these words and then send
        // requests, so the line is logged after the worker is in the snapshot.
        (None, HealthStatus::Starting, Role::Prefill | Role::Decode) => {
            let words = if role == Role::Prefill {
                "Add Prefill"
            } else {
                "Add Decode"
            };
            let line = format!("{role} worker {name} is {health} ({words})");
            lock(&fleet.registry.table).admissions.push(line);
        }
        (None, ..) => info!("{role} worker {name} is {health}"),
    }
    fleet.publish();
}
