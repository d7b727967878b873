//! The workers: who is there, how they are, and which can work together.

mod capabilities;
mod eligible;
#[cfg(any(test, feature = "benchmarks"))]
mod example;
mod health;
mod load;
mod member;
mod membership;
mod models;
mod pairing;
mod ports;
mod prefix_cache;
mod record;
mod remote;
mod slot;
mod snapshot;
mod spec;
mod warm_up;
mod worker;

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
};

use arc_swap::{ArcSwap, Guard};
use tokio::{sync::Notify, time::Instant};
use tracing::{info, warn};

use self::health::Health;
pub(crate) use self::{
    capabilities::{Capabilities, NEEDS_BASELINE},
    eligible::EligibleSlots,
    health::HealthStatus,
    load::{Cost, LegCounts, Load, LoadReport, Reservation},
    member::Member,
    membership::{AdminState, Origin, Refusal},
    models::Models,
    prefix_cache::PrefixCache,
    record::FleetRecord,
    remote::{RemoteUpdate, WorkerReport},
    slot::{Slot, SlotSet},
    snapshot::Snapshot,
    spec::{Mode, MoriioSpec, Span, WorkerSpec},
    worker::{Worker, WorkerId, WorkerInfo},
};
use crate::{
    config::Config,
    error::{Fault, LegError},
    kernel::Traffic,
    lock,
    role::Role,
};

pub(crate) struct Fleet {
    config: Arc<Config>,
    traffic: Option<Arc<Traffic>>,
    /// Locked before any worker's state, never after.
    table: Mutex<Table>,
    snapshot: ArcSwap<Snapshot>,
    /// False while another process gets the heartbeats.
    receives_heartbeats: AtomicBool,
    daemons: AtomicU32,
    /// Rung for each new snapshot.
    pub changed: Notify,
}

#[derive(Default)]
struct Table {
    /// By `host:port`: one server has one role at a time.
    workers: BTreeMap<String, Arc<Worker>>,
    /// Workers from flags that were removed by hand, which a successor's flags must not bring back.
    removed: BTreeSet<String>,
}

impl Fleet {
    pub fn new(config: Arc<Config>, traffic: Option<Arc<Traffic>>) -> Self {
        Self {
            snapshot: ArcSwap::from_pointee(Snapshot::build(&[], &config, None)),
            config,
            traffic,
            table: Mutex::default(),
            receives_heartbeats: AtomicBool::new(true),
            daemons: AtomicU32::new(1),
            changed: Notify::new(),
        }
    }

    /// Not to be held across a wait.
    pub fn snapshot(&self) -> Guard<Arc<Snapshot>> {
        self.snapshot.load()
    }

    /// Whether a notify message would reach this worker, and no other, if sent now.
    pub fn can_notify(&self, worker: &Worker) -> bool {
        // Without heartbeats we would not learn that it came back in another role.
        let state = worker.state();
        let may_have_restarted =
            !self.receives_heartbeats() && state.last_outage > Some(state.last_heard);
        drop(state);
        !may_have_restarted
            && self
                .snapshot()
                .member(worker.id)
                .is_some_and(|member| member.notifiable)
    }

    /// Records something that a worker has said of itself.
    pub fn learn(&self, worker: &Worker, change: impl FnOnce(&mut WorkerInfo)) {
        let mut state = worker.state();
        let before = state.info.clone();
        change(&mut state.info);
        let has_changed = state.info != before;
        drop(state);
        if has_changed {
            self.publish(&lock(&self.table));
        }
    }

    /// Takes in what a worker's ranks report, with the marks made when it was asked. With no
    /// reports, the last ones are forgotten.
    pub fn record_load_reports(
        &self,
        worker: &Worker,
        reports: Vec<LoadReport>,
        asked: &[LegCounts],
    ) {
        for (rank, load) in worker.loads.iter().enumerate() {
            match reports.get(rank).zip(asked.get(rank)) {
                Some((report, &asked)) => load.absorb(
                    report,
                    asked,
                    worker.spec.role != Role::Prefill,
                    self.daemons(),
                ),
                None => load.forget_report(),
            }
        }
        worker.state().reports = reports;
    }

    pub fn probed(&self, worker: &Worker, result: Result<(), &LegError>) {
        let Config {
            health: checks,
            breaker,
            ..
        } = &*self.config;
        self.update_health(worker, result.err(), |health| match result {
            Ok(()) => health.probe_passed(checks, breaker, Instant::now()),
            Err(error) => health.probe_failed(checks, error.fault.is_refusal()),
        });
    }

    /// Counts a leg that failed at the given time towards ejecting its worker.
    pub fn leg_failed(&self, worker: &Worker, fault: Fault, failed_at: Instant) {
        self.update_health(worker, Some(&fault.into()), |health| {
            health.leg_failed(&self.config.breaker, failed_at, Instant::now())
        });
    }

    pub fn leg_succeeded(&self, worker: &Worker, ended_at: Instant) {
        if worker.watched.load(Relaxed) {
            self.update_health(worker, None, |health| health.leg_succeeded(ended_at));
        }
    }

    fn update_health(
        &self,
        worker: &Worker,
        error: Option<&LegError>,
        change: impl FnOnce(&mut Health),
    ) {
        let mut state = worker.state();
        let before = state.health.status;
        change(&mut state.health);
        worker.watched.store(state.health.is_watched(), Relaxed);
        let after = state.health.status;
        if after == before {
            return;
        }
        state.cause = error.map(|error| error.fault.label());
        match after {
            HealthStatus::Down => state.note_outage(worker),
            HealthStatus::Ejected => drop(worker.ejections.fetch_add(1, Relaxed)),
            HealthStatus::Starting | HealthStatus::Healthy => {}
        }
        drop(state);
        let (role, name, health) = (worker.spec.role, &worker.name, after.name());
        match error {
            Some(error) => warn!("{role} worker {name} is {health}: it {error}"),
            None => info!("{role} worker {name} is {health}"),
        }
        self.publish(&lock(&self.table));
    }

    /// Takes the locked table, so that snapshots are stored in the order that they were built.
    fn publish(&self, table: &Table) {
        let workers: Vec<_> = table.workers.values().cloned().collect();
        let previous = self.snapshot.load_full();
        let fresh = Arc::new(Snapshot::build(&workers, &self.config, Some(&previous)));
        self.begin_warm_ups(&previous, &fresh);
        self.snapshot.store(fresh.clone());
        self.changed.notify_one();

        let known: HashSet<_> = warnings(&previous).collect();
        for (name, warning) in warnings(&fresh).filter(|warning| !known.contains(warning)) {
            warn!("worker {name}: {warning}");
        }
        if let Some(obstacle) = &fresh.all_models.pairing_problem
            && fresh.all_models.pairing_problem != previous.all_models.pairing_problem
        {
            warn!("some prefill slots have no decode partner: {obstacle}");
        }
    }
}

fn warnings(snapshot: &Snapshot) -> impl Iterator<Item = (&String, &String)> {
    let members = snapshot.members().iter();
    members.flat_map(|member| {
        member
            .warnings
            .iter()
            .map(|text| (&member.worker.name, text))
    })
}
