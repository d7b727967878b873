//! Finds the worker that stores a response whose id the proxy did not make.

use std::sync::Arc;

use hyper::{StatusCode, http::uri::PathAndQuery};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::{
    error::Error,
    fleet::WorkerView,
    generation::{LegSender, TimeLimit},
    routing::planner::no_workers,
};

/// Asks every candidate. If none has the response, this returns the first, which will then refuse
/// the request in vLLM's own words.
pub(crate) async fn find_worker(
    sender: LegSender<'_>,
    candidates: Vec<Arc<WorkerView>>,
    limit: TimeLimit,
) -> Result<Arc<WorkerView>, Error> {
    let input = sender.input.get_instead(target_of(
        sender.input.stored_response().unwrap_or_default(),
    )?);
    let answers = sender
        .with_input(&input)
        .send_to_each(&candidates, limit)
        .await;
    let found = answers.iter().position(|answer| {
        let status = answer.as_ref().map(|answer| answer.status());
        status.is_ok_and(|status| status == StatusCode::OK)
    });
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
    let target = format!(
        "/v1/responses/{}",
        utf8_percent_encode(id, NON_ALPHANUMERIC)
    );
    PathAndQuery::try_from(target)
        .map_err(|_| Error::BadRequest("the response's id does not fit in a URL".into()))
}
