//! Adds a worker together with its settings, and drops those that are gone. Where a worker came from
//! decides when that is.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;
use tracing::{info, warn};

use super::drains;
use crate::{
    cluster::settings::Setting,
    fleet::{AdminState, EditRefusal, Fleet, HealthStatus, Origin, Table, Worker, WorkerSpec},
    util::lock,
};

/// How long a dead daemon's worker has to pass its first probe.
const ORPHAN_PROBE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a worker that a header named is kept after the last such request.
const NAMED_LIFETIME: Duration = Duration::from_secs(300);
/// How long a drain from before a crash waits for its worker, which would otherwise have left.
const DRAIN_AWAITS: Duration = Duration::from_secs(600);
/// [`expire`] runs twice a second, so a longer gap means that this process was held up.
const OWN_PAUSE: Duration = Duration::from_millis(1500);

/// The settings are made first, so that the worker is never paired without its group.
pub(crate) fn add_worker(
    fleet: &Fleet,
    spec: WorkerSpec,
    settings: Vec<Setting>,
) -> Result<Arc<Worker>, EditRefusal> {
    let registry = &fleet.registry;
    let mut table = lock(&registry.table);
    let known = table.workers.get(&spec.endpoint.to_string());
    if known.is_some_and(|known| known.state().admin_state != AdminState::Leaving) {
        return Err(EditRefusal::Exists);
    }
    registry.check_can_insert(&table, &spec)?;
    for setting in settings {
        let changed = fleet.settings.change(setting);
        changed.map_err(EditRefusal::ConfigConflict)?;
    }
    let worker = registry.insert_worker(&mut table, spec, Origin::Api)?;
    info!("{} worker {} was added", worker.spec.role, worker.name);
    drop(table);
    fleet.publish();
    Ok(worker)
}

/// Puts a worker with the spec that it has itself described in the place of this one.
pub(crate) fn redescribe(
    fleet: &Fleet,
    worker: &Worker,
    spec: WorkerSpec,
) -> Result<(), EditRefusal> {
    let mut table = lock(&fleet.registry.table);
    let is_present = table
        .workers
        .get(&worker.name)
        .is_some_and(|known| known.id == worker.id);
    if is_present && !worker.is_remote() && worker.state().admin_state != AdminState::Leaving {
        fleet
            .registry
            .insert_worker(&mut table, spec, worker.origin)?;
        drop(table);
        fleet.publish();
    }
    Ok(())
}

/// Follows a change in the workers that the flags name. Those that are no longer named finish their requests.
pub(crate) fn follow_flags(fleet: &Fleet, before: &[WorkerSpec], after: Vec<WorkerSpec>) {
    let mut table = lock(&fleet.registry.table);
    for old in before
        .iter()
        .filter(|old| after.iter().all(|new| new.endpoint != old.endpoint))
    {
        let name = old.endpoint.to_string();
        table.removed.remove(&name);
        if let Some(worker) = table
            .workers
            .get(&name)
            .filter(|worker| matches!(worker.origin, Origin::Flag | Origin::Api))
        {
            worker.state().admin_state = AdminState::Leaving;
            info!("{} worker {name} was removed", old.role);
        }
    }
    for new in after.into_iter().filter(|new| !before.contains(new)) {
        let (name, role) = (new.endpoint.to_string(), new.role);
        table.removed.remove(&name);
        // One that was first added through the API goes on serving.
        let is_there = |known: &Arc<Worker>| {
            known.spec.is_named_as(&new) && known.state().admin_state != AdminState::Leaving
        };
        if table.workers.get(&name).is_some_and(is_there) {
            continue;
        }
        match fleet.registry.insert_worker(&mut table, new, Origin::Flag) {
            Ok(_) => info!("{role} worker {name} was added"),
            Err(refusal) => warn!("worker {name} is left out: {refusal}"),
        }
    }
    drop(table);
    fleet.publish();
}

/// Drops removed workers once they are idle, and workers whose heartbeat has stopped. Streams
/// that are open on a dropped worker continue.
pub(crate) fn expire(fleet: &Fleet) {
    let receives_heartbeats = fleet.registry.receives_heartbeats();
    let is_gone = |worker: &Worker| {
        let state = worker.state();
        match worker.origin {
            Origin::Heartbeat { lifetime_ms } => {
                receives_heartbeats && state.last_heard.elapsed().as_millis() > lifetime_ms.into()
            }
            // A worker whose daemon is gone could restart in another role unnoticed.
            Origin::Lease if state.reporter.is_none() => match state.health.status {
                HealthStatus::Starting => state.last_heard.elapsed() > ORPHAN_PROBE_TIMEOUT,
                health => health == HealthStatus::Down,
            },
            Origin::Lease => false,
            Origin::Header => {
                state.last_heard.elapsed() > NAMED_LIFETIME && worker.open_legs() == 0
            }
            Origin::Pod | Origin::Flag | Origin::Api => {
                let is_leaving = state.admin_state == AdminState::Leaving;
                drop(state);
                is_leaving && drains::may_drop(fleet, worker)
            }
        }
    };
    let mut table = lock(&fleet.registry.table);
    excuse_own_pause(&mut table);
    table
        .awaited_drains
        .retain(|_, since| since.elapsed() < DRAIN_AWAITS);
    let gone: Vec<_> = table
        .workers
        .extract_if(.., |_, worker| is_gone(worker))
        .collect();
    drop(table);
    for (name, worker) in &gone {
        if let Origin::Heartbeat { .. } = worker.origin {
            let role = worker.spec.role;
            warn!("{role} worker {name} expired: its heartbeat stopped");
        }
        worker.depart();
        if !worker.is_remote() {
            fleet.settings.end_drain_until_restart(name);
        }
    }
    let has_lapsed = lock(&fleet.snapshots.groups).has_lapsed();
    if !gone.is_empty() || has_lapsed {
        fleet.publish();
    }
}

/// While this process did not run, it could read no heartbeat. That time is not the workers' silence.
fn excuse_own_pause(table: &mut Table) {
    let now = Instant::now();
    let pause = table.last_expiry.replace(now).map(|last| now - last);
    if let Some(pause) = pause.filter(|&pause| pause > OWN_PAUSE) {
        for worker in table.workers.values() {
            let mut state = worker.state();
            state.last_heard = now.min(state.last_heard + pause);
        }
    }
}
