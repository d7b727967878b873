//! One worker, shared by every thread. A changed registration makes a new one.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
};

use hyper::header::HeaderValue;
use serde::{Deserialize, Serialize};
use tokio::{sync::Notify, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{Condition, Duty, Origin, WorkerSpec, health::Health};
use crate::{config::VllmVersion, kernel::WorkerCounter, lock};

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
    pub suspected: Notify,
    /// Cancelled when the worker leaves the fleet.
    pub departed: CancellationToken,
    /// Legs on each DP rank.
    loads: Box<[AtomicU32]>,
    /// Mirrors `Health::is_watched`, so that a good leg usually takes no lock.
    pub(super) watched: AtomicBool,
    pub(super) served: AtomicBool,
    state: Mutex<State>,
}

pub(super) struct State {
    pub health: Health,
    pub duty: Duty,
    pub identity: Identity,
    pub last_heard: Instant,
    /// Where its name last led.
    last_address: Option<SocketAddr>,
    pub last_outage: Option<Instant>,
}

/// What a worker answers when asked.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub version: Option<VllmVersion>,
    pub model: Option<String>,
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
        Self {
            id: WorkerId(NEXT_ID.fetch_add(1, Relaxed)),
            host_header: HeaderValue::from_str(&name).expect("an endpoint is plain ASCII"),
            name,
            traffic,
            origin,
            legs: AtomicU64::new(0),
            failures: AtomicU64::new(0),
            ejections: AtomicU64::new(0),
            suspected: Notify::new(),
            departed: CancellationToken::new(),
            loads: (0..spec.dp_size).map(|_| AtomicU32::new(0)).collect(),
            watched: AtomicBool::new(false),
            served: AtomicBool::new(false),
            state: Mutex::new(State {
                health: Health::new(),
                duty: Duty::Active,
                identity: Identity::default(),
                last_heard: Instant::now(),
                last_address: None,
                last_outage: None,
            }),
            spec,
        }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn condition(&self) -> Condition {
        self.state().health.condition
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

    /// Whether a leg has succeeded since the last call.
    pub fn take_served(&self) -> bool {
        self.served.swap(false, Relaxed)
    }

    pub fn loads(&self) -> impl Iterator<Item = u32> {
        self.loads.iter().map(|load| load.load(Relaxed))
    }

    pub fn reserve(self: &Arc<Self>, rank: u16) -> Reservation {
        self.loads[usize::from(rank)].fetch_add(1, Relaxed);
        let worker = self.clone();
        Reservation { worker, rank }
    }
}

/// One unit of a slot's load, until dropped.
pub(crate) struct Reservation {
    pub worker: Arc<Worker>,
    rank: u16,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.worker.loads[usize::from(self.rank)].fetch_sub(1, Relaxed);
    }
}
