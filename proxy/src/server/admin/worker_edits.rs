//! Serves the routes that add, change and remove workers, with the same requests and answers as
//! vllm-router. An edit is answered only once routing reflects it.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use hyper::{Response, StatusCode};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::{Number, json};
use tokio::time::{sleep, timeout};

use super::{
    drains, groups,
    worker_api::{as_json, find, name_of, not_found, parse},
};
use crate::{
    cluster::settings::Setting,
    config::{MAX_PARALLEL_SIZE, NamedWorker},
    fleet::{AdminState, EditRefusal, WorkerSpec, WorkerView, registry::membership},
    respond,
    role::Role,
    server::{routes::AdminRoute, state::Server},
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
    group: Option<Arc<str>>,
    weight: Option<f32>,
}

/// A member that is absent changes nothing, and one that is null clears its setting.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WorkerChange {
    #[serde(default, deserialize_with = "present")]
    group: Option<Option<Arc<str>>>,
    #[serde(default, deserialize_with = "present")]
    weight: Option<Option<f32>>,
}

fn present<'a, T: Deserialize<'a>, D: Deserializer<'a>>(from: D) -> Result<Option<T>, D::Error> {
    T::deserialize(from).map(Some)
}

impl WorkerChange {
    /// Fails unless all of the settings are valid.
    fn settings_for(self, worker: &str) -> Result<Vec<Setting>, &'static str> {
        let group = self.group.map(|name| Setting::Group {
            worker: worker.to_owned(),
            name,
        });
        let weight = self.weight.map(|weight| Setting::Weight {
            worker: worker.to_owned(),
            weight,
        });
        let settings = group.into_iter().chain(weight);
        settings
            .map(|setting| setting.check().map(|()| setting))
            .collect()
    }
}

/// `url` is the part of the path that names a worker, decoded.
pub(crate) async fn apply(
    server: &Server,
    edit: AdminRoute,
    url: &str,
    query: &str,
    body: &[u8],
) -> Response<Bytes> {
    let answer = match edit {
        AdminRoute::Add => as_json(
            add(server, from_body(body, "a worker")).await,
            "ADD_WORKER_FAILED",
        ),
        AdminRoute::AddByQuery => as_text(add(server, from_query(query)).await),
        AdminRoute::Remove => as_json(
            remove(server, url).map(|()| format!("Worker {url} removed successfully")),
            "REMOVE_WORKER_FAILED",
        ),
        AdminRoute::RemoveByQuery => {
            let removed = from_query(query)
                .and_then(|NewWorker { url, .. }| remove(server, &url).map(|()| url));
            as_text(removed.map(|url| format!("Successfully removed worker: {url}")))
        }
        AdminRoute::Drain => drains::drain(server, url, query),
        AdminRoute::Undrain => drains::undrain(server, url),
        AdminRoute::Change => match find(server, url) {
            Some(view) => as_json(change(server, &view, body), "CHANGE_WORKER_FAILED"),
            None => not_found(url),
        },
        AdminRoute::WeighGroups => {
            let weights = from_body(body, "the groups' weights");
            as_json(
                weights.and_then(|weights| groups::weigh(server, weights)),
                "SET_WEIGHTS_FAILED",
            )
        }
    };
    if answer.status().is_success()
        && !server
            .fleet
            .snapshots
            .is_published_within(PUBLISH_TIMEOUT)
            .await
    {
        let error = "The change was made, but routing does not reflect it yet";
        return respond::json(
            StatusCode::SERVICE_UNAVAILABLE,
            &json!({"error": error, "code": "CHANGE_PENDING"}),
        );
    }
    answer
}

fn as_text(result: Result<String, String>) -> Response<Bytes> {
    match result {
        Ok(message) => respond::text(StatusCode::OK, message),
        Err(error) => respond::text(StatusCode::BAD_REQUEST, error),
    }
}

fn from_body<T: DeserializeOwned>(body: &[u8], what: &str) -> Result<T, String> {
    if body.len() > MAX_BODY {
        return Err(format!(
            "The body does not describe {what}: it is over {MAX_BODY} bytes"
        ));
    }
    serde_json::from_slice(body)
        .map_err(|error| format!("The body does not describe {what}: {error}"))
}

fn from_query(query: &str) -> Result<NewWorker, String> {
    let members = form_urlencoded::parse(query.as_bytes()).map(|(key, value)| {
        let number = value.parse::<Number>().ok().filter(|_| key != "group");
        let value = number.map_or_else(|| json!(value), |number| json!(number));
        (key.into_owned(), value)
    });
    serde_json::from_value(members.collect())
        .map_err(|error| format!("The query does not describe a worker: {error}"))
}

/// Waits up to one probe timeout for the worker to get traffic, because scripts send requests next.
async fn add(server: &Server, worker: Result<NewWorker, String>) -> Result<String, String> {
    let NewWorker {
        url,
        worker_type,
        bootstrap_port,
        dp_size,
        group,
        weight,
    } = worker?;
    let named = NamedWorker {
        role: worker_type.unwrap_or(Role::Regular),
        endpoint: parse(&url, server.config.access.worker_tls)?,
        bootstrap_port,
    };
    let mut spec = WorkerSpec::named(named, &server.config.workers);
    spec.dp_size = dp_size.unwrap_or(spec.dp_size);
    if spec.dp_size > MAX_PARALLEL_SIZE {
        return Err(format!("dp_size is over {MAX_PARALLEL_SIZE}"));
    }
    // What was set for an earlier worker at this address is cleared.
    let settings = WorkerChange {
        group: Some(group),
        weight: Some(weight),
    }
    .settings_for(&spec.endpoint.to_string());
    let settings =
        settings.map_err(|problem| format!("Worker {url} cannot be added: {problem}"))?;
    let worker =
        membership::add_worker(&server.fleet, spec, settings).map_err(|refusal| match refusal {
            EditRefusal::Exists => format!("Worker {url} already exists"),
            refusal => format!("Worker {url} cannot be added: {refusal}"),
        })?;
    let admitted = async {
        server
            .fleet
            .snapshots
            .is_published_within(PUBLISH_TIMEOUT)
            .await;
        while server
            .fleet
            .snapshot()
            .view(worker.id)
            .is_some_and(|view| !view.serving)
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
        .registry
        .set_admin_state(&name_of(url)?, AdminState::Leaving)
    {
        Ok(()) | Err(EditRefusal::Unknown) => Ok(()),
        Err(refusal) => Err(format!("Worker {url} cannot be removed: {refusal}")),
    }
}

fn change(server: &Server, view: &WorkerView, body: &[u8]) -> Result<String, String> {
    let (worker, change): (_, WorkerChange) = (&view.worker, from_body(body, "a change")?);
    let refuse = |problem| format!("Worker {} cannot be changed: {problem}", worker.name);
    if change.group.is_some() && worker.spec.group.is_some() {
        return Err(refuse("its pod's label names its group"));
    }
    for setting in change.settings_for(&worker.name).map_err(refuse)? {
        server.fleet.settings.change(setting).map_err(refuse)?;
    }
    Ok(format!("Worker {} changed", worker.name))
}
