//! The facts about a worker that change while it runs, and the types that describe them.

use std::{net::SocketAddr, num::NonZeroU16, sync::Arc, time::SystemTime};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Launch;
use crate::{
    config::VllmVersion,
    error::Fault,
    fleet::{
        Health, HealthStatus, LoadReport, Models, Rendering, Weights, WorkerId, health::Start,
        load::SequenceLimit,
    },
};

/// How a worker came to be in the fleet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Origin {
    /// The worker expires after this long without a heartbeat.
    Heartbeat {
        lifetime_ms: u32,
    },
    Flag,
    Api,
    Pod,
    /// Another daemon lists the worker in its Lease.
    Lease,
    /// A request to a sidecar named the worker. No takeover passes this on.
    Header,
}

/// What the operator wants of a worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum AdminState {
    Active,
    /// The worker gets no new requests.
    Drained,
    /// The worker gets no new requests, and is removed once its last leg has ended.
    Leaving,
}

/// What a worker has reported about itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct WorkerInfo {
    pub version: Option<VllmVersion>,
    pub model: Option<String>,
    #[serde(default, skip_serializing_if = "Models::is_unknown")]
    pub models: Models,
    /// The engine of each rank. A concurrent decode leg must name the engine that runs its prefill.
    pub engines: Vec<Option<Arc<str>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ranks: Option<OwnedRanks>,
    /// vLLM's Rust API server reads the rank header as a rank of the whole instance. The Python one
    /// counts from its own first rank.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub takes_global_ranks: bool,
    /// Where the model's weights came from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub root: Option<Arc<str>>,
    /// Only MoRI-IO workers have this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<Start>,
    /// Its version as it gives it, which is how NIXL compares it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub release: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_model_len: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache: Option<CacheConfig>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weights: Option<Weights>,
    /// The weights that it had until a moment ago, and that its peers may still be known by.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub earlier_weights: Option<Weights>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rendering: Option<Rendering>,
    /// As its answers show it. A registration is the better source.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tp_size: Option<NonZeroU16>,
    /// It returns routed experts, and so computes a prompt whether or not it is given the KV.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub returns_routed_experts: bool,
    /// A MoRI-IO prefill worker's `defer_timeout`, if it says.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hold_ms: Option<u64>,
    /// Some of its ranks are not at its own address, and no flag says where they are.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_ranks_elsewhere: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_slow_to_start: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launch: Option<Arc<Launch>>,
}

/// The DP ranks of an instance that are behind one API server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct OwnedRanks {
    pub first: u16,
    pub count: NonZeroU16,
}

/// The daemon that reports on a remote worker, and the health that it last reported.
pub(crate) struct Reporter {
    pub daemon: Arc<str>,
    pub passes_probes: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct WarmUp {
    pub began: Instant,
    pub initial_work: u64,
}

/// See `abandonment.rs`.
#[derive(Default)]
pub(crate) struct Silence {
    pub last_output: Option<Instant>,
    /// When the first client was found to have left since then.
    pub since: Option<Instant>,
    pub ejections: u32,
}

/// An engine's count of the tokens that it has generated. Nothing else shows whether it is at work on an
/// answer that is not streamed.
#[derive(Clone, Copy)]
pub(crate) struct TokenCount {
    tokens: u64,
    /// The first and the latest reading that gave this count.
    pub first_read: Instant,
    pub last_read: Instant,
}

pub(crate) struct WorkerState {
    pub health: Health,
    pub admin_state: AdminState,
    pub info: WorkerInfo,
    pub last_heard: Instant,
    /// The address that the worker's name last resolved to.
    pub last_address: Option<SocketAddr>,
    pub last_outage: Option<Instant>,
    /// The kind of fault that last made the worker unhealthy.
    pub cause: Option<&'static str>,
    /// Why its latest probe failed, if it did.
    pub probe_fault: Option<Fault>,
    pub generated: Option<TokenCount>,
    pub warm_up: Option<WarmUp>,
    pub silence: Silence,
    pub trial: Trial,
    /// Since when the worker has been drained and has had no request.
    pub idle_since: Option<Instant>,
    pub reports: Vec<LoadReport>,
    pub sequence_limits: Vec<SequenceLimit>,
    pub reporter: Option<Reporter>,
    /// What the worker's own daemon last reported. This is kept when that daemon is lost, so that a
    /// later undrain is seen as a change.
    pub reported_as_drained: bool,
    /// For a worker that was adopted from a dead daemon's Lease, the models that the Lease named.
    pub adopted_models: Models,
    /// For such a worker, when the Lease was last renewed. This is cleared once the worker is known
    /// not to have started later.
    pub adopted_renewal: Option<SystemTime>,
}

impl WorkerState {
    pub fn new() -> Self {
        Self {
            health: Health::default(),
            admin_state: AdminState::Active,
            info: WorkerInfo::default(),
            last_heard: Instant::now(),
            last_address: None,
            last_outage: None,
            cause: None,
            probe_fault: None,
            generated: None,
            warm_up: None,
            silence: Silence::default(),
            trial: Trial::Undecided,
            idle_since: None,
            reports: Vec::new(),
            sequence_limits: Vec::new(),
            reporter: None,
            reported_as_drained: false,
            adopted_models: Models::default(),
            adopted_renewal: None,
        }
    }

    /// Call this with each reading of the worker's metrics.
    pub fn note_generated(&mut self, tokens: Option<u64>) {
        let now = Instant::now();
        let same = self.generated.filter(|last| Some(last.tokens) == tokens);
        self.generated = tokens.map(|tokens| TokenCount {
            tokens,
            first_read: same.map_or(now, |last| last.first_read),
            last_read: now,
        });
    }

    /// Whether an adopted worker has yet to show that it is the one that its Lease named, by its model
    /// and by its age. Until it does, its address may belong to some other server.
    pub fn is_unconfirmed(&self) -> bool {
        let (expected, listed) = (&self.adopted_models, &self.info.models);
        let lacks_model = !expected.is_unknown()
            && (listed.is_unknown() || !listed.shares_weights_with(expected));
        self.health.status == HealthStatus::Starting
            && (lacks_model || self.adopted_renewal.is_some())
    }
}

/// What a worker's metrics say about its cache.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CacheConfig {
    pub block_size: Option<u32>,
    /// The worker's `--kv-cache-dtype`.
    pub dtype: Option<Arc<str>>,
    /// The model has recurrent state, which a transfer does not leave in the prefix cache.
    pub is_hybrid: bool,
    /// Its `kv_role` includes consuming. Any other may load KV into a block that a step is still writing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_consumer: bool,
}

/// See `trial.rs`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Trial {
    /// The worker has not been admitted since it started.
    Undecided,
    Pending,
    /// A transfer has failed, and the worker gets no other until its partner has proved to be alive.
    Failed {
        partner: WorkerId,
        partners_restarts: u32,
        at: Instant,
    },
    Blamed,
    Over,
}
