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
    worker_api::{failure, find, name_of, not_found, parse, success},
};
use crate::{
    cluster::settings::Setting,
    config::{MAX_PARALLEL_SIZE, NamedWorker, Nodes},
    fleet::{AdminState, EditRefusal, Fleet, WorkerSpec, WorkerView, registry::membership},
    net::Endpoint,
    respond,
    role::Role,
    server::{Server, routes::AdminRoute},
};

/// A description of a worker is far shorter. A longer body is not parsed, as that would copy it.
const MAX_BODY: usize = 64 << 10;
/// How long an edit waits for the control thread to publish it.
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(30);

/// vllm-router's other members (`model_id`, `priority`, `cost`, `labels`) are ignored.
#[derive(Deserialize)]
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
    #[serde(default, deserialize_with = "present")]
    nodes: Option<Option<Nodes>>,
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
        let nodes = self.nodes.map(|nodes| Setting::Nodes {
            worker: worker.to_owned(),
            nodes,
        });
        let settings = group.into_iter().chain(weight).chain(nodes);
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
    let fleet = &server.fleet;
    let answer = match edit {
        AdminRoute::Add => as_json(
            add(server, from_body(body, "a worker")).await,
            "ADD_WORKER_FAILED",
        ),
        AdminRoute::AddByQuery => as_text(add(server, from_query(query)).await),
        AdminRoute::Remove => as_json(
            remove(fleet, url).map(|()| format!("Worker {url} removed successfully")),
            "REMOVE_WORKER_FAILED",
        ),
        AdminRoute::RemoveByQuery => as_text(from_query(query).and_then(|worker| {
            remove(fleet, &worker.url)?;
            Ok(format!("Successfully removed worker: {}", worker.url))
        })),
        AdminRoute::Drain => drains::drain(server, url, query),
        AdminRoute::Undrain => drains::undrain(fleet, url),
        AdminRoute::Change => match (
            from_body::<WorkerChange>(body, "a change"),
            find(fleet, url),
        ) {
            // An instance's nodes may be named before it registers.
            (Ok(new), None) if new.nodes.is_none() => not_found(url),
            (new, view) => as_json(
                new.and_then(|new| change(fleet, url, view.as_deref(), new)),
                "CHANGE_WORKER_FAILED",
            ),
        },
        AdminRoute::WeighGroups => as_json(
            from_body(body, "the groups' weights").and_then(|new| groups::weigh(fleet, new, query)),
            "SET_WEIGHTS_FAILED",
        ),
    };
    let pending = &fleet.snapshots.pending;
    if answer.status().is_success() && !pending.until_published(PUBLISH_TIMEOUT).await {
        let error = "The change was made, but routing does not reflect it yet";
        return failure(StatusCode::SERVICE_UNAVAILABLE, error, "CHANGE_PENDING");
    }
    if answer.status().is_success()
        && let Err(error) = server.save_state().await
    {
        let error = format!("The change was made, but a crash would undo it: {error:#}");
        return failure(StatusCode::SERVICE_UNAVAILABLE, &error, "CHANGE_NOT_SAVED");
    }
    answer
}

fn as_json(result: Result<String, String>, code: &str) -> Response<Bytes> {
    match result {
        Ok(message) => success(&message),
        Err(error) => failure(StatusCode::BAD_REQUEST, &error, code),
    }
}

fn as_text(result: Result<String, String>) -> Response<Bytes> {
    match result {
        Ok(message) => respond::text(StatusCode::OK, message),
        Err(error) => respond::text(StatusCode::BAD_REQUEST, error),
    }
}

