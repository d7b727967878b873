//! Holds the table of workers. A worker can come from a heartbeat, a flag, a pod, an API call or a header.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{sync::mpsc, time::Instant};
use tracing::{info, warn};

use crate::{
    config::Config,
    fleet::{AdminState, Load, Origin, PendingChanges, PodGroup, Worker, WorkerSpec},
    kernel::Traffic,
    role::Role,
    util::lock,
};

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

/// A worker that is refused tries again several times a second.
const REFUSAL_SHOWN_FOR: Duration = Duration::from_secs(30);

pub(crate) struct Registry {
    config: Arc<Config>,
    traffic: Option<Arc<Traffic>>,
    /// Lock this before any worker's state, never after. Shards lock it to add or drain a worker,
    /// so it is not held while a snapshot is built.
    pub table: Mutex<Table>,
    receives_heartbeats: AtomicBool,
    changes: Arc<PendingChanges>,
}

#[derive(Default)]
pub(crate) struct Table {
    /// The key is the worker's name without its role, because a server has one role at a time.
    pub workers: BTreeMap<String, Arc<Worker>>,
    /// Workers named by flags that an operator has removed. They stay out after a takeover.
    pub removed: BTreeSet<String>,
    /// Drains from before a crash whose workers have not been found again yet, and since when they have waited.
    pub awaited_drains: BTreeMap<String, Instant>,
    pub pod_groups: Vec<PodGroup>,
    /// Lines to log once the next snapshot is in use.
    pub admissions: Vec<String>,
    /// Workers that only the flags of a successor name. They leave if the ports come back.
    pub borrowed: Vec<Arc<Worker>>,
    pub last_expiry: Option<Instant>,
    /// The last host that was not allowed to register, and when it tried.
    pub refused: Option<(IpAddr, Instant)>,
    load_changes: Option<mpsc::UnboundedSender<Arc<Load>>>,
}

impl Table {
    fn watch_loads_of(&self, worker: &Worker) {
        if let Some(sender) = &self.load_changes {
            let _ = worker.load_changes.set(sender.clone());
        }
    }
}

impl Registry {
    pub fn new(
        config: Arc<Config>,
        traffic: Option<Arc<Traffic>>,
        changes: Arc<PendingChanges>,
    ) -> Self {
        Self {
            config,
            traffic,
            table: Mutex::default(),
            receives_heartbeats: AtomicBool::new(true),
            changes,
        }
    }

    /// Changes nothing.
    pub fn check_can_insert(&self, table: &Table, spec: &WorkerSpec) -> Result<(), EditRefusal> {
        if let Some(conflict) = spec.config_conflict(&self.config.workers) {
            return Err(EditRefusal::ConfigConflict(conflict));
        }
        let has_room = table.workers.len() < self.config.limits.max_workers as usize;
        if !has_room && !table.workers.contains_key(&spec.endpoint.to_string()) {
            return Err(EditRefusal::Full);
        }
        Ok(())
    }

    /// False while another process has the ports, and so gets the workers' heartbeats.
    pub fn receives_heartbeats(&self) -> bool {
        self.receives_heartbeats.load(Relaxed)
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

    pub fn has(&self, name: &str) -> bool {
        lock(&self.table).workers.contains_key(name)
    }

    /// Handles the heartbeat of an instance with these API servers. Any other that it had leaves at once.
    pub fn register_instance(
        &self,
        servers: Vec<WorkerSpec>,
        lifetime: Duration,
    ) -> Result<(), EditRefusal> {
        let mut table = lock(&self.table);
        let old = servers.first().and_then(|first| {
            table
                .workers
                .get(&first.endpoint.to_string())
                .filter(|old| old.spec != *first)
        });
        let gone: Vec<_> = match old.cloned() {
            Some(old) => {
                let has_left = |worker: &Worker| {
                    worker.spec.follows(&old.spec)
                        && servers
                            .iter()
                            .all(|new| new.endpoint != worker.spec.endpoint)
                };
                table
                    .workers
                    .extract_if(.., |_, worker| has_left(worker))
                    .collect()
            }
            None => Vec::new(),
        };
        drop(table);
        for (name, worker) in gone {
            info!(
                "{} worker {name} is no longer a node of its instance",
                worker.spec.role
            );
            worker.depart();
        }
        servers
            .into_iter()
            .try_for_each(|spec| self.register(spec, lifetime))
    }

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
        let lifetime_ms = lifetime.as_millis() as u32;
        let worker = self.insert_worker(&mut table, spec, Origin::Heartbeat { lifetime_ms })?;
        let (name, role, dp_size) = (&worker.name, worker.spec.role, worker.spec.dp_size);
        let moriio = match &worker.spec.moriio {
            Some(moriio) => format!(", TP {}, {}", moriio.tp_size, moriio.mode),
            None => String::new(),
        };
        info!("{role} worker {name} {event}: DP {dp_size}{moriio}");
        drop(table);
        self.changes.note();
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
                Some(&spec) if !is_ours || worker.spec.is_named_as(spec) => {
                    new_pods.remove(name);
                }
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
            self.changes.note();
        }
    }

    /// Replaces any worker at the same address. If that worker was drained, so is the new one.
    pub fn insert_worker(
        &self,
        table: &mut Table,
        spec: WorkerSpec,
        origin: Origin,
    ) -> Result<Arc<Worker>, EditRefusal> {
        self.check_can_insert(table, &spec)?;
        let name = spec.endpoint.to_string();
        let traffic = self.traffic.as_ref().and_then(Traffic::new_counter);
        let worker = Arc::new(Worker::new(spec, origin, traffic));
        table.watch_loads_of(&worker);
        if table.awaited_drains.remove(&name).is_some() {
            worker.state().admin_state = AdminState::Drained;
        }
        if let Some(replaced) = table.workers.insert(name, worker.clone()) {
            replaced.depart();
            let (old, mut new) = (replaced.state(), worker.state());
            if old.admin_state == AdminState::Drained {
                new.admin_state = AdminState::Drained;
                new.reported_as_drained = old.reported_as_drained;
            }
        }
        Ok(worker)
    }

    /// `name` is a [`Worker::name`].
    pub fn set_admin_state(&self, name: &str, admin_state: AdminState) -> Result<(), EditRefusal> {
        let mut table = lock(&self.table);
        let worker = match table.workers.get(name) {
            Some(worker) if worker.state().admin_state != AdminState::Leaving => worker.clone(),
            _ => return Err(EditRefusal::Unknown),
        };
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
        self.changes.note();
        Ok(())
    }

    /// No worker expires while heartbeats go to another process. When they come back, every worker
    /// gets a full lifetime.
    pub fn set_receives_heartbeats(&self, receives: bool) {
        self.receives_heartbeats.store(receives, Relaxed);
        let mut table = lock(&self.table);
        for worker in table.workers.values() {
            worker.state().last_heard = Instant::now();
        }
        for worker in table.borrowed.extract_if(.., |_| receives) {
            worker.state().admin_state = AdminState::Leaving;
            self.changes.note();
        }
    }
}
