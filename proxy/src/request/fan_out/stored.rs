//! Finds the worker that stores a response whose id the proxy did not make.

use std::sync::Arc;

use hyper::http::uri::PathAndQuery;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::{
    error::Error,
    fleet::WorkerView,
    generation::{Answer, LegSender, TimeLimit},
    request::Input,
    routing::planner::no_workers,
};

/// Asks every candidate. If none has the response, this returns the first, which will then refuse
/// the request in vLLM's own words.
pub(crate) async fn find_worker(
    sender: LegSender<'_>,
    candidates: Vec<Arc<WorkerView>>,
    limit: TimeLimit,
) -> Result<Arc<WorkerView>, Error> {
    let target = target_of(sender.input.stored_response().unwrap_or_default())?;
    let input = &Input::get(target, sender.input.headers.clone());
    let sender = sender.with_input(input);
    let answers = sender.send_to_each(&candidates, limit).await;
    let has_it =
        |answer: &Result<Answer, _>| answer.as_ref().is_ok_and(|answer| answer.status() == 200);
    let found = answers.iter().position(has_it);
    match (found, answers.into_iter().find_map(Result::err)) {
        // The worker that failed may be the one that has it.
        (None, Some(error)) => Err(error),
        (found, _) => {
            let view = candidates.get(found.unwrap_or(0));
            view.cloned().ok_or_else(no_workers)
        }
    }
}

pub(crate) fn target_of(id: &str) -> Result<PathAndQuery, Error> {
    let id = utf8_percent_encode(id, NON_ALPHANUMERIC);
    PathAndQuery::try_from(format!("/v1/responses/{id}"))
        .map_err(|_| Error::BadRequest("the response's id does not fit in a URL".into()))
}
