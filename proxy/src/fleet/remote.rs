//! Workers that belong to other daemons, and what this one tells those of its own.

use std::{
    collections::HashSet,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::{
    AdminState, Fleet, HealthStatus, LoadReport, Origin, Table, Worker, WorkerInfo, WorkerSpec,
    health::Health,
};
use crate::{config::ConnectorName, lock};

/// What a worker's own daemon says of it. It is stored in Leases: see `discovery::kubernetes::record`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct WorkerReport {
    #[serde(flatten)]
    pub spec: WorkerSpec,
    /// Its probes pass.
    #[serde(rename = "answers")]
    pub passes_probes: bool,
    pub drained: bool,
    #[serde(flatten)]
    pub info: WorkerInfo,
    /// By rank.
    pub reports: Vec<LoadReport>,
}

/// The daemon that speaks for a worker, and the last that it said.
pub(super) struct Reporter {
    daemon: Arc<str>,
    pub passes_probes: bool,
}

/// Changes to the workers of other daemons, which take effect together when this is dropped.
pub(crate) struct RemoteUpdate<'a> {
    fleet: &'a Fleet,
    table: std::sync::MutexGuard<'a, Table>,
    has_changed: bool,
}

impl Fleet {
    /// Of the workers that this daemon found by itself.
    pub fn local_worker_reports(&self) -> Vec<WorkerReport> {
        let table = lock(&self.table);
        let own = table
            .workers
            .values()
            .filter(|worker| matches!(worker.origin, Origin::Heartbeat { .. } | Origin::Pod));
        own.map(|worker| {
            let state = worker.state();
            WorkerReport {
                spec: worker.spec.clone(),
                passes_probes: state.health.status.passes_probes(),
                drained: state.admin_state != AdminState::Active,
                info: state.info.clone(),
                reports: state.reports.clone(),
            }
        })
        .collect()
    }

    pub fn remote_update(&self) -> RemoteUpdate<'_> {
        RemoteUpdate {
            fleet: self,
            table: lock(&self.table),
            has_changed: false,
        }
    }

    /// The living daemons that share this fleet, this one included.
    pub fn daemons(&self) -> u32 {
        self.daemons.load(Relaxed)
    }

    pub fn set_daemons(&self, count: u32) {
        self.daemons.store(count.max(1), Relaxed);
    }
}

impl RemoteUpdate<'_> {
    /// Takes a daemon's word for all of its workers, and returns what [`Self::claim`] does.
    pub fn replace_workers(
        &mut self,
        daemon: &Arc<str>,
        testimonies: Vec<WorkerReport>,
    ) -> Vec<WorkerReport> {
        let named: HashSet<_> = testimonies
            .iter()
            .map(|testimony| testimony.spec.endpoint.to_string())
            .collect();
        let dropped = self.table.workers.extract_if(.., |name, worker| {
            worker.is_vouched_by(daemon) && !named.contains(name)
        });
        for (name, worker) in dropped {
            info!("{} worker {name} has left {daemon}", worker.spec.role);
            worker.depart();
            self.has_changed = true;
        }
        self.claim(daemon, testimonies)
    }

    /// Returns those for whose address this daemon, or another that lives, still speaks.
    pub fn claim(
        &mut self,
        daemon: &Arc<str>,
        testimonies: Vec<WorkerReport>,
    ) -> Vec<WorkerReport> {
        let mut contested = Vec::new();
        for testimony in testimonies {
            let known = self.table.workers.get(&testimony.spec.endpoint.to_string());
            if known.is_some_and(|known| !known.is_orphan() && !known.is_vouched_by(daemon)) {
                contested.push(testimony);
            } else if let Some(worker) = self.worker_for(daemon, &testimony.spec) {
                self.has_changed |= self.follow(&worker, daemon, testimony);
            }
        }
        contested
    }

    /// For a daemon that was dead before this one began: its workers must pass a probe first.
    pub fn adopt(&mut self, daemon: &Arc<str>, testimonies: Vec<WorkerReport>) {
        for testimony in testimonies
            .into_iter()
            .filter(|testimony| testimony.passes_probes && !testimony.drained)
        {
            if !self
                .table
                .workers
                .contains_key(&testimony.spec.endpoint.to_string())
            {
                self.worker_for(daemon, &testimony.spec);
            }
        }
    }

    /// Its workers stay for as long as they pass our own probes.
    pub fn mark_daemon_lost(&mut self, daemon: &str) {
        for worker in self
            .table
            .workers
            .values()
            .filter(|worker| worker.is_vouched_by(daemon))
        {
            worker.state().voucher = None;
            worker.loads.iter().for_each(|load| load.forget_report());
        }
    }

    /// Finds it or adds it, unless the fleet refuses.
    fn worker_for(&mut self, daemon: &str, spec: &WorkerSpec) -> Option<Arc<Worker>> {
        let name = spec.endpoint.to_string();
        if let Some(known) = self
            .table
            .workers
            .get(&name)
            .filter(|known| known.spec == *spec)
        {
            return Some(known.clone());
        }
        let inserted = self
            .fleet
            .insert(&mut self.table, spec.clone(), Origin::Lease);
        match &inserted {
            Ok(_) => info!("{} worker {name} is known through {daemon}", spec.role),
            Err(refusal) => warn!("worker {name} of {daemon} is left out: {refusal}"),
        }
        self.has_changed |= inserted.is_ok();
        inserted.ok()
    }

    /// Only a change of word is followed, so that what this daemon has found or been told stands.
    fn follow(&self, worker: &Worker, daemon: &Arc<str>, testimony: WorkerReport) -> bool {
        let WorkerReport {
            passes_probes,
            drained,
            mut info,
            reports,
            ..
        } = testimony;
        let mut state = worker.state();
        let before = (state.health.status, state.admin_state, state.info.clone());
        let said = state.voucher.replace(Reporter {
            daemon: daemon.clone(),
            passes_probes,
        });
        if said.is_none_or(|said| said.passes_probes != passes_probes) {
            match (passes_probes, state.health.status) {
                (true, HealthStatus::Starting | HealthStatus::Down) => {
                    state.health = Health::inherited(HealthStatus::Healthy)
                }
                (false, HealthStatus::Healthy | HealthStatus::Ejected) => {
                    state.health = Health::inherited(HealthStatus::Down);
                    state.cause = Some("its_daemon_says_so");
                    state.note_outage(worker);
                }
                _ => {}
            }
        }
        if std::mem::replace(&mut state.said_to_be_drained, drained) != drained {
            state.admin_state = if drained {
                AdminState::Drained
            } else {
                AdminState::Active
            };
        }
        // With NIXL, an engine is what prefill's own answers say it is.
        if self.fleet.config.workers.kv_connector != ConnectorName::Mooncake {
            info.engines = state.info.engines.clone();
        }
        state.info = info;
        let has_changed = before != (state.health.status, state.admin_state, state.info.clone());
        drop(state);
        self.fleet
            .record_load_reports(worker, reports, &worker.leg_counts());
        has_changed
    }
}

