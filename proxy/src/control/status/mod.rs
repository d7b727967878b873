//! Builds `/status.json`, which the status page and `pdproxy status` both display.

mod trends;

use serde::{Deserialize, Serialize};

pub(crate) use self::trends::Sample;
pub(super) use self::trends::Trends;
use crate::{
    fleet::Member,
    server::Server,
    telemetry::{Awaiting, SharedMetrics},
};

pub(crate) const PATH: &str = "/status.json";
pub(super) const PAGE: &str = include_str!("page.html");

#[derive(Serialize, Deserialize)]
pub(crate) struct Status {
    pub version: String,
    /// Why no request can be served.
    pub unready: Option<String>,
    pub daemons: u32,
    /// The longest wait among requests that are queued or have had no first token.
    pub oldest_wait_ms: u64,
    pub warnings: Vec<String>,
    /// From the oldest to the latest.
    pub trends: Vec<Sample>,
    pub workers: Vec<WorkerStatus>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct WorkerStatus {
    pub name: String,
    pub role: String,
    pub model: Option<String>,
    pub state: String,
    pub cause: Option<String>,
    /// The name of the owning daemon's Lease, if the worker belongs to another daemon.
    pub daemon: Option<String>,
    pub rtt_ms: Option<f64>,
    pub retransmits: Option<u64>,
    /// The worker's open legs at each sample.
    pub trend: Vec<u16>,
    pub ranks: Vec<RankStatus>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct RankStatus {
    pub legs: u32,
    pub work: u64,
    pub kv_usage: Option<f64>,
    pub first_output_ms: Option<f64>,
}

impl Status {
    pub(super) fn new(server: &Server, shards: &[SharedMetrics], trends: &Trends) -> Self {
        let fleet = &server.fleet;
        let longest_wait = |awaiting| SharedMetrics::longest_wait(shards, awaiting);
        let snapshot = fleet.snapshot();
        let members = snapshot.members().iter();
        let worker_warnings = members.clone().flat_map(|member| {
            member
                .warnings
                .iter()
                .map(|text| format!("{}: {text}", member.worker.name))
        });
        let obstacle = snapshot
            .all_models
            .pairing_problem
            .iter()
            .map(|text| format!("Some prefill slots have no decode partner: {text}"));
        Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            unready: server.unready_reason(),
            daemons: fleet.daemons(),
            oldest_wait_ms: longest_wait(Awaiting::Turn)
                .max(longest_wait(Awaiting::FirstToken))
                .as_millis() as u64,
            warnings: obstacle.chain(worker_warnings).collect(),
            trends: trends.samples.iter().copied().collect(),
            workers: members.map(|member| describe(member, trends)).collect(),
        }
    }
}

fn describe(member: &Member, trends: &Trends) -> WorkerStatus {
    let (worker, reports) = (&member.worker, member.worker.reports());
    let traffic = worker
        .traffic
        .as_ref()
        .filter(|counter| counter.watches_senders())
        .and_then(|counter| counter.read());
    let ranks = worker
        .loads
        .iter()
        .enumerate()
        .map(|(rank, load)| RankStatus {
            legs: load.legs(),
            work: load.work(),
            kv_usage: reports.get(rank).map(|report| report.kv_usage),
            first_output_ms: load.first_output().map(|waited| waited.as_secs_f64() * 1e3),
        });
    WorkerStatus {
        name: worker.name.clone(),
        role: worker.spec.role.name().to_owned(),
        model: member.info.model.clone(),
        state: member.state().to_owned(),
        cause: worker.cause().map(str::to_owned),
        daemon: worker.daemon().map(|name| name.to_string()),
        rtt_ms: traffic
            .filter(|traffic| traffic.rtt_micros > 0)
            .map(|traffic| traffic.rtt_micros as f64 / 1e3),
        retransmits: traffic.map(|traffic| traffic.retransmits),
        trend: trends
            .legs
            .get(&worker.id)
            .into_iter()
            .flatten()
            .copied()
            .collect(),
        ranks: ranks.collect(),
    }
}
