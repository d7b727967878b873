//! One worker, shared by every thread. A changed registration makes a new one.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use hyper::header::HeaderValue;
use serde::{Deserialize, Serialize};
use tokio::{sync::Notify, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    AdminState, HealthStatus, LegCounts, Load, LoadReport, Models, Origin, WorkerSpec,
    health::Health, remote::Reporter, warm_up::WarmUp,
};
use crate::{config::VllmVersion, hash, kernel::WorkerCounter, lock};

/// Never reused within a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WorkerId(u64);

pub(crate) struct Worker {
    pub id: WorkerId,
    pub spec: WorkerSpec,
    /// `host:port`, for logs and labels.
    pub name: String,
    pub host_header: HeaderValue,
    pub traffic: Option<Arc<WorkerCounter>>,
    pub(super) origin: Origin,
    pub legs: AtomicU64,
    pub failures: AtomicU64,
    pub ejections: AtomicU64,
    /// Asks for a probe ahead of its time.
    pub probe_now: Notify,
    /// Cancelled when the worker leaves the fleet.
    pub departed: CancellationToken,
    /// By DP rank.
    pub loads: Box<[Arc<Load>]>,
    /// Mirrors `Health::is_watched`, so that a good leg usually takes no lock.
    pub(super) watched: AtomicBool,
    pub(super) served: AtomicBool,
    state: Mutex<State>,
}

pub(super) struct State {
    pub health: Health,
    pub admin_state: AdminState,
    pub info: WorkerInfo,
    pub last_heard: Instant,
    /// Where its name last led.
    last_address: Option<SocketAddr>,
    pub last_outage: Option<Instant>,
    /// Why it was last taken out.
    pub cause: Option<&'static str>,
    pub warm_up: Option<WarmUp>,
    pub reports: Vec<LoadReport>,
    pub voucher: Option<Reporter>,
    /// By its own daemon. This outlasts the voucher, so that a later undrain is seen as a change.
    pub said_to_be_drained: bool,
}

impl State {
    /// It may come back as another engine.
    pub fn note_outage(&mut self, worker: &Worker) {
        self.last_outage = Some(Instant::now());
        self.info.engines.clear();
        worker.forget_prefixes();
    }
}

/// What a worker answers when asked.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct WorkerInfo {
    pub version: Option<VllmVersion>,
    pub model: Option<String>,
    #[serde(default, skip_serializing_if = "Models::is_unknown")]
    pub models: Models,
    /// By rank, what a concurrent decode leg is told of the engine that runs its prefill.
    pub engines: Vec<Option<Arc<str>>>,
}

impl Worker {
    pub(super) fn new(
        spec: WorkerSpec,
        origin: Origin,
        traffic: Option<Arc<WorkerCounter>>,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let name = spec.endpoint.to_string();
        let load = |rank| Arc::new(Load::new(hash::of(format!("{name}@{rank}").as_bytes())));
        Self {
            id: WorkerId(NEXT_ID.fetch_add(1, Relaxed)),
            host_header: HeaderValue::from_str(&name).expect("an endpoint is plain ASCII"),
            loads: (0..spec.dp_size).map(load).collect(),
            name,
            traffic,
            origin,
            legs: AtomicU64::new(0),
            failures: AtomicU64::new(0),
            ejections: AtomicU64::new(0),
            probe_now: Notify::new(),
            departed: CancellationToken::new(),
            watched: AtomicBool::new(false),
            served: AtomicBool::new(false),
            state: Mutex::new(State {
                health: Health::new(),
                admin_state: AdminState::Active,
                info: WorkerInfo::default(),
                last_heard: Instant::now(),
                last_address: None,
                last_outage: None,
                cause: None,
                warm_up: None,
                reports: Vec::new(),
                voucher: None,
                said_to_be_drained: false,
            }),
            spec,
        }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn health(&self) -> HealthStatus {
        self.state().health.status
    }

    /// The kind of fault that took it out, while it is out.
    pub fn cause(&self) -> Option<&'static str> {
        let state = self.state();
        state
            .cause
            .filter(|_| state.health.status != HealthStatus::Healthy)
    }

    /// By rank, or none if it does not report.
    pub fn reports(&self) -> Vec<LoadReport> {
        self.state().reports.clone()
    }

    pub fn leg_counts(&self) -> Vec<LegCounts> {
        self.loads.iter().map(|load| load.mark()).collect()
    }

    pub(super) fn depart(&self) {
        self.state().last_outage = Some(Instant::now());
        self.departed.cancel();
    }

    /// When its probes last began to fail, or it left the fleet.
    pub fn last_outage(&self) -> Option<Instant> {
        self.state().last_outage
    }

    pub fn last_address(&self) -> Option<SocketAddr> {
        self.state().last_address
    }

    pub fn reached_at(&self, address: SocketAddr) {
        self.state().last_address = Some(address);
    }

    /// Whether its server has stopped listening. Legs that are still open will get no answer.
    pub fn has_stopped(&self) -> bool {
        self.state().health.has_stopped()
    }

    /// Counts a failed leg, and has the worker probed at once in case it is dying.
    pub fn note_failure(&self) {
        self.failures.fetch_add(1, Relaxed);
        self.probe_now.notify_one();
    }

    /// Records that it has answered a leg, which shows that it is alive even if its probes are slow.
    pub fn note_served(&self) {
        if !self.served.load(Relaxed) {
            self.served.store(true, Relaxed);
        }
    }

    /// Whether a leg has succeeded since the last call.
    pub fn take_served(&self) -> bool {
        self.served.swap(false, Relaxed)
    }

    /// This process's, on all ranks.
    pub fn open_legs(&self) -> u32 {
        self.loads.iter().map(|load| load.legs()).sum()
    }

    /// For when it has restarted, or was told to empty its caches.
    pub fn forget_prefixes(&self) {
        self.loads.iter().for_each(|load| load.cache.forget());
    }
}
