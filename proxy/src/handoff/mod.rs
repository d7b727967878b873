//! Turns one request into its legs, retries them, cleans up after them and relays the answer.

mod answer;
mod cleanup;
pub(crate) mod events;
mod generate;
pub(crate) mod headers;
mod job;
mod legs;
mod models;
mod retry;
mod single;
mod stored;
mod stream;
mod trail;
mod transfer;

use std::sync::Arc;

use tokio::time::Instant;
use tokio_util::task::TaskTracker;

pub(crate) use self::{
    answer::{Answer, AnswerBody},
    job::Head,
    models::learn_models,
    single::Audience,
    trail::Trail,
};
use self::{cleanup::Backlog, job::TimeLimit, retry::RetryBudget};
use crate::{
    config::Config,
    connector::{self, Connector},
    error::Deadline,
    fleet::Fleet,
    policy::Router,
    telemetry::ShardMetrics,
    upstream::Upstream,
};

/// What the hand-offs of all shards have in common.
pub(crate) struct Shared {
    /// Requests and clean-ups, which a drain waits for.
    pub work: TaskTracker,
    pub backlog: Backlog,
    router: Router,
}

impl Shared {
    pub fn new(config: &Config) -> Self {
        cleanup::export_zeros();
        Self {
            work: TaskTracker::new(),
            backlog: Backlog::default(),
            router: Router::new(&config.routing),
        }
    }
}

/// One shard's means of serving requests.
pub(crate) struct Handoff {
    config: Arc<Config>,
    fleet: Arc<Fleet>,
    shared: Arc<Shared>,
    connector: &'static dyn Connector,
    pub upstream: Upstream,
    retry_budget: RetryBudget,
    pub meters: ShardMetrics,
}

impl Handoff {
    pub fn new(
        config: Arc<Config>,
        fleet: Arc<Fleet>,
        shared: Arc<Shared>,
        upstream: Upstream,
        meters: ShardMetrics,
    ) -> Self {
        Self {
            connector: connector::named(config.workers.kv_connector),
            config,
            fleet,
            shared,
            upstream,
            retry_budget: RetryBudget::full(),
            meters,
        }
    }

    pub fn second_passed(&self) {
        self.upstream.sweep();
        self.meters.waiting.publish();
        self.retry_budget.second_passed();
    }

    pub fn router(&self) -> &Router {
        &self.shared.router
    }

    /// The time that all of a request's attempts share, until its first output.
    fn time_limit(&self, streams: bool) -> TimeLimit {
        let deadlines = &self.config.deadlines;
        let (wait, kind) = match streams {
            true => (deadlines.first_token, Deadline::FirstToken),
            false => (deadlines.request, Deadline::Request),
        };
        TimeLimit {
            at: Instant::now() + wait,
            kind,
        }
    }
}
