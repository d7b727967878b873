//! What exchanges have in common: within the process, and within one shard.

use std::sync::Arc;

use tokio_util::task::TaskTracker;

use super::{spare_buffers, upload::UploadLimits};
use crate::{
    config::Config,
    connector::Connector,
    fleet::Fleet,
    generation::RetryBudget,
    observe::{ShardMetrics, Tracer},
    routing::planner::Planner,
    scheduler::{Admission, Queue, Tenants},
    upstream::Upstream,
};

/// The state that the exchanges of all shards share.
pub(crate) struct Shared {
    /// Open requests and clean-ups. A drain waits for them.
    pub work: TaskTracker,
    /// The clean-ups alone.
    pub cleanups: TaskTracker,
    pub admission: Admission,
    pub uploads: UploadLimits,
    pub planner: Planner,
    pub tenants: Option<Tenants>,
    /// Present with `--max-prefill-backlog-tokens`.
    pub queue: Option<Arc<Queue>>,
    pub(super) tracer: Option<Tracer>,
}

impl Shared {
    pub fn new(config: &Arc<Config>, tenants: Option<Tenants>, tracer: Option<Tracer>) -> Self {
        Self {
            work: TaskTracker::new(),
            cleanups: TaskTracker::new(),
            admission: Admission::new(&config.limits),
            uploads: UploadLimits::new(config),
            planner: Planner::new(config.clone()),
            tenants,
            queue: (config.routing.max_prefill_backlog_tokens).map(|_| Queue::new(&config.limits)),
            tracer,
        }
    }
}

/// Everything that an exchange needs from its shard.
pub(crate) struct ShardContext {
    pub config: Arc<Config>,
    pub fleet: Arc<Fleet>,
    pub shared: Arc<Shared>,
    pub upstream: Upstream,
    pub metrics: ShardMetrics,
    pub retry_budget: RetryBudget,
}

impl ShardContext {
    pub fn new(
        config: Arc<Config>,
        fleet: Arc<Fleet>,
        shared: Arc<Shared>,
        upstream: Upstream,
        metrics: ShardMetrics,
    ) -> Self {
        Self {
            config,
            fleet,
            shared,
            upstream,
            metrics,
            retry_budget: RetryBudget::full(),
        }
    }

    pub fn connector(&self) -> &'static dyn Connector {
        self.shared.planner.connector
    }

    /// Call this once a second.
    pub fn tick(&self) {
        self.upstream.close_idle_connections();
        spare_buffers::release();
        self.metrics.waiting.publish();
        self.retry_budget.refill_for_a_second();
    }
}
