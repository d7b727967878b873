//! What requests have in common: within the process, and within one shard.

use std::{rc::Rc, sync::Arc};

use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

use super::{
    Feature,
    feature::{Serve, chosen},
    upload::UploadLimits,
};
use crate::{
    config::Config,
    connector::Connector,
    fleet::{Fleet, Slot},
    observe::{ShardMetrics, Tracer},
    routing::{Router, planner::Planner},
    scheduler::{RetryBudget, Scheduler, Tenants},
    upstream::Upstream,
    util::{semaphore, spare_buffers},
};

/// The state that the requests of all shards share.
pub(crate) struct Shared {
    /// Open requests and clean-ups. A drain waits for them.
    pub work: TaskTracker,
    /// The clean-ups alone.
    pub cleanups: TaskTracker,
    pub scheduler: Scheduler,
    unfinished_uploads: Arc<Semaphore>,
    pub planner: Planner,
    tracer: Option<Tracer>,
}

impl Shared {
    pub fn new(config: &Arc<Config>, tenants: Option<Tenants>, tracer: Option<Tracer>) -> Self {
        Self {
            work: TaskTracker::new(),
            cleanups: TaskTracker::new(),
            scheduler: Scheduler::new(config, tenants),
            unfinished_uploads: Semaphore::new(UploadLimits::most_unfinished(config) as usize)
                .into(),
            planner: Planner::new(config.clone()),
            tracer,
        }
    }

    pub fn reconfigure(&self, old: &Config, new: &Arc<Config>) {
        self.scheduler.reconfigure(new);
        self.planner.reconfigure(new);
        semaphore::resize(
            &self.unfinished_uploads,
            UploadLimits::most_unfinished(old),
            UploadLimits::most_unfinished(new),
        );
    }
}

/// Everything that a request needs from its shard. A reload makes a new one, and open requests keep the old.
pub(crate) struct ShardContext {
    pub config: Arc<Config>,
    pub fleet: Arc<Fleet>,
    pub shared: Arc<Shared>,
    pub upstream: Upstream,
    pub metrics: Rc<ShardMetrics>,
    pub retry_budget: Rc<RetryBudget>,
    pub uploads: UploadLimits,
    pub features: Vec<Box<dyn Feature>>,
    pub(super) serve: Serve,
}

impl ShardContext {
    pub fn new(
        config: Arc<Config>,
        fleet: Arc<Fleet>,
        shared: Arc<Shared>,
        upstream: Upstream,
        metrics: Rc<ShardMetrics>,
        retry_budget: Rc<RetryBudget>,
    ) -> Self {
        Self {
            features: chosen::features(&config, shared.tracer.as_ref()),
            serve: chosen::serve(&config),
            uploads: UploadLimits::new(&config, shared.unfinished_uploads.clone()),
            retry_budget,
            config,
            fleet,
            shared,
            upstream,
            metrics,
        }
    }

    /// The same shard's, with the configuration that is now in force.
    pub fn reconfigured(&self) -> Self {
        Self::new(
            self.fleet.config(),
            self.fleet.clone(),
            self.shared.clone(),
            self.upstream.clone(),
            self.metrics.clone(),
            self.retry_budget.clone(),
        )
    }

    pub fn scheduler(&self) -> &Scheduler {
        &self.shared.scheduler
    }

    pub fn router(&self) -> &Router {
        &self.shared.planner.router
    }

    pub fn connector(&self, prefill: &Slot) -> &'static dyn Connector {
        self.shared.planner.connector(prefill)
    }

    /// Call this once a second.
    pub fn tick(&self) {
        self.upstream.close_idle_connections();
        spare_buffers::release();
        self.metrics.waiting.publish();
    }
}