impl Drop for RemoteUpdate<'_> {
    fn drop(&mut self) {
        if self.has_changed {
            self.fleet.publish(&self.table);
        }
    }
}

impl Worker {
    fn is_vouched_by(&self, daemon: &str) -> bool {
        self.state()
            .voucher
            .as_ref()
            .is_some_and(|voucher| *voucher.daemon == *daemon)
    }

    /// It belongs to another daemon.
    pub fn is_remote(&self) -> bool {
        self.origin == Origin::Lease
    }

    pub fn is_orphan(&self) -> bool {
        self.is_remote() && self.state().voucher.is_none()
    }

    pub fn daemon(&self) -> Option<Arc<str>> {
        self.state()
            .voucher
            .as_ref()
            .map(|voucher| voucher.daemon.clone())
    }

    /// Its daemon lives, and nothing that we have seen speaks against that daemon's word.
    pub fn needs_no_probe(&self) -> bool {
        let state = self.state();
        state.voucher.as_ref().is_some_and(|voucher| {
            !voucher.passes_probes || state.health.status == HealthStatus::Healthy
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    fn fleet() -> Fleet {
        let flags = "--kubernetes-fleet f --node-name n";
        Fleet::new(Arc::new(Config::for_test(flags)), None)
    }

    fn word(dp_size: u16, drained: bool) -> Vec<WorkerReport> {
        vec![WorkerReport {
            spec: WorkerSpec::for_test("10.0.0.1:8100", dp_size, 1, 0),
            passes_probes: true,
            drained,
            info: WorkerInfo::default(),
            reports: Vec::new(),
        }]
    }

    fn admin_state(fleet: &Fleet) -> AdminState {
        fleet.snapshot().members()[0].admin_state
    }

    #[test]
    fn an_undrain_is_followed_after_a_silence_a_new_registration_or_a_takeover() {
        let daemon = "a".into();
        let drained = || {
            let fleet = fleet();
            fleet
                .remote_update()
                .replace_workers(&daemon, word(1, true));
            assert_eq!(admin_state(&fleet), AdminState::Drained);
            fleet
        };
        let (silent, successor) = (drained(), fleet());
        silent.remote_update().mark_daemon_lost(&daemon);
        successor.populate(Vec::new(), drained().record());
        for (fleet, dp_size) in [(silent, 1), (drained(), 2), (successor, 1)] {
            fleet
                .remote_update()
                .replace_workers(&daemon, word(dp_size, false));
            assert_eq!(admin_state(&fleet), AdminState::Active);
        }
    }

    #[test]
    fn a_drain_at_this_daemon_stands_against_an_unchanged_word() {
        let (fleet, daemon) = (fleet(), "a".into());
        fleet
            .remote_update()
            .replace_workers(&daemon, word(1, false));
        fleet
            .set_admin_state("10.0.0.1:8100", AdminState::Drained)
            .unwrap();
        fleet
            .remote_update()
            .replace_workers(&daemon, word(1, false));
        assert_eq!(admin_state(&fleet), AdminState::Drained);
    }

    #[test]
    fn a_worker_that_moves_is_claimed_once_its_old_daemon_lets_go() {
        let (fleet, old, new) = (fleet(), "old".into(), "new".into());
        fleet.remote_update().replace_workers(&old, word(1, false));
        let contested = fleet.remote_update().replace_workers(&new, word(1, false));
        fleet.remote_update().replace_workers(&old, Vec::new());
        assert_eq!(fleet.remote_update().claim(&new, contested), []);
        assert_eq!(fleet.snapshot().members()[0].worker.daemon(), Some(new));
    }
}