fn from_body<T: DeserializeOwned>(body: &[u8], what: &str) -> Result<T, String> {
    let parsed = if body.len() > MAX_BODY {
        Err(format!("it is over {MAX_BODY} bytes"))
    } else {
        serde_json::from_slice(body).map_err(|error| error.to_string())
    };
    parsed.map_err(|problem| format!("The body does not describe {what}: {problem}"))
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
async fn add(server: &Server, new: Result<NewWorker, String>) -> Result<String, String> {
    let (fleet, new) = (&server.fleet, new?);
    let url = new.url;
    let named = NamedWorker {
        role: new.worker_type.unwrap_or(Role::Regular),
        endpoint: parse(&url, server.config().access.worker_tls)?,
        bootstrap_port: new.bootstrap_port,
    };
    let mut spec = WorkerSpec::named(named, &server.config().workers);
    spec.dp_size = new.dp_size.unwrap_or(spec.dp_size);
    if spec.dp_size > MAX_PARALLEL_SIZE {
        return Err(format!("dp_size is over {MAX_PARALLEL_SIZE}"));
    }
    // What was set for an earlier worker at this address is cleared.
    let change = WorkerChange {
        group: Some(new.group),
        weight: Some(new.weight),
        nodes: None,
    };
    let settings = change
        .settings_for(&spec.endpoint.to_string())
        .map_err(|problem| format!("Worker {url} cannot be added: {problem}"))?;
    let worker =
        membership::add_worker(fleet, spec, settings).map_err(|refusal| match refusal {
            EditRefusal::Exists => format!("Worker {url} already exists"),
            refusal => format!("Worker {url} cannot be added: {refusal}"),
        })?;
    let admitted = async {
        let pending = &fleet.snapshots.pending;
        pending.until_published(PUBLISH_TIMEOUT).await;
        let is_waiting = |view: &Arc<WorkerView>| view.worker.name == worker.name && !view.serving;
        // It goes by name, as a worker of another engine than expected joins anew.
        while fleet.snapshot().views().iter().any(is_waiting) {
            sleep(Duration::from_millis(10)).await;
        }
    };
    let _ = timeout(server.config().health.timeout, admitted).await;
    Ok(format!("Successfully added worker: {url}"))
}

/// Removing an unknown worker succeeds, so that a script can be run twice.
fn remove(fleet: &Fleet, url: &str) -> Result<(), String> {
    let name = name_of(url)?;
    match fleet.registry.set_admin_state(&name, AdminState::Leaving) {
        Ok(()) | Err(EditRefusal::Unknown) => Ok(()),
        Err(refusal) => Err(format!("Worker {url} cannot be removed: {refusal}")),
    }
}

fn change(
    fleet: &Fleet,
    url: &str,
    view: Option<&WorkerView>,
    change: WorkerChange,
) -> Result<String, String> {
    let (name, spec) = (name_of(url)?, view.map(|view| &view.worker.spec));
    let refuse = |problem| format!("Worker {name} cannot be changed: {problem}");
    if change.group.is_some() && spec.is_some_and(|spec| spec.group.is_some()) {
        return Err(refuse("its pod's label names its group"));
    }
    if change.nodes.is_some() {
        check_takes_nodes(fleet, &parse(&name, false)?, spec).map_err(refuse)?;
    }
    let settings = change.settings_for(&name).map_err(refuse)?;
    settings
        .iter()
        .try_for_each(|setting| fleet.settings.check_is_not_stated(setting))
        .map_err(refuse)?;
    for setting in settings {
        fleet.settings.change(setting).map_err(refuse)?;
    }
    Ok(format!("Worker {name} changed"))
}

fn check_takes_nodes(
    fleet: &Fleet,
    server: &Endpoint,
    spec: Option<&WorkerSpec>,
) -> Result<(), &'static str> {
    let (flags, moriio) = (
        &fleet.config().workers,
        spec.and_then(|spec| spec.moriio.as_ref()),
    );
    if !flags.uses_moriio() {
        Err("only MoRI-IO instances have nodes")
    } else if moriio.is_some_and(|moriio| moriio.first_rank > 0) {
        Err("it is not the first node of its instance")
    } else if flags
        .nodes_of(server, moriio.map_or(&server.host, |moriio| &moriio.host))
        .is_some()
    {
        Err("--moriio-nodes names its nodes")
    } else {
        Ok(())
    }
}
