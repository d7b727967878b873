//! Applies what other daemons report about their workers, and makes this daemon's reports for them.
//! The reports let every daemon route to every worker without probing them all.

use std::{collections::HashSet, sync::Arc, time::SystemTime};

use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::record::WorkerRecord;
use crate::{
    config::ConnectorName,
    fleet::{
        AdminState, Fleet, Health, HealthStatus, LoadReport, Origin, Reporter, Worker, WorkerSpec,
        health::restarts, record_load_reports, registry::drains,
    },
    util::lock,
};

/// What a daemon reports about one of its workers. `leases/record.rs` stores it in the daemon's Lease.
pub(crate) type WorkerReport = WorkerRecord<InLease>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct InLease {
    #[serde(rename = "answers")]
    pub passes_probes: bool,
    pub drained: bool,
    /// One load report for each rank.
    pub reports: Vec<LoadReport>,
}

/// A batch of changes to other daemons' workers. Dropping it publishes them in one snapshot.
pub(crate) struct RemoteUpdate<'a> {
    pub fleet: &'a Fleet,
    has_changed: bool,
}

/// Describes the workers that this daemon discovered itself.
pub(crate) fn local_worker_reports(fleet: &Fleet) -> Vec<WorkerReport> {
    let table = lock(&fleet.registry.table);
    let own = table
        .workers
        .values()
        .filter(|worker| matches!(worker.origin, Origin::Heartbeat { .. } | Origin::Pod));
    own.map(|worker| {
        let state = worker.state();
        let settings = fleet.settings.of_worker(&worker.name);
        let status = InLease {
            passes_probes: state.health.status.passes_probes(),
            drained: drains::admin_state(&state, &settings) != AdminState::Active,
            reports: state.reports.clone(),
        };
        WorkerReport {
            spec: worker.spec.clone(),
            info: state.info.clone(),
            status,
        }
    })
    .collect()
}

impl<'a> RemoteUpdate<'a> {
    pub fn new(fleet: &'a Fleet) -> Self {
        Self {
            fleet,
            has_changed: false,
        }
    }

    /// Applies a daemon's full list of workers, and removes those that it no longer lists. Returns
    /// the same as [`Self::claim`].
    pub fn replace_workers(
        &mut self,
        daemon: &Arc<str>,
        reports: Vec<WorkerReport>,
    ) -> Vec<WorkerReport> {
        let named: HashSet<_> = reports.iter().map(WorkerReport::name).collect();
        let mut table = lock(&self.fleet.registry.table);
        let dropped = table.workers.extract_if(.., |name, worker| {
            worker.is_reported_by(daemon) && !named.contains(name)
        });
        for (name, worker) in dropped {
            info!("{} worker {name} has left {daemon}", worker.spec.role);
            worker.depart();
            self.has_changed = true;
        }
        drop(table);
        self.claim(daemon, reports)
    }

    /// Applies a daemon's reports, except those about an address that belongs to this daemon or to
    /// another live one. Those are returned, to be tried again later.
    pub fn claim(&mut self, daemon: &Arc<str>, reports: Vec<WorkerReport>) -> Vec<WorkerReport> {
        let mut contested = Vec::new();
        for report in reports {
            let known = self.find(&report.spec);
            if known.is_some_and(|known| !known.is_orphan() && !known.is_reported_by(daemon)) {
                contested.push(report);
            } else if let Some(worker) = self.find_or_add(daemon, &report.spec) {
                self.has_changed |= self.apply_report(&worker, daemon, report);
            }
        }
        contested
    }

    /// Adds the workers of a daemon that died before this one started. They get no traffic until
    /// they pass a probe, list the model that the daemon reported, and prove older than `renewed`.
    pub fn adopt(&mut self, daemon: &Arc<str>, reports: Vec<WorkerReport>, renewed: SystemTime) {
        for report in reports {
            if !report.status.passes_probes || report.status.drained {
                continue;
            }
            restarts::recall_start(self.fleet, &report.spec, report.info.start);
            if self.find(&report.spec).is_none()
                && let Some(worker) = self.find_or_add(daemon, &report.spec)
            {
                let mut state = worker.state();
                (state.adopted_models, state.adopted_renewal) = (report.info.models, Some(renewed));
            }
        }
    }

