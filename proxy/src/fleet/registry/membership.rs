//! Adds and removes workers. A worker can come from a heartbeat, a flag, a pod, an API call or a header, and
//! where it came from decides when it is removed.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::Instant;
use tracing::{info, warn};

use super::table::{Fleet, Table};
use crate::{
    cluster::Setting,
    fleet::{
        health::HealthStatus,
        worker::{AdminState, Origin, Worker, WorkerSpec},
    },
    kernel::Traffic,
    role::Role,
    util::lock,
};

/// How long a dead daemon's worker has to pass its first probe.
const ORPHAN_PROBE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a worker that a header named is kept after the last such request.
const NAMED_LIFETIME: Duration = Duration::from_secs(300);
/// A worker that is refused tries again several times a second.
const REFUSAL_SHOWN_FOR: Duration = Duration::from_secs(30);
/// [`Fleet::expire`] runs twice a second, so a longer gap means that this process was held up.
const OWN_PAUSE: Duration = Duration::from_millis(1500);

/// Why a change to the set of workers was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum EditRefusal {
    #[error("there are --max-workers already")]
    Full,
    #[error("it exists already")]
    Exists,
    #[error("there is no such worker")]
    Unknown,
    #[error("its next heartbeat would bring it back: drain it, or stop it")]
    SendsHeartbeats,
    #[error("{0}")]
    ConfigConflict(&'static str),
}

impl Fleet {
    /// Handles a heartbeat: adds the worker, or keeps it for another `lifetime`.
    pub fn register(&self, spec: WorkerSpec, lifetime: Duration) -> Result<(), EditRefusal> {
        let mut table = lock(&self.table);
        let event = match table.workers.get(&spec.endpoint.to_string()) {
            Some(known) if known.spec == spec && !known.is_remote() => {
                known.state().last_heard = Instant::now();
                return Ok(());
            }
            Some(known) if known.spec != spec => "changed its registration",
            _ => "registered",
        };
        let worker = self.insert_worker(
            &mut table,
            spec,
            Origin::Heartbeat {
                lifetime_ms: lifetime.as_millis() as u32,
            },
        )?;
        let spec = &worker.spec;
        let moriio = spec
            .moriio
            .as_ref()
            .map(|moriio| format!(", TP {}, {}", moriio.tp_size, moriio.mode));
        info!(
            "{} worker {} {event}: DP {}{}",
            spec.role,
            worker.name,
            spec.dp_size,
            moriio.unwrap_or_default()
        );
        drop(table);
        self.publish();
        Ok(())
    }

    pub fn note_refused_registration(&self, host: IpAddr) {
        lock(&self.table).refused = Some((host, Instant::now()));
    }

    /// A host outside `--discovery-allow` that is trying to register.
    pub fn refused_registration(&self) -> Option<IpAddr> {
        let (host, at) = lock(&self.table).refused?;
        (at.elapsed() < REFUSAL_SHOWN_FOR).then_some(host)
    }

    /// The settings are made first, so that the worker is never paired without its group.
    pub fn add(
        &self,
        spec: WorkerSpec,
        settings: Vec<Setting>,
    ) -> Result<Arc<Worker>, EditRefusal> {
        let mut table = lock(&self.table);
        let known = table.workers.get(&spec.endpoint.to_string());
        if known.is_some_and(|known| known.state().admin_state != AdminState::Leaving) {
            return Err(EditRefusal::Exists);
        }
        for setting in settings {
            self.store_setting(setting)
                .map_err(EditRefusal::ConfigConflict)?;
        }
        let worker = self.insert_worker(&mut table, spec, Origin::Api)?;
        info!("{} worker {} was added", worker.spec.role, worker.name);
        drop(table);
        self.publish();
        Ok(worker)
    }

