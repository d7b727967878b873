//! Asks workers for their models, both for routing and to answer a client's `/v1/models`.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use bytes::Bytes;
use hyper::{Response, header::CONTENT_LENGTH};
use serde_json::{Value, json};

use crate::{
    config::HealthChecks,
    error::Error,
    fleet::{Fleet, Models, Worker},
    generation::{Answer, LegSender, TimeLimit},
    routing::planner::no_workers,
    scheduler::Tenant,
    stream::Content,
    upstream::Upstream,
};

/// This many workers are asked for each distinct list, so that one that is dying hides no model.
const WORKERS_PER_LIST: usize = 2;

/// Tells the fleet which models a worker serves. Returns false if asking again might get an answer.
pub(crate) async fn learn_models(
    fleet: &Fleet,
    upstream: &Upstream,
    worker: &Arc<Worker>,
    checks: &HealthChecks,
) -> bool {
    let answer = upstream.get_final(worker, "/v1/models", checks).await;
    if let Some((models, root, max_model_len)) = answer.as_deref().map(Models::read) {
        fleet.learn(worker, |info| {
            info.max_model_len = max_model_len;
            let root = info
                .launch
                .as_ref()
                .map(|launch| launch.root.clone())
                .or(root);
            // A sidecar leaves it to the gateway to match models.
            if !fleet.config().workers.chosen_by_gateway {
                (info.model, info.models, info.root) =
                    (models.names.first().cloned(), models, root);
            }
        });
    }
    answer.is_some()
}

/// Answers `/v1/models` in a fleet whose workers have different lists. Returns `None` if they all
/// have the same, so that any one of them can answer. The workers are asked although we know their
/// lists, because they must check the client's key.
pub(crate) async fn merge_lists(sender: LegSender<'_>) -> Result<Option<Answer>, Error> {
    let snapshot = Arc::clone(&sender.context.fleet.snapshot());
    // Launchers poll this route to learn when requests can be served.
    if let Some(reason) = snapshot.unready_reason() {
        return Err(Error::Unavailable(reason));
    }
    let mut workers_by_list = HashMap::<_, usize>::new();
    let serving = snapshot.views().iter().filter(|view| view.serving);
    let to_ask: Vec<_> = serving
        .filter(|view| {
            let list = &view.info.models.names;
            let count = workers_by_list.entry(list).or_default();
            *count += 1;
            *count <= WORKERS_PER_LIST
        })
        .cloned()
        .collect();
    if workers_by_list.len() < 2 {
        return Ok(None);
    }

    let limit = TimeLimit::until_first_output(&sender.context.config.deadlines, false);
    let answers = sender.send_to_each(&to_ask, limit).await;
    let is_list = |answer: &&Answer| answer.status().is_success();
    let lists = answers.iter().flatten().filter(is_list);
    let lists: Vec<Value> = lists
        .filter_map(|answer| serde_json::from_slice(answer.body().whole()?).ok())
        .collect();
    let mut seen = HashSet::new();
    let models = lists.iter().filter_map(|list| list["data"].as_array());
    let usable: Vec<_> = models
        .flatten()
        .filter(|model| {
            let name = model["id"].as_str();
            seen.insert(name) && snapshot.why_unready(snapshot.eligible_for(name)).is_none()
        })
        .collect();

    let best = answers
        .into_iter()
        .min_by_key(|answer| !answer.as_ref().is_ok_and(|answer| is_list(&answer)));
    let mut answer = best.unwrap_or_else(|| Err(no_workers()))?;
    if !lists.is_empty() {
        let merged = json!({"object": "list", "data": usable});
        answer.headers_mut().remove(CONTENT_LENGTH);
        *answer.body_mut() = Bytes::from(merged.to_string()).into();
    }
    Ok(Some(answer))
}

/// Leaves only the tenant's models in a list.
pub(super) fn hide_others(tenant: &Tenant, answer: &mut Response<Content>) {
    if tenant.is_limited_to_some_models()
        && let Content::Whole(json) = answer.body_mut()
        && let Ok(mut list) = serde_json::from_slice::<Value>(json)
        && let Some(Value::Array(models)) = list.get_mut("data")
    {
        models.retain(|model| tenant.may_use(model["id"].as_str()));
        *json = list.to_string().into();
        answer.headers_mut().remove(CONTENT_LENGTH);
    }
}
