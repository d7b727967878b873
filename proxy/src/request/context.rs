//! What requests have in common: within the process, and within one shard.

use std::sync::Arc;

use tokio_util::task::TaskTracker;

use super::{
    Feature,
    feature::{Serve, chosen},
    upload::{UploadLimits, spare_buffers},
};
use crate::{
    config::Config,
    connector::Connector,
    fleet::Fleet,
    observe::{ShardMetrics, Tracer},
    routing::{Router, planner::Planner},
    scheduler::{RetryBudget, Scheduler, Tenants},
    upstream::Upstream,
};

/// The state that the requests of all shards share.
pub(crate) struct Shared {
    /// Open requests and clean-ups. A drain waits for them.
    pub work: TaskTracker,
    /// The clean-ups alone.
    pub cleanups: TaskTracker,
    pub scheduler: Scheduler,
    pub uploads: UploadLimits,
    pub planner: Planner,
    tracer: Option<Tracer>,
}

impl Shared {
    pub fn new(config: &Arc<Config>, tenants: Option<Tenants>, tracer: Option<Tracer>) -> Self {
        Self {
            work: TaskTracker::new(),
            cleanups: TaskTracker::new(),
            scheduler: Scheduler::new(config, tenants),
            uploads: UploadLimits::new(config),
            planner: Planner::new(config.clone()),
            tracer,
        }
    }
}

/// Everything that a request needs from its shard.
pub(crate) struct ShardContext {
    pub config: Arc<Config>,
    pub fleet: Arc<Fleet>,
    pub shared: Arc<Shared>,
    pub upstream: Upstream,
    pub metrics: ShardMetrics,
    pub retry_budget: RetryBudget,
    pub features: Vec<Box<dyn Feature>>,
    pub(super) serve: Serve,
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
            features: chosen::features(&config, shared.tracer.as_ref()),
            serve: chosen::serve(&config),
            retry_budget: RetryBudget::default(),
            config,
            fleet,
            shared,
            upstream,
            metrics,
        }
    }

    pub fn scheduler(&self) -> &Scheduler {
        &self.shared.scheduler
    }

    pub fn router(&self) -> &Router {
        &self.shared.planner.router
    }

    pub fn connector(&self) -> &'static dyn Connector {
        self.shared.planner.connector
    }

    /// Call this once a second.
    pub fn tick(&self) {
        self.upstream.close_idle_connections();
        spare_buffers::release();
        self.metrics.waiting.publish();
    }
}
