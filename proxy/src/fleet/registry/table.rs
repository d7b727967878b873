//! Holds the table of workers, records what probes and legs show about them, and builds the
//! snapshot that requests are routed by.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::{IpAddr, SocketAddr},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    thread::{self, ThreadId},
};

use arc_swap::{ArcSwap, Guard};
use tokio::{
    sync::{Notify, mpsc, watch},
    time::Instant,
};
use tracing::{info, warn};

use crate::{
    cluster::SettingTable,
    config::Config,
    error::{Fault, LegError},
    fleet::{
        health::{Health, HealthStatus, Starts},
        load::{LegCounts, Load, LoadReport, speed, warm_up},
        pairing::GroupMemory,
        snapshot::{PendingChanges, Snapshot, WorkerView, describe_all},
        worker::{Worker, WorkerInfo},
    },
    kernel::Traffic,
    role::Role,
    util::lock,
};

pub(crate) struct Fleet {
    pub config: Arc<Config>,
    pub(super) traffic: Option<Arc<Traffic>>,
    /// Lock this before any worker's state, never after. Shards lock it to add or drain a worker,
    /// so it is not held while a snapshot is built.
    pub table: Mutex<Table>,
    snapshot: ArcSwap<Snapshot>,
    /// Only this thread builds snapshots.
    control_thread: ThreadId,
    /// Until the publisher runs, the control thread builds a snapshot at each change.
    pub has_publisher: AtomicBool,
    pub starts: Mutex<Starts>,
    pub groups: Mutex<GroupMemory>,
    /// Lock this last.
    pub settings: Mutex<SettingTable>,
    /// Counts the settings that were changed at this daemon.
    pub own_edits: watch::Sender<u64>,
    pub pending: PendingChanges,
    pub(super) receives_heartbeats: AtomicBool,
    daemons: AtomicU32,
    /// How many other daemons' hints are being received.
    peers_heard: AtomicU32,
    /// The `--peer-address` in each living daemon's Lease, other than this daemon's.
    pub peer_addresses: watch::Sender<BTreeSet<SocketAddr>>,
    /// Each other daemon that has a Lease, and whether it is alive.
    pub leases: Mutex<Vec<(Arc<str>, bool)>>,
    /// Each other daemon that should get our hints, and whether it does.
    pub peer_links: Mutex<BTreeMap<SocketAddr, bool>>,
    /// Notified after each new snapshot.
    pub changed: Notify,
}

#[derive(Default)]
pub(crate) struct Table {
    /// The key is the worker's name without its role, because a server has one role at a time.
    pub workers: BTreeMap<String, Arc<Worker>>,
    /// Workers named by flags that an operator has removed. They stay out after a takeover.
    pub removed: BTreeSet<String>,
    /// Lines to log once the next snapshot is in use.
    pub admissions: Vec<String>,
    pub last_expiry: Option<Instant>,
    /// The last host that was not allowed to register, and when it tried.
    pub refused: Option<(IpAddr, Instant)>,
    load_changes: Option<mpsc::UnboundedSender<Arc<Load>>>,
}

impl Table {
    pub fn watch_loads_of(&self, worker: &Worker) {
        if let Some(sender) = &self.load_changes {
            let _ = worker.load_changes.set(sender.clone());
        }
    }
}

impl Fleet {
    /// The calling thread is taken to be the control thread.
    pub fn new(config: Arc<Config>, traffic: Option<Arc<Traffic>>) -> Self {
        Self {
            snapshot: ArcSwap::from_pointee(Snapshot::build(|_| Vec::new(), &config, None)),
            config,
            traffic,
            table: Mutex::default(),
            control_thread: thread::current().id(),
            has_publisher: AtomicBool::new(false),
            starts: Mutex::default(),
            groups: Mutex::default(),
            settings: Mutex::default(),
            own_edits: watch::Sender::default(),
            pending: PendingChanges::default(),
            receives_heartbeats: AtomicBool::new(true),
            daemons: AtomicU32::new(1),
            peers_heard: AtomicU32::new(0),
            peer_addresses: watch::Sender::default(),
            leases: Mutex::default(),
            peer_links: Mutex::default(),
            changed: Notify::new(),
        }
    }

    /// Do not hold the result across an `await`. Clone the `Arc` for that.
    pub fn snapshot(&self) -> Guard<Arc<Snapshot>> {
        self.snapshot.load()
    }

    pub fn matches_models(&self) -> bool {
        self.config.sidecar.is_none()
    }

    /// False while another process has the ports, and so gets the workers' heartbeats.
    pub fn receives_heartbeats(&self) -> bool {
        self.receives_heartbeats.load(Relaxed)
    }

    /// The number of live daemons that share this fleet, including this one.
    pub fn daemons(&self) -> u32 {
        self.daemons.load(Relaxed)
    }

    pub fn set_daemons(&self, count: u32) {
        self.daemons.store(count.max(1), Relaxed);
    }

    pub fn set_peers_heard(&self, count: u32) {
        self.peers_heard.store(count, Relaxed);
    }

    /// How many routers act on the engines' reports without seeing each other's placements. This
    /// daemon and those whose hints it receives count as one. Beside daemons that exchange hints,
    /// one that does not is taken to have no clients.
    fn separate_routers(&self) -> u32 {
        if self.config.peers.address.is_none() {
            return self.daemons();
        }
        let peers = self.peer_addresses.borrow().len() as u32;
        1 + peers.saturating_sub(self.peers_heard.load(Relaxed))
    }

    /// Returns a queue of the slots on which this process has begun, prefilled or ended a leg. A
    /// slot enters it again only after [`Load::clear_changed`], so the queue holds each at most once.
    pub fn watch_loads(&self) -> mpsc::UnboundedReceiver<Arc<Load>> {
        let (sender, receiver) = mpsc::unbounded_channel();
        let mut table = lock(&self.table);
        table.load_changes = Some(sender);
        for worker in table.workers.values() {
            table.watch_loads_of(worker);
        }
        receiver
    }

