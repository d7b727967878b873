//! Keeps an outdated list of models from failing a request. Before the client is told that its model
//! is missing, the workers are asked again.

use std::time::Duration;

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use hyper::StatusCode;
use memchr::memmem;
use tokio::time::timeout;

use super::answer::Answer;
use crate::request::ShardContext;

/// How long a request waits for the other half of a pair to load its adapter.
const LOAD_WAIT_LIMIT: Duration = Duration::from_secs(30);
/// How often one request may be planned again because the lists were out of date.
pub(super) const MAX_REPLANS: u32 = 2;

/// Whether this is vLLM's answer for a model that it does not have.
pub(super) fn lacks_model(answer: &Answer) -> bool {
    let says_so = |body| memmem::find(body, b"does not exist").is_some();
    answer.status() == StatusCode::NOT_FOUND && answer.body().whole().is_some_and(says_so)
}

/// Call this when a request got no plan. If that is because too few workers list its adapter, this
/// asks the others. Returns whether planning again could help.
pub(super) async fn recheck_after_no_plan(context: &ShardContext, model: &str) -> bool {
    let is_ready = || {
        let snapshot = context.fleet.snapshot();
        snapshot
            .why_unready(snapshot.eligible_for(Some(model)))
            .is_none()
    };
    // The lists may have changed since the planner read them.
    if is_ready() {
        return true;
    }
    let checks = context.fleet.snapshot().check_workers_without(model);
    let mut pending: FuturesUnordered<_> = checks.iter().map(|done| done.cancelled()).collect();
    let until_ready = async { while !is_ready() && pending.next().await.is_some() {} };
    let _ = timeout(LOAD_WAIT_LIMIT, until_ready).await;
    !checks.is_empty()
}

/// Call this when a worker said that it lacks the model. Returns whether any worker lists it now.
/// The name may be a client's mistake, so the wait is only as long as a probe's.
pub(super) async fn recheck_after_refusal(context: &ShardContext, model: &str) -> bool {
    let checks = context.fleet.snapshot().check_all_workers(model);
    let all_done = join_all(checks.iter().map(|done| done.cancelled()));
    let _ = timeout(context.config.health.timeout, all_done).await;
    context.fleet.snapshot().is_listed(model)
}
