//! Sends a request to every worker that answers its probes, as for a cache reset or a new adapter.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use hyper::StatusCode;
use serde_json::Value;

use crate::{
    error::Error,
    fleet::WorkerView,
    generation::{Answer, AnswerBody, LegSender, MAX_FAN_OUT, TimeLimit},
    request::{Effect, ShardContext, learn_models},
    respond,
    routing::planner::no_workers,
};

/// Answers with the first refusal or failure if there is one, so a success means that all succeeded.
pub(crate) async fn send(sender: LegSender<'_>, effect: Effect) -> Result<Answer, Error> {
    let context = sender.context;
    let snapshot = Arc::clone(&context.fleet.snapshot());
    let views = snapshot.views().iter();
    let views: Vec<_> = views
        .filter(|view| view.health.passes_probes())
        .cloned()
        .collect();
    let limit = TimeLimit::until_first_output(&context.config.deadlines, false);
    let results = sender.send_to_each(&views, limit).await;
    let completion = |result: &_| Completion::of(result, effect);
    match effect {
        Effect::Nothing => {}
        // Even after a failure, since some workers may have taken an adapter that others refused.
        Effect::Models => relearn_models(context, &views).await,
        Effect::Caches | Effect::FlushedCaches => {
            let results = views.iter().zip(&results);
            for (view, _) in results.filter(|(_, result)| completion(result) == Completion::Done) {
                context.router().forget_prefixes(&view.worker);
            }
        }
    }
    let worst = results.into_iter().min_by_key(completion);
    let result = worst.unwrap_or_else(|| Err(no_workers()));
    // The callers of `/flush_cache` read only the status.
    match (effect, completion(&result)) {
        (Effect::FlushedCaches, Completion::Done) => {
            let done = respond::text(StatusCode::OK, "Cache flushed on all servers");
            Ok(done.map(AnswerBody::from))
        }
        (Effect::FlushedCaches, Completion::CacheKept) => Err(Error::Unavailable(
            "a worker kept its cache, because requests still hold blocks".into(),
        )),
        _ => result,
    }
}

/// What one worker did with the request, from worst to best.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Completion {
    Failed,
    /// While blocks are held, vLLM answers a reset with 200 and `{"success": false}`.
    CacheKept,
    Done,
}

impl Completion {
    fn of(result: &Result<Answer, Error>, effect: Effect) -> Self {
        let body = match result {
            Ok(answer) if answer.status().is_success() => answer.body().whole().unwrap_or_default(),
            _ => return Self::Failed,
        };
        // Older releases answer with an empty body.
        let is_kept = matches!(effect, Effect::Caches | Effect::FlushedCaches)
            && serde_json::from_slice(body).is_ok_and(|body: Value| body["success"] == false);
        if is_kept { Self::CacheKept } else { Self::Done }
    }
}

/// The next request may name an adapter that was just loaded, so this cannot wait for a probe.
async fn relearn_models(context: &ShardContext, views: &[Arc<WorkerView>]) {
    let (fleet, checks) = (&context.fleet, &context.config.health);
    let learn = async |view: &Arc<WorkerView>| {
        learn_models(fleet, &context.upstream, &view.worker, checks).await;
    };
    stream::iter(views)
        .for_each_concurrent(MAX_FAN_OUT, learn)
        .await;
    fleet.snapshots.until_published().await;
}
