//! Serves the routes that add, remove and drain workers, with the same requests and answers as
//! vllm-router. An edit is answered only once routing reflects it.

use std::time::Duration;

use bytes::Bytes;
use hyper::{Response, StatusCode};
use serde::Deserialize;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::{routes::Edit, state::Server};
use crate::{
    config::{MAX_PARALLEL_SIZE, NamedWorker},
    endpoint::Endpoint,
    fleet::{AdminState, Refusal, WorkerSpec},
    respond,
    role::Role,
};

/// A description of a worker is far shorter. A longer body is not parsed, as that would copy it.
const MAX_BODY: usize = 64 << 10;
/// How long an edit waits for the control thread to publish it.
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(30);

/// vllm-router's other members (`model_id`, `priority`, `cost`, `labels`) are ignored.
#[derive(Default, Deserialize)]
struct NewWorker {
    url: String,
    worker_type: Option<Role>,
    bootstrap_port: Option<u16>,
    dp_size: Option<u16>,
}

/// `url` is the part of the path that names a worker, decoded.
pub(super) async fn apply(
    server: &Server,
    edit: Edit,
    url: &str,
    query: &str,
    body: &[u8],
) -> Response<Bytes> {
    let answer = match edit {
        Edit::Add => as_json(add(server, from_body(body)).await, "ADD_WORKER_FAILED"),
        Edit::AddByQuery => as_text(add(server, from_query(query)).await),
        Edit::Remove => as_json(
            remove(server, url).map(|()| format!("Worker {url} removed successfully")),
            "REMOVE_WORKER_FAILED",
        ),
        Edit::RemoveByQuery => {
            let removed = from_query(query)
                .and_then(|NewWorker { url, .. }| remove(server, &url).map(|()| url));
            as_text(removed.map(|url| format!("Successfully removed worker: {url}")))
        }
        Edit::Drain => set_admin_state(server, url, AdminState::Drained, "drained"),
        Edit::Undrain => set_admin_state(server, url, AdminState::Active, "undrained"),
    };
    if answer.status().is_success() && !server.fleet.is_published_within(PUBLISH_TIMEOUT).await {
        let error = "The change was made, but routing does not reflect it yet";
        return respond::json(
            StatusCode::SERVICE_UNAVAILABLE,
            &json!({"error": error, "code": "CHANGE_PENDING"}),
        );
    }
    answer
}

fn as_json(result: Result<String, String>, code: &str) -> Response<Bytes> {
    match result {
        Ok(message) => respond::json(
            StatusCode::OK,
            &json!({"success": true, "message": message}),
        ),
        Err(error) => respond::json(
            StatusCode::BAD_REQUEST,
            &json!({"error": error, "code": code}),
        ),
    }
}

fn as_text(result: Result<String, String>) -> Response<Bytes> {
    match result {
        Ok(message) => respond::text(StatusCode::OK, message),
        Err(error) => respond::text(StatusCode::BAD_REQUEST, error),
    }
}

pub(super) fn not_found(url: &str) -> Response<Bytes> {
    respond::json(
        StatusCode::NOT_FOUND,
        &json!({"error": format!("Worker {url} not found"), "code": "WORKER_NOT_FOUND"}),
    )
}

fn from_body(body: &[u8]) -> Result<NewWorker, String> {
    if body.len() > MAX_BODY {
        return Err(format!(
            "The body does not describe a worker: it is over {MAX_BODY} bytes"
        ));
    }
    serde_json::from_slice(body)
        .map_err(|error| format!("The body does not describe a worker: {error}"))
}

fn from_query(query: &str) -> Result<NewWorker, String> {
    let members = form_urlencoded::parse(query.as_bytes()).map(|(key, value)| {
        let value = value
            .parse::<u64>()
            .map_or_else(|_| json!(value), |number| json!(number));
        (key.into_owned(), value)
    });
    serde_json::from_value(members.collect())
        .map_err(|error| format!("The query does not describe a worker: {error}"))
}

/// Returns the name that the fleet knows a worker by. A rank after the URL, as `/workers`
/// lists it, is ignored.
pub(super) fn name_of(url: &str) -> Result<String, String> {
    let without_rank = url
        .rsplit_once('@')
        .filter(|(_, rank)| rank.parse::<u16>().is_ok())
        .map_or(url, |(url, _)| url);
    parse(without_rank).map(|endpoint| endpoint.to_string())
}

fn parse(url: &str) -> Result<Endpoint, String> {
    Endpoint::from_url(url).map_err(|problem| format!("The URL {problem}"))
}

/// Waits up to one probe timeout for the worker to get traffic, because scripts send requests next.
async fn add(server: &Server, worker: Result<NewWorker, String>) -> Result<String, String> {
    let NewWorker {
        url,
        worker_type,
        bootstrap_port,
        dp_size,
    } = worker?;
    let named = NamedWorker {
        role: worker_type.unwrap_or(Role::Regular),
        endpoint: parse(&url)?,
        bootstrap_port,
    };
    let mut spec = WorkerSpec::named(named, &server.config.workers);
    spec.dp_size = dp_size.unwrap_or(spec.dp_size);
    if spec.dp_size > MAX_PARALLEL_SIZE {
        return Err(format!("dp_size is over {MAX_PARALLEL_SIZE}"));
    }
    let worker = server.fleet.add(spec).map_err(|refusal| match refusal {
        Refusal::Exists => format!("Worker {url} already exists"),
        refusal => format!("Worker {url} cannot be added: {refusal}"),
    })?;
    let admitted = async {
        server.fleet.is_published_within(PUBLISH_TIMEOUT).await;
        while server
            .fleet
            .snapshot()
            .member(worker.id)
            .is_some_and(|member| !member.serving)
        {
            sleep(Duration::from_millis(10)).await;
        }
    };
    let _ = timeout(server.config.health.timeout, admitted).await;
    Ok(format!("Successfully added worker: {url}"))
}

/// Removing an unknown worker succeeds, so that a script can be run twice.
fn remove(server: &Server, url: &str) -> Result<(), String> {
    match server
        .fleet
        .set_admin_state(&name_of(url)?, AdminState::Leaving)
    {
        Ok(()) | Err(Refusal::Unknown) => Ok(()),
        Err(refusal) => Err(format!("Worker {url} cannot be removed: {refusal}")),
    }
}

fn set_admin_state(
    server: &Server,
    url: &str,
    admin_state: AdminState,
    done: &str,
) -> Response<Bytes> {
    match name_of(url)
        .ok()
        .and_then(|name| server.fleet.set_admin_state(&name, admin_state).ok())
    {
        Some(()) => as_json(Ok(format!("Worker {url} {done}")), ""),
        None => not_found(url),
    }
}
