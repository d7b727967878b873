//! Sends a request to every worker that answers its probes, as for a cache reset or a new adapter.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use hyper::StatusCode;

use super::{
    context::ShardContext,
    leg::{LegSender, MAX_FAN_OUT, TimeLimit},
    models::learn_models,
    relay::{Answer, AnswerBody},
    request::Effect,
};
use crate::{connector::AttemptId, error::Error, fleet::Member, planner::no_workers, respond};

/// Answers with the first refusal or failure if there is one, so a success means that all succeeded.
pub(super) async fn send(
    sender: LegSender<'_>,
    effect: Effect,
    id: AttemptId,
) -> Result<Answer, Error> {
    let context = sender.context;
    let snapshot = Arc::clone(&context.fleet.snapshot());
    let members = snapshot.members().iter();
    let members: Vec<_> = members
        .filter(|member| member.health.passes_probes())
        .cloned()
        .collect();
    let limit = TimeLimit::until_first_output(&context.config.deadlines, false);
    let results = sender.send_to_each(&members, id, limit).await;
    match effect {
        Effect::Nothing => {}
        // Even after a failure, since some workers may have taken an adapter that others refused.
        Effect::Models => relearn_models(context, &members).await,
        Effect::Caches | Effect::FlushedCaches => {
            let results = members.iter().zip(&results);
            for (member, _) in results.filter(|(_, result)| is_success(result)) {
                member.worker.forget_prefixes();
            }
        }
    }
    let worst = results.into_iter().min_by_key(is_success);
    let result = worst.unwrap_or_else(|| Err(no_workers()));
    if effect == Effect::FlushedCaches && is_success(&result) {
        let done = respond::text(StatusCode::OK, "Cache flushed on all servers");
        return Ok(done.map(AnswerBody::from));
    }
    result
}

fn is_success(result: &Result<Answer, Error>) -> bool {
    matches!(result, Ok(answer) if answer.status().is_success())
}

/// The next request may name an adapter that was just loaded, so this cannot wait for a probe.
async fn relearn_models(context: &ShardContext, members: &[Arc<Member>]) {
    let (fleet, checks) = (&context.fleet, &context.config.health);
    let learn = async |member: &Arc<Member>| {
        learn_models(fleet, &context.upstream, &member.worker, checks).await;
    };
    stream::iter(members)
        .for_each_concurrent(MAX_FAN_OUT, learn)
        .await;
    fleet.until_published().await;
}
