//! The shape of `/status.json`. A member that an earlier release lacks has a default, so that
//! `pdproxy status` can read that release too.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(crate) struct Status {
    pub version: String,
    /// Why no request can be served.
    pub unready: Option<String>,
    #[serde(default)]
    pub verdict: Condition,
    pub daemons: u32,
    #[serde(default)]
    pub open_requests: u64,
    /// The longest wait among requests that are queued or have had no first token.
    pub oldest_wait_ms: u64,
    pub warnings: Vec<String>,
    /// From the oldest to the latest.
    pub trends: Vec<Sample>,
    pub workers: Vec<WorkerStatus>,
    pub roles: Vec<RoleStatus>,
    pub gone: Vec<GoneWorker>,
    pub utilization: Vec<RoleUtilization>,
    pub other_daemons: Vec<DaemonStatus>,
    pub groups: Vec<GroupStatus>,
    pub tenants: Vec<TenantStatus>,
}

/// How something is doing. It is judged here, so that the page and the command agree.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Condition {
    pub level: Level,
    /// A word or two.
    pub state: String,
    /// The state, with its age and its cause.
    pub text: String,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Level {
    /// It is out of use, as the operator wants.
    Expected,
    #[default]
    Good,
    Warn,
    Bad,
}

impl Condition {
    /// `rest` follows the state in the text.
    pub(super) fn new(level: Level, state: &str, rest: &str) -> Self {
        Self {
            level,
            state: state.to_owned(),
            text: format!("{state}{rest}"),
        }
    }
}

/// Rates are per second. Each figure is a mean over 10 to 30 s.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Sample {
    /// The requests that came, and those that ended.
    #[serde(default)]
    pub arrivals: Option<f64>,
    pub requests: f64,
    pub failures: f64,
    pub events: f64,
    /// The mean time to a first token, if any stream began.
    pub first_token_ms: Option<f64>,
    /// The share of prompt tokens that prefill says it had cached.
    pub hit_rate: Option<f64>,
    /// The share of their targets that streams have met.
    pub on_time: Option<f64>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct RoleStatus {
    pub role: String,
    pub serving: usize,
    /// This includes the workers that are gone and are missed.
    pub total: usize,
    /// Those of `total` that the operator has taken out of use.
    #[serde(default)]
    pub drained: usize,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct WorkerStatus {
    pub name: String,
    pub role: String,
    pub model: Option<String>,
    pub state: String,
    pub cause: Option<String>,
    #[serde(default)]
    pub condition: Condition,
    /// The name of the owning daemon's Lease, if the worker belongs to another daemon.
    pub daemon: Option<String>,
    pub rtt_ms: Option<f64>,
    pub retransmits: Option<u64>,
    /// The worker's open legs at each sample.
    pub trend: Vec<u16>,
    pub ranks: Vec<RankStatus>,
    /// Legs that failed in the last minute.
    pub recent_failures: u64,
    /// The longest that a leg has waited for it to prefill, or to begin a stream.
    pub first_token_wait_ms: u64,
    /// The same for an answer that is not streamed, which may rightly take minutes.
    pub answer_wait_ms: u64,
    /// The longest silence in an answer that has begun, once that has lasted 5 s.
    #[serde(default)]
    pub next_token_wait_ms: u64,
}

impl WorkerStatus {
    pub fn oldest_wait_ms(&self) -> u64 {
        let before_output = self.first_token_wait_ms.max(self.answer_wait_ms);
        before_output.max(self.next_token_wait_ms)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct RankStatus {
    pub legs: u32,
    pub work: u64,
    pub kv_usage: Option<f64>,
    pub first_output_ms: Option<f64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct GoneWorker {
    pub name: String,
    pub role: String,
    pub model: Option<String>,
    pub cause: String,
    /// In RFC 3339.
    pub at: String,
    /// It had been drained or removed.
    pub was_expected: bool,
    /// A new worker has taken its role for its model since.
    #[serde(default)]
    pub is_replaced: bool,
}

impl GoneWorker {
    pub fn is_missed(&self) -> bool {
        !self.was_expected && !self.is_replaced
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct RoleUtilization {
    /// It is empty while no worker has named a model.
    pub model: String,
    pub role: String,
    #[serde(default)]
    pub condition: Condition,
    /// Those that serve.
    #[serde(default)]
    pub workers: u32,
    pub requests: f64,
    pub ratio: Option<f64>,
    /// The requests that wait at this daemon for the role, by reason.
    #[serde(default)]
    pub waiting: BTreeMap<String, u32>,
    /// Only prefill has these, in tokens.
    pub working_set: Option<f64>,
    pub cache_size: Option<f64>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct DaemonStatus {
    /// The name of its Lease, or its address for hints.
    pub name: String,
    /// `lease` or `hints`.
    pub known_by: String,
    pub is_up: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct GroupStatus {
    pub name: String,
    pub model: Option<String>,
    pub weight: f32,
    pub roles: Vec<RoleStatus>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct TenantStatus {
    pub name: String,
    pub priority: i16,
    pub weight: f64,
    pub open: u32,
    pub queued: u32,
    pub oldest_wait_ms: u64,
    /// These two are since the process started.
    pub refused: u64,
    pub tokens: u64,
}
