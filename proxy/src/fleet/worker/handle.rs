//! One worker, as all threads share it. When a worker registers with other settings, it gets a new
//! `Worker` with a new id.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock,
        atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
};

use hyper::header::HeaderValue;
use tokio::{
    sync::{Notify, mpsc, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use super::{Trial, evacuation::Evacuation, state::WorkerState};
use crate::{
    fleet::{
        HealthStatus, Load, LoadReport, MoriioSpec, Origin, WorkerId, WorkerSpec,
        health::FailedPairs,
        load::{LegCounts, OutputPace, Speed},
        models::ModelChecks,
    },
    kernel::WorkerCounter,
    util::{hash, lock},
};

/// The bits of `Worker::served`. Two checks ask about output, and each clears its own bit.
const SINCE_PROBE: u8 = 1;
const SINCE_UPKEEP: u8 = 2;

pub(crate) struct Worker {
    pub id: WorkerId,
    pub spec: WorkerSpec,
    /// `host:port` and any path, for logs and labels.
    pub name: String,
    pub host_header: HeaderValue,
    /// As it goes into a request's id. It is empty unless the worker uses MoRI-IO.
    pub zmq_address: String,
    pub traffic: Option<Arc<WorkerCounter>>,
    pub origin: Origin,
    pub legs: AtomicU64,
    pub failures: AtomicU64,
    pub ejections: AtomicU64,
    /// Notified to have the worker probed ahead of schedule.
    pub probe_now: Notify,
    /// The same for a reading of its metrics.
    pub scrape_now: Notify,
    /// Counts the probes of a worker that a header named, once the snapshot shows what they found.
    pub checks: watch::Sender<u64>,
    pub restarts: AtomicU32,
    pub failed_pairs: FailedPairs,
    pub model_checks: ModelChecks,
    pub speed: Speed,
    pub pace: OutputPace,
    pub evacuation: Evacuation,
    /// Cancelled when the worker leaves the fleet.
    pub departed: CancellationToken,
    /// One for each DP rank.
    pub loads: Box<[Arc<Load>]>,
    /// Set if peers are to hear of changes in the loads. See `Registry::watch_loads`.
    pub load_changes: OnceLock<mpsc::UnboundedSender<Arc<Load>>>,
    /// A copy of `Health::has_recent_failures`, so that a good leg usually takes no lock.
    pub has_recent_failures: AtomicBool,
    served: AtomicU8,
    /// The clients that have left while they waited for it, since it last had output.
    pub abandoned: AtomicU32,
    pub has_transferred: AtomicBool,
    /// Whether a transfer of this process of the worker has given output.
    pub is_proven: AtomicBool,
    /// Whether that transfer was a NIXL pull, which any worker can take either side of.
    pub uses_pulls: AtomicBool,
    /// The most prompt tokens that our own probes can have added to its count.
    pub probe_tokens: AtomicU64,
    /// Set once it has rendered a chat although it was given the prompt's ids.
    pub ignores_prompt_ids: AtomicBool,
    state: Mutex<WorkerState>,
}

impl Worker {
    pub fn new(spec: WorkerSpec, origin: Origin, traffic: Option<Arc<WorkerCounter>>) -> Self {
        let name = spec.endpoint.to_string();
        let load = |rank| Arc::new(Load::new(hash::of(format!("{name}@{rank}").as_bytes())));
        Self {
            id: WorkerId::next(),
            host_header: HeaderValue::try_from(spec.endpoint.authority())
                .expect("an endpoint is plain ASCII"),
            zmq_address: spec.moriio.iter().map(MoriioSpec::zmq_address).collect(),
            loads: (0..spec.dp_size).map(load).collect(),
            load_changes: OnceLock::new(),
            name,
            traffic,
            origin,
            legs: AtomicU64::new(0),
            failures: AtomicU64::new(0),
            ejections: AtomicU64::new(0),
            probe_now: Notify::new(),
            model_checks: ModelChecks::default(),
            speed: Speed::default(),
            pace: OutputPace::default(),
            evacuation: Evacuation::default(),
            departed: CancellationToken::new(),
            has_recent_failures: AtomicBool::new(false),
            served: AtomicU8::new(0),
            abandoned: AtomicU32::new(0),
            has_transferred: AtomicBool::new(false),
            is_proven: AtomicBool::new(false),
            uses_pulls: AtomicBool::new(false),
            probe_tokens: AtomicU64::new(0),
            ignores_prompt_ids: AtomicBool::new(false),
            scrape_now: Notify::new(),
            checks: watch::Sender::default(),
            restarts: AtomicU32::new(0),
            failed_pairs: FailedPairs::default(),
            state: Mutex::new(WorkerState::new()),
            spec,
        }
    }

    pub fn state(&self) -> MutexGuard<'_, WorkerState> {
        lock(&self.state)
    }

    pub fn health(&self) -> HealthStatus {
        self.state().health.status
    }

    /// The kind of fault that made the worker unhealthy, or `None` while it is healthy.
    pub fn cause(&self) -> Option<&'static str> {
        let state = self.state();
        state
            .cause
            .filter(|_| state.health.status != HealthStatus::Healthy)
    }

    /// The latest load report of each rank. The list is empty if the worker reports none.
    pub fn reports(&self) -> Vec<LoadReport> {
        self.state().reports.clone()
    }

    pub fn leg_counts(&self) -> Vec<LegCounts> {
        self.loads.iter().map(|load| load.leg_counts()).collect()
    }

    pub fn depart(&self) {
        self.state().last_outage = Some(Instant::now());
        self.departed.cancel();
    }

    /// When the worker last went down, or when it left the fleet.
    pub fn last_outage(&self) -> Option<Instant> {
        self.state().last_outage
    }

    pub fn last_address(&self) -> Option<SocketAddr> {
        self.state().last_address
    }

    pub fn reached_at(&self, address: SocketAddr) {
        self.state().last_address = Some(address);
    }

    /// Whether the worker's server has stopped listening. Legs that are still open will get no
    /// answer.
    pub fn has_stopped(&self) -> bool {
        self.state().health.has_stopped()
    }

    pub fn is_down_with_known_root(&self) -> bool {
        let state = self.state();
        state.health.status == HealthStatus::Down && state.info.root.is_some()
    }

    /// Counts a failed leg, and has the worker probed at once in case it is dying.
    pub fn note_failure(&self) {
        self.failures.fetch_add(1, Relaxed);
        self.probe_now.notify_one();
    }

    /// Records that the worker answered a leg, and so is alive even if its probes are slow.
    pub fn note_served(&self) {
        if self.served.load(Relaxed) != SINCE_PROBE | SINCE_UPKEEP {
            self.served.store(SINCE_PROBE | SINCE_UPKEEP, Relaxed);
        }
    }

    /// Whether a leg has had output since the last call.
    pub fn take_served(&self) -> bool {
        self.served.fetch_and(!SINCE_PROBE, Relaxed) & SINCE_PROBE != 0
    }

    /// Call this when a client has left while it waited for this worker's first output.
    pub fn note_abandoned(&self) {
        self.abandoned.fetch_add(1, Relaxed);
    }

    /// Like [`Self::take_served`], for the check of abandoned legs.
    pub fn take_output(&self) -> bool {
        self.served.fetch_and(!SINCE_UPKEEP, Relaxed) & SINCE_UPKEEP != 0
    }

    /// The requests that the worker has from anywhere.
    pub fn requests(&self) -> u32 {
        let ranks = self.loads.iter().map(|load| load.all_requests());
        ranks.fold(0, u32::saturating_add)
    }

    /// The number of legs that this process has open on all of the worker's ranks.
    pub fn open_legs(&self) -> u32 {
        self.loads.iter().map(|load| load.legs()).sum()
    }

    /// Call this when the worker has restarted or emptied its caches.
    pub fn forget_prefixes(&self) {
        self.loads.iter().for_each(|load| load.cache.forget());
    }

    /// The worker may come back as a new process.
    pub fn note_outage(&self, state: &mut WorkerState) {
        state.last_outage = Some(Instant::now());
        state.info.engines.clear();
        self.forget_process(state);
        // We would not ask another daemon's worker for a new fingerprint.
        if !self.is_remote() {
            let info = &mut state.info;
            (info.weights, info.earlier_weights, info.rendering) = (None, None, None);
        }
    }

    /// Forgets what held only for the process that had this address.
    pub fn forget_process(&self, state: &mut WorkerState) {
        self.forget_prefixes();
        for load in &self.loads {
            load.set_max_sequences(None);
            load.forget_first_output();
        }
        state.sequence_limits.clear();
        self.is_proven.store(false, Relaxed);
        self.uses_pulls.store(false, Relaxed);
        if matches!(state.trial, Trial::Pending | Trial::Over) {
            state.trial = Trial::Undecided;
        }
        self.ignores_prompt_ids.store(false, Relaxed);
    }

    pub fn is_reported_by(&self, daemon: &str) -> bool {
        self.daemon().as_deref() == Some(daemon)
    }

    /// Why a worker that has left the fleet did so.
    pub fn why_gone(&self) -> &'static str {
        match self.origin {
            Origin::Heartbeat { .. } => "its heartbeat stopped",
            Origin::Pod => "its pod is no longer ready",
            Origin::Flag | Origin::Api => "it was removed",
            Origin::Lease => "no daemon lists it any more",
            Origin::Header => "no recent request has named it",
        }
    }

    pub fn is_named_by_header(&self) -> bool {
        self.origin == Origin::Header
    }

    /// Whether the worker belongs to another daemon.
    pub fn is_remote(&self) -> bool {
        self.origin == Origin::Lease
    }

    /// Whether the worker belongs to another daemon that is gone.
    pub fn is_orphan(&self) -> bool {
        self.is_remote() && self.state().reporter.is_none()
    }

    /// For an adopted worker whose age has yet to be checked, when its Lease was last renewed.
    pub fn adopted_renewal(&self) -> Option<std::time::SystemTime> {
        self.state().adopted_renewal
    }

    pub fn confirm_age(&self) {
        self.state().adopted_renewal = None;
    }

    pub fn daemon(&self) -> Option<Arc<str>> {
        Some(self.state().reporter.as_ref()?.daemon.clone())
    }

    /// Whether a live daemon reports on the worker, and nothing seen here contradicts that daemon.
    pub fn needs_no_probe(&self) -> bool {
        let state = self.state();
        state.reporter.as_ref().is_some_and(|reporter| {
            !reporter.passes_probes || state.health.status == HealthStatus::Healthy
        })
    }
}