    /// Whether a notify message would reach this worker, and no other, if sent now.
    pub fn can_notify(&self, worker: &Worker) -> bool {
        self.at_notify_ports_of(worker).is_some_and(|view| {
            // Without heartbeats, a worker could restart in another role unnoticed.
            let state = view.worker.state();
            let may_have_restarted =
                !self.receives_heartbeats() && state.last_outage > Some(state.last_heard);
            view.notifiable && !may_have_restarted
        })
    }

    /// Whether the worker has registered anew, and is not yet known to take notify messages.
    pub fn is_being_readmitted(&self, worker: &Worker) -> bool {
        self.at_notify_ports_of(worker)
            .is_some_and(|view| view.health == HealthStatus::Starting && !view.notifiable)
    }

    /// The worker may have registered anew since its leg was planned, as after a gap in its
    /// heartbeats, and still hold that leg's blocks.
    fn at_notify_ports_of(&self, worker: &Worker) -> Option<Arc<WorkerView>> {
        let is_it = |view: &&Arc<WorkerView>| {
            view.worker.id == worker.id || view.worker.spec.is_notified_like(&worker.spec)
        };
        self.snapshot().views().iter().find(is_it).cloned()
    }

    /// Records what a worker has reported about itself, such as its version, models or engines.
    pub fn learn(&self, worker: &Worker, change: impl FnOnce(&mut WorkerInfo)) {
        let mut state = worker.state();
        let before = state.info.clone();
        change(&mut state.info);
        let has_changed = state.info != before;
        drop(state);
        if has_changed {
            self.publish();
        }
    }

    /// Records a load report for each rank. `counts` are the worker's leg counts from when the
    /// reports were requested. An empty `reports` clears the previous ones.
    pub fn record_load_reports(
        &self,
        worker: &Worker,
        reports: Vec<LoadReport>,
        counts: &[LegCounts],
    ) {
        for (rank, load) in worker.loads.iter().enumerate() {
            match reports.get(rank).zip(counts.get(rank)) {
                Some((report, &counts)) => load.apply_report(
                    report,
                    counts,
                    worker.spec.role != Role::Prefill,
                    self.separate_routers(),
                ),
                None => load.forget_report(),
            }
        }
        worker.state().reports = reports;
    }

    pub fn probed(&self, worker: &Worker, result: Result<(), &LegError>) {
        if worker.state().is_unconfirmed() {
            return;
        }
        if result.is_err_and(|error| error.fault.is_refusal()) {
            lock(&self.starts).note_refusal(&worker.spec);
        }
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
        if worker.has_recent_failures.load(Relaxed) {
            self.update_health(worker, None, |health| health.leg_succeeded(ended_at));
        }
    }

    pub fn update_health(
        &self,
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
                lock(&self.table).admissions.push(line);
            }
            (None, ..) => info!("{role} worker {name} is {health}"),
        }
        self.publish();
    }

    pub fn continue_warm_ups(&self) {
        for view in self.snapshot().views() {
            warm_up::advance(&view.worker, self.config.routing.warm_up);
        }
    }

    pub fn compare_speeds(&self) {
        let snapshot = self.snapshot();
        let views = snapshot.views().iter();
        let speeds = views.clone().map(|view| (view.family, &view.worker.speed));
        for (view, pace) in views.zip(speed::compare(speeds)) {
            for load in &view.worker.loads {
                load.set_pace(pace);
            }
        }
    }

    /// Has the snapshot brought up to date. The caller must not hold the table's lock.
    ///
    /// A change from a shard is urgent, because the shard's next attempt or answer depends on it.
    pub fn publish(&self) {
        if thread::current().id() != self.control_thread {
            self.pending.note_urgent_change();
        } else if self.has_publisher.load(Relaxed) {
            self.pending.note_change();
        } else {
            self.rebuild_snapshot();
        }
    }

    pub fn rebuild_snapshot(&self) {
        let (workers, admissions): (Vec<_>, _) = {
            let mut table = lock(&self.table);
            (
                table.workers.values().cloned().collect(),
                std::mem::take(&mut table.admissions),
            )
        };
        let previous = self.snapshot.load_full();
        let describe = |exclude_ejected| {
            describe_all(
                &workers,
                &self.config,
                &self.settings,
                &self.groups,
                exclude_ejected,
            )
        };
        let fresh = Arc::new(Snapshot::build(describe, &self.config, Some(&previous)));
        warm_up::begin(&previous, &fresh, self.config.routing.warm_up);
        self.snapshot.store(fresh.clone());
        self.changed.notify_one();

        admissions.iter().for_each(|line| info!("{line}"));
        let known: HashSet<_> = warnings(&previous).collect();
        for (name, warning) in warnings(&fresh).filter(|warning| !known.contains(warning)) {
            warn!("worker {name}: {warning}");
        }
        let known = previous.all_models.unpaired().iter();
        let known: HashMap<_, _> = known
            .map(|(view, obstacle)| (view.worker.id, obstacle))
            .collect();
        for (view, obstacle) in fresh.all_models.unpaired() {
            let (worker, role) = (&view.worker, view.worker.spec.role);
            if known.get(&worker.id) != Some(&obstacle) {
                warn!("{role} worker {} has no partner: {obstacle}", worker.name);
            }
        }
    }
}

fn warnings(snapshot: &Snapshot) -> impl Iterator<Item = (&String, &String)> {
    let views = snapshot.views().iter();
    views.flat_map(|view| view.warnings.iter().map(|text| (&view.worker.name, text)))
}
