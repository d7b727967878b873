//! The workers: who is there, how they are, and which can work together.

mod abilities;
mod endpoint;
mod health;
mod pairing;
mod ports;
mod record;
mod snapshot;
mod spec;
mod worker;

use std::{
    collections::{BTreeMap, HashSet},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::{ArcSwap, Guard};
use tokio::{sync::Notify, time::Instant};
use tracing::{info, warn};

pub(crate) use self::{
    abilities::{Abilities, NEEDS_BASELINE},
    endpoint::{Endpoint, Host, check_worker_ip, parse_port},
    health::Condition,
    record::WorkerRecord,
    snapshot::{Member, Slot, SlotSet, Snapshot},
    spec::{Mode, MoriioSpec, WorkerSpec},
    worker::{Identity, Reservation, Worker, WorkerId},
};
use crate::{config::Config, error::Fault, kernel::Traffic, lock};

pub(crate) struct Fleet {
    config: Arc<Config>,
    traffic: Option<Arc<Traffic>>,
    /// By `host:port`: one server has one role at a time.
    workers: Mutex<BTreeMap<String, Arc<Worker>>>,
    snapshot: ArcSwap<Snapshot>,
    /// False while another process gets the heartbeats.
    hears_heartbeats: AtomicBool,
    /// Rung after a worker joins.
    pub joined: Notify,
}

#[derive(Debug)]
pub(crate) struct FleetIsFull;

impl Fleet {
    pub fn new(config: Arc<Config>, traffic: Option<Arc<Traffic>>) -> Self {
        Self {
            config,
            traffic,
            workers: Mutex::default(),
            snapshot: ArcSwap::default(),
            hears_heartbeats: AtomicBool::new(true),
            joined: Notify::new(),
        }
    }

    /// Not to be held across a wait.
    pub fn snapshot(&self) -> Guard<Arc<Snapshot>> {
        self.snapshot.load()
    }

    /// Adds a worker, or keeps it for another `lifetime`.
    pub fn register(&self, spec: WorkerSpec, lifetime: Duration) -> Result<(), FleetIsFull> {
        let name = spec.endpoint.to_string();
        let mut workers = lock(&self.workers);
        let event = match workers.get(&name) {
            Some(known) if known.spec == spec => {
                known.state().last_heard = Instant::now();
                return Ok(());
            }
            Some(known) => {
                depart(known);
                "changed its registration"
            }
            None if workers.len() >= self.config.limits.max_workers as usize => {
                return Err(FleetIsFull);
            }
            None => "registered",
        };
        let (role, dp, moriio) = (spec.role, spec.dp_size, &spec.moriio);
        info!(
            "{role} worker {name} {event}: {}, DP {dp}, TP {}",
            moriio.mode, moriio.tp_size
        );
        workers.insert(name, self.new_worker(spec, lifetime));
        self.publish(&workers);
        self.joined.notify_one();
        Ok(())
    }

    fn new_worker(&self, spec: WorkerSpec, lifetime: Duration) -> Arc<Worker> {
        Arc::new(Worker::new(
            spec,
            lifetime,
            self.traffic.as_ref().and_then(Traffic::new_counter),
        ))
    }

    pub fn records(&self) -> Vec<WorkerRecord> {
        lock(&self.workers)
            .values()
            .map(|worker| WorkerRecord::of(worker))
            .collect()
    }

    /// Takes a predecessor's workers as it found them, so that they serve at once.
    pub fn inherit(&self, records: Vec<WorkerRecord>) {
        let mut workers = lock(&self.workers);
        for record in records.iter().take(self.config.limits.max_workers as usize) {
            let Ok(spec) = record
                .spec()
                .map_err(|problem| warn!("left out an inherited worker that {problem}"))
            else {
                continue;
            };
            let worker = self.new_worker(spec, record.lifetime());
            let mut state = worker.state();
            (state.health, state.identity) = (
                health::Health::inherited(record.condition),
                record.identity(),
            );
            drop(state);
            workers.insert(worker.name.clone(), worker);
        }
        self.publish(&workers);
    }

    /// While heartbeats go elsewhere nobody expires, and afterwards everyone gets a whole lifetime.
    pub fn hear_heartbeats(&self, hears: bool) {
        self.hears_heartbeats.store(hears, Relaxed);
        lock(&self.workers)
            .values()
            .for_each(|worker| worker.state().last_heard = Instant::now());
    }

    /// Whether a notify message would reach this worker, and no other, if sent now.
    pub fn can_notify(&self, worker: &Worker) -> bool {
        // Without heartbeats we would not learn that it came back in another role.
        let state = worker.state();
        let may_have_restarted =
            !self.hears_heartbeats.load(Relaxed) && state.last_outage > Some(state.last_heard);
        drop(state);
        !may_have_restarted
            && self
                .snapshot()
                .member(worker.id)
                .is_some_and(|member| member.notifiable)
    }

    /// Removes the workers whose heartbeat has stopped. Their open streams go on.
    pub fn expire(&self) {
        if !self.hears_heartbeats.load(Relaxed) {
            return;
        }
        let now = Instant::now();
        let mut workers = lock(&self.workers);
        let before = workers.len();
        workers.retain(|name, worker| {
            let alive = worker.state().last_heard + worker.lifetime > now;
            if !alive {
                warn!(
                    "{} worker {name} expired: its heartbeat stopped",
                    worker.spec.role
                );
                depart(worker);
            }
            alive
        });
        if workers.len() != before {
            self.publish(&workers);
        }
    }

    pub fn identify(&self, worker: &Worker, identity: Identity) {
        let previous = std::mem::replace(&mut worker.state().identity, identity.clone());
        if previous.version != identity.version {
            self.publish(&lock(&self.workers));
        }
    }

    pub fn probed(&self, worker: &Worker, result: Result<(), Fault>) {
        let Config {
            health: checks,
            breaker,
            ..
        } = &*self.config;
        self.update_health(worker, result.err(), |health| match result {
            Ok(()) => health.probe_passed(checks, breaker, Instant::now()),
            Err(_) => health.probe_failed(checks),
        });
    }

    /// Notes a failed leg, and has the worker probed in case it is dying.
    pub fn suspect(&self, worker: &Worker) {
        worker.failures.fetch_add(1, Relaxed);
        worker.suspected.notify_one();
    }

    /// Counts a failed leg towards ejection.
    pub fn blame(&self, worker: &Worker, fault: Fault) {
        let breaker = &self.config.breaker;
        self.update_health(worker, Some(fault), |health| {
            health.leg_failed(breaker, Instant::now())
        });
    }

    pub fn leg_succeeded(&self, worker: &Worker) {
        if !worker.served.load(Relaxed) {
            worker.served.store(true, Relaxed);
        }
        if worker.watched.load(Relaxed) {
            self.update_health(worker, None, health::Health::leg_succeeded);
        }
    }

    fn update_health(
        &self,
        worker: &Worker,
        fault: Option<Fault>,
        change: impl FnOnce(&mut health::Health),
    ) {
        let mut state = worker.state();
        let before = state.health.condition;
        change(&mut state.health);
        worker.watched.store(state.health.is_watched(), Relaxed);
        let after = state.health.condition;
        if after == before {
            return;
        }
        match after {
            Condition::Down => state.last_outage = Some(Instant::now()),
            Condition::Ejected => drop(worker.ejections.fetch_add(1, Relaxed)),
            Condition::Starting | Condition::Healthy => {}
        }
        drop(state);
        let (role, name, condition) = (worker.spec.role, &worker.name, after.name());
        match fault {
            Some(fault) => warn!("{role} worker {name} is {condition}: it {fault}"),
            None => info!("{role} worker {name} is {condition}"),
        }
        self.publish(&lock(&self.workers));
    }

    /// Takes the locked table, so that snapshots are stored in the order that they were built.
    fn publish(&self, workers: &BTreeMap<String, Arc<Worker>>) {
        let workers: Vec<_> = workers.values().cloned().collect();
        let fresh = Arc::new(Snapshot::build(
            &workers,
            self.config.workers.assume_vllm_version,
        ));
        let previous = self.snapshot.swap(fresh.clone());

        let known: HashSet<_> = warnings(&previous).collect();
        for (name, warning) in warnings(&fresh).filter(|warning| !known.contains(warning)) {
            warn!("worker {name}: {warning}");
        }
        if let Some(obstacle) = fresh
            .obstacle()
            .filter(|&now| Some(now) != previous.obstacle())
        {
            warn!("some prefill slots have no decode partner: {obstacle}");
        }
    }
}

fn depart(worker: &Worker) {
    worker.state().last_outage = Some(Instant::now());
    worker.departed.cancel();
}

fn warnings(snapshot: &Snapshot) -> impl Iterator<Item = (&String, &String)> {
    let members = snapshot.members.iter();
    members.flat_map(|member| {
        member
            .warnings
            .iter()
            .map(|text| (&member.worker.name, text))
    })
}