    /// Takes in what this daemon's own Lease said before this process started.
    pub fn recall<'r>(&self, reports: impl Iterator<Item = &'r WorkerReport>) {
        for report in reports {
            restarts::recall_start(self.fleet, &report.spec, report.info.start);
            self.find(&report.spec)
                .inspect(|worker| worker.scrape_now.notify_one());
        }
    }

    /// The daemon's workers stay in the fleet for as long as they pass this daemon's probes.
    pub fn mark_daemon_lost(&mut self, daemon: &str) {
        let table = lock(&self.fleet.registry.table);
        let workers = table.workers.values();
        for worker in workers.filter(|worker| worker.is_reported_by(daemon)) {
            worker.state().reporter = None;
            worker.loads.iter().for_each(|load| load.forget_report());
        }
    }

    fn find(&self, spec: &WorkerSpec) -> Option<Arc<Worker>> {
        let table = lock(&self.fleet.registry.table);
        table.workers.get(&spec.endpoint.to_string()).cloned()
    }

    /// Returns `None` if the worker is new and the fleet refuses it.
    fn find_or_add(&mut self, daemon: &str, spec: &WorkerSpec) -> Option<Arc<Worker>> {
        let name = spec.endpoint.to_string();
        if let Some(known) = self.find(spec).filter(|known| known.spec == *spec) {
            return Some(known);
        }
        let registry = &self.fleet.registry;
        let inserted =
            registry.insert_worker(&mut lock(&registry.table), spec.clone(), Origin::Lease);
        match &inserted {
            Ok(_) => info!("{} worker {name} is known through {daemon}", spec.role),
            Err(refusal) => warn!("worker {name} of {daemon} is left out: {refusal}"),
        }
        self.has_changed |= inserted.is_ok();
        inserted.ok()
    }

    /// Returns whether the worker changed. Health and drains are applied only when the report
    /// differs from the last, so that a repeated report does not undo a local probe or drain.
    fn apply_report(&self, worker: &Worker, daemon: &Arc<str>, report: WorkerReport) -> bool {
        let mut info = report.info;
        let InLease {
            passes_probes,
            drained,
            reports,
        } = report.status;
        restarts::recall_start(self.fleet, &worker.spec, info.start);
        let mut state = worker.state();
        let before = (state.health.status, state.admin_state, state.info.clone());
        let previous = state.reporter.replace(Reporter {
            daemon: daemon.clone(),
            passes_probes,
        });
        if previous.is_none_or(|previous| previous.passes_probes != passes_probes) {
            match (passes_probes, state.health.status) {
                (true, HealthStatus::Starting | HealthStatus::Down) => {
                    state.health = Health::inherited(HealthStatus::Healthy)
                }
                (false, HealthStatus::Healthy | HealthStatus::Ejected) => {
                    state.health = Health::inherited(HealthStatus::Down);
                    state.cause = Some("its_daemon_says_so");
                    worker.note_outage(&mut state);
                }
                _ => {}
            }
        }
        if std::mem::replace(&mut state.reported_as_drained, drained) != drained {
            state.admin_state = if drained {
                AdminState::Drained
            } else {
                AdminState::Active
            };
        }
        // With NIXL, each daemon learns the engines from prefill's answers, which are more recent.
        if self.fleet.config().workers.kv_connector != ConnectorName::Mooncake {
            info.engines = state.info.engines.clone();
        }
        state.info = info;
        let has_changed = before != (state.health.status, state.admin_state, state.info.clone());
        drop(state);
        record_load_reports(self.fleet, worker, reports, &worker.leg_counts());
        has_changed
    }
}

impl Drop for RemoteUpdate<'_> {
    fn drop(&mut self) {
        if self.has_changed {
            self.fleet.publish();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{cluster::FleetRecord, config::Config, fleet::WorkerInfo};

    fn fleet() -> Fleet {
        let flags = "--kubernetes-fleet f --node-name n";
        Fleet::new(Arc::new(Config::for_test(flags)), None)
    }

    fn reports(dp_size: u16, drained: bool) -> Vec<WorkerReport> {
        vec![WorkerReport {
            spec: WorkerSpec::for_test("10.0.0.1:8100", dp_size, 1, 0),
            info: WorkerInfo::default(),
            status: InLease {
                passes_probes: true,
                drained,
                reports: Vec::new(),
            },
        }]
    }

    fn admin_state(fleet: &Fleet) -> AdminState {
        fleet.published().views()[0].admin_state
    }

    #[test]
    fn an_undrain_is_followed_after_a_silence_a_new_registration_or_a_takeover() {
        let daemon = "a".into();
        let drained = || {
            let fleet = fleet();
            RemoteUpdate::new(&fleet).replace_workers(&daemon, reports(1, true));
            assert_eq!(admin_state(&fleet), AdminState::Drained);
            fleet
        };
        let (silent, successor) = (drained(), fleet());
        RemoteUpdate::new(&silent).mark_daemon_lost(&daemon);
        FleetRecord::of(&drained()).populate(&successor, Vec::new());
        for (fleet, dp_size) in [(silent, 1), (drained(), 2), (successor, 1)] {
            RemoteUpdate::new(&fleet).replace_workers(&daemon, reports(dp_size, false));
            assert_eq!(admin_state(&fleet), AdminState::Active);
        }
    }

    #[test]
    fn a_drain_at_this_daemon_outlasts_an_unchanged_report() {
        let (fleet, daemon) = (fleet(), "a".into());
        RemoteUpdate::new(&fleet).replace_workers(&daemon, reports(1, false));
        fleet
            .registry
            .set_admin_state("10.0.0.1:8100", AdminState::Drained)
            .unwrap();
        RemoteUpdate::new(&fleet).replace_workers(&daemon, reports(1, false));
        assert_eq!(admin_state(&fleet), AdminState::Drained);
    }

    #[test]
    fn a_worker_that_moves_is_claimed_once_its_old_daemon_lets_go() {
        let (fleet, old, new) = (fleet(), "old".into(), "new".into());
        RemoteUpdate::new(&fleet).replace_workers(&old, reports(1, false));
        let contested = RemoteUpdate::new(&fleet).replace_workers(&new, reports(1, false));
        RemoteUpdate::new(&fleet).replace_workers(&old, Vec::new());
        assert_eq!(RemoteUpdate::new(&fleet).claim(&new, contested), []);
        assert_eq!(fleet.published().views()[0].worker.daemon(), Some(new));
    }
}