    /// Sets the ready pods of a role. Workers whose pod is not among them are drained and removed.
    pub fn set_pods<'a>(&self, role: Role, pods: impl Iterator<Item = &'a WorkerSpec>) {
        let mut new_pods: BTreeMap<_, _> =
            pods.map(|spec| (spec.endpoint.to_string(), spec)).collect();
        let (mut table, mut has_changed) = (lock(&self.table), false);
        for (name, worker) in &table.workers {
            let mut state = worker.state();
            let is_ours = worker.origin == Origin::Pod && worker.spec.role == role;
            match new_pods.get(name) {
                _ if state.admin_state == AdminState::Leaving || worker.is_remote() => {}
                Some(&spec) if !is_ours || *spec == worker.spec => drop(new_pods.remove(name)),
                None if is_ours => {
                    info!("{role} worker {name} is draining: its pod is no longer ready");
                    (state.admin_state, has_changed) = (AdminState::Leaving, true);
                }
                _ => {}
            }
        }
        for (name, spec) in new_pods {
            match self.insert_worker(&mut table, spec.clone(), Origin::Pod) {
                Ok(_) => info!("{role} worker {name} is a ready pod"),
                Err(refusal) => warn!("worker {name} is left out: {refusal}"),
            }
            has_changed = true;
        }
        if has_changed {
            drop(table);
            self.publish();
        }
    }

    /// Replaces any worker at the same address. If that worker was drained, so is the new one.
    pub fn insert_worker(
        &self,
        table: &mut Table,
        spec: WorkerSpec,
        origin: Origin,
    ) -> Result<Arc<Worker>, EditRefusal> {
        if let Some(conflict) = spec.config_conflict(&self.config.workers) {
            return Err(EditRefusal::ConfigConflict(conflict));
        }
        let name = spec.endpoint.to_string();
        if table.workers.len() >= self.config.limits.max_workers as usize
            && !table.workers.contains_key(&name)
        {
            return Err(EditRefusal::Full);
        }
        let worker = Arc::new(Worker::new(
            spec,
            origin,
            self.traffic.as_ref().and_then(Traffic::new_counter),
        ));
        table.watch_loads_of(&worker);
        if let Some(replaced) = table.workers.insert(name, worker.clone()) {
            replaced.depart();
            let (old, mut new) = (replaced.state(), worker.state());
            if old.admin_state == AdminState::Drained {
                (new.admin_state, new.reported_as_drained) =
                    (old.admin_state, old.reported_as_drained);
            }
        }
        Ok(worker)
    }

    /// `name` is a [`Worker::name`].
    pub fn set_admin_state(&self, name: &str, admin_state: AdminState) -> Result<(), EditRefusal> {
        let mut table = lock(&self.table);
        let worker = table
            .workers
            .get(name)
            .filter(|worker| worker.state().admin_state != AdminState::Leaving);
        let worker = worker.ok_or(EditRefusal::Unknown)?.clone();
        match (admin_state, worker.origin) {
            (AdminState::Leaving, Origin::Heartbeat { .. } | Origin::Lease) => {
                return Err(EditRefusal::SendsHeartbeats);
            }
            (AdminState::Leaving, Origin::Flag) => drop(table.removed.insert(name.to_owned())),
            _ => {}
        }
        let mut state = worker.state();
        if std::mem::replace(&mut state.admin_state, admin_state) != admin_state {
            state.idle_since = None;
        }
        drop(state);
        let change = match admin_state {
            AdminState::Active => "undrained",
            AdminState::Drained => "drained",
            AdminState::Leaving => "removed",
        };
        info!("{} worker {name} was {change}", worker.spec.role);
        drop(table);
        self.publish();
        Ok(())
    }

    /// No worker expires while heartbeats go to another process. When they come back, every worker
    /// gets a full lifetime.
    pub fn set_receives_heartbeats(&self, receives: bool) {
        self.receives_heartbeats.store(receives, Relaxed);
        lock(&self.table)
            .workers
            .values()
            .for_each(|worker| worker.state().last_heard = Instant::now());
    }

    /// Drops removed workers once they are idle, and workers whose heartbeat has stopped. Streams
    /// that are open on a dropped worker continue.
    pub fn expire(&self) {
        let receives_heartbeats = self.receives_heartbeats();
        let is_gone = |worker: &Worker| {
            let state = worker.state();
            match worker.origin {
                Origin::Heartbeat { lifetime_ms } => {
                    receives_heartbeats
                        && state.last_heard.elapsed().as_millis() > lifetime_ms.into()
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
                _ if state.admin_state != AdminState::Leaving => false,
                // A pod leaves every daemon at once, and a drain must go on counting their streams.
                Origin::Pod if self.daemons() > 1 => {
                    drop(state);
                    worker.open_legs() == 0 && self.may_stop(worker)
                }
                Origin::Pod => worker.requests() == 0,
                Origin::Flag | Origin::Api => worker.open_legs() == 0,
            }
        };
        let mut table = lock(&self.table);
        excuse_own_pause(&mut table);
        let gone: Vec<_> = table
            .workers
            .extract_if(.., |_, worker| is_gone(worker))
            .collect();
        drop(table);
        for (name, worker) in &gone {
            if let Origin::Heartbeat { .. } = worker.origin {
                warn!(
                    "{} worker {name} expired: its heartbeat stopped",
                    worker.spec.role
                );
            }
            worker.depart();
            if !worker.is_remote() {
                self.end_drain_until_restart(name);
            }
        }
        let has_lapsed = lock(&self.groups).has_lapsed();
        if !gone.is_empty() || has_lapsed {
            self.publish();
        }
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
