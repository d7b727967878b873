//! Keeps an outdated list of models from failing a request. Before the client is told that its model
//! is missing, the workers are asked again.

use std::time::Duration;

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use hyper::StatusCode;
use memchr::memmem;
use tokio::time::timeout;

use super::Answer;
use crate::request::ShardContext;

/// How long a request waits for the other half of a pair to load its adapter.
const LOAD_WAIT_LIMIT: Duration = Duration::from_secs(30);
/// How often one request may be planned again because the lists were out of date.
const MAX_REPLANS: u32 = 2;

/// One generation's checks. Each says whether planning again could help.
pub(super) struct StaleModels<'a> {
    context: &'a ShardContext,
    model: Option<&'a str>,
    replans: u32,
}

impl<'a> StaleModels<'a> {
    pub fn new(context: &'a ShardContext, model: Option<&'a str>) -> Self {
        model.inspect(|model| context.fleet.snapshot().note_demand(model));
        Self {
            context,
            model,
            replans: 0,
        }
    }

    /// Call this with every answer. It is true for vLLM's refusal of a model that it does not have.
    pub fn are_doubted_by(&self, answer: &Answer) -> bool {
        if let Some(model) = self.model.filter(|_| answer.status().is_success()) {
            self.context.fleet.snapshot().note_served(model);
        }
        let says_so = |body| memmem::find(body, b"does not exist").is_some();
        answer.status() == StatusCode::NOT_FOUND && answer.body().whole().is_some_and(says_so)
    }

    /// If there was no plan because too few workers list the adapter, this asks the others.
    pub async fn recheck_after_no_plan(&mut self) -> bool {
        let (Some(model), 0) = (self.model, self.replans) else {
            return false;
        };
        self.replans += 1;
        let is_ready = || {
            let snapshot = self.context.fleet.snapshot();
            snapshot
                .why_unready(snapshot.eligible_for(Some(model)))
                .is_none()
        };
        // The lists may have changed since the planner read them.
        if is_ready() {
            return true;
        }
        let checks = self.context.fleet.snapshot().check_workers_without(model);
        let mut pending: FuturesUnordered<_> = checks.iter().map(|done| done.cancelled()).collect();
        let until_ready = async { while !is_ready() && pending.next().await.is_some() {} };
        let _ = timeout(LOAD_WAIT_LIMIT, until_ready).await;
        !checks.is_empty()
    }

    /// The name may be a client's mistake, so the wait is only as long as a probe's.
    pub async fn recheck_after_refusal(&mut self) -> bool {
        let (Some(model), ..MAX_REPLANS) = (self.model, self.replans) else {
            return false;
        };
        self.replans += 1;
        let checks = self.context.fleet.snapshot().check_all_workers(model);
        let all_done = join_all(checks.iter().map(|done| done.cancelled()));
        let _ = timeout(self.context.config.health.timeout, all_done).await;
        self.context.fleet.snapshot().is_listed(model)
    }
}
