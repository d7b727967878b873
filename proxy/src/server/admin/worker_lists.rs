//! The routes that list workers, in vllm-router's shapes.

use bytes::Bytes;
use hyper::{Response, StatusCode};
use serde_json::{Map, Value, json};

use super::{groups, worker_api};
use crate::{
    fleet::{AdminState, Fleet, Snapshot, WorkerView, registry::drains},
    respond,
    role::Role,
    server::{Server, routes::Listing},
};

/// `url` is the part of the path that names a worker, decoded.
pub(crate) fn show(server: &Server, listing: Listing, url: &str) -> Response<Bytes> {
    let fleet = &server.fleet;
    let snapshot = fleet.snapshot();
    let views = snapshot.views().iter();
    let staying = views.filter(|view| view.admin_state != AdminState::Leaving);
    let all_ranks =
        staying.flat_map(|view| ranks(view).map(move |(url, load)| (view.role(), url, load)));
    let body = match listing {
        Listing::All => all(fleet, &snapshot),
        Listing::Groups => groups::list(fleet),
        Listing::One => match one(fleet, url) {
            Some(entry) => entry,
            None => return worker_api::not_found(url),
        },
        Listing::Urls => json!({"urls": all_ranks.map(|(_, url, _)| url).collect::<Value>()}),
        Listing::Loads if server.config().workers.disaggregated => {
            let loads: Map<_, _> = all_ranks
                .map(|(role, url, load)| (format!("{role}_{url}"), load.into()))
                .collect();
            json!({"loads": loads, "errors": []})
        }
        Listing::Loads => {
            json!({"workers": all_ranks.map(|(_, url, load)| json!({"worker": url, "load": load})).collect::<Value>()})
        }
    };
    respond::json(StatusCode::OK, &body)
}

/// Each DP rank's URL and load.
fn ranks(view: &WorkerView) -> impl Iterator<Item = (String, u32)> {
    let spec = &view.worker.spec;
    let ranks = (0..view.rank_count()).zip(&view.worker.loads);
    ranks.map(|(rank, load)| {
        let url = match spec.dp_size {
            1 => spec.endpoint.url(),
            _ => format!("{}@{rank}", spec.endpoint.url()),
        };
        (url, load.all_requests())
    })
}

/// Launchers wait on `stats`, so it counts only ranks that serve.
fn all(fleet: &Fleet, snapshot: &Snapshot) -> Value {
    let views = snapshot.views().iter();
    let workers: Vec<_> = views
        .flat_map(|view| ranks(view).map(|(url, load)| entry(fleet, snapshot, view, &url, load)))
        .collect();
    let slots = &snapshot.all_models.serving.slots;
    let count = |role| slots.iter().filter(|slot| slot.view.role() == role).count();
    let stats = json!({"prefill_count": count(Role::Prefill), "decode_count": count(Role::Decode), "regular_count": count(Role::Regular)});
    json!({"total": workers.len(), "workers": workers, "stats": stats})
}

/// A URL without a rank gets the load of all the worker's ranks.
fn one(fleet: &Fleet, url: &str) -> Option<Value> {
    let view = worker_api::find(fleet, url)?;
    let rank = ranks(&view).find(|(rank, _)| {
        rank == url || rank.split_once("://").is_some_and(|(_, rest)| rest == url)
    });
    let load = rank.map_or_else(|| view.worker.requests(), |(_, load)| load);
    Some(entry(fleet, &fleet.snapshot(), &view, url, load))
}

fn entry(fleet: &Fleet, snapshot: &Snapshot, view: &WorkerView, url: &str, load: u32) -> Value {
    let spec = &view.worker.spec;
    let mut entry = json!({
        "url": url,
        "model_id": view.info.model.as_deref().unwrap_or("unknown"),
        "models": view.info.models.names,
        "worker_type": spec.role.name(),
        "is_healthy": view.serving,
        "load": load,
        "connection_mode": "Http",
        "priority": 50,
        "cost": 1.0,
        "state": view.state(),
        "vllm_version": view.info.version,
        "transfer_mode": spec.mode().map(|mode| mode.to_string()),
        "dp_size": spec.dp_size,
        "tp_size": spec.moriio.as_ref().map(|moriio| moriio.tp_size),
        "warnings": view.warnings,
    });
    // A fleet that uses none of these gets the entries that it always had.
    if !spec.engine.is_default() {
        entry["engine"] = json!(spec.engine);
    }
    if view.group.is_counted || view.group.is_one_of_several {
        entry["group"] = json!(view.group.name);
    }
    let mut unpaired = snapshot.all_models.unpaired().iter();
    if let Some((_, obstacle)) = unpaired.find(|(other, _)| other.worker.id == view.worker.id) {
        entry["cannot_pair"] = obstacle.to_string().into();
    }
    if view.weight != 1.0 {
        entry["weight"] = groups::number(view.weight).into();
    }
    if view.is_draining() {
        entry["may_stop"] = drains::may_stop(fleet, &view.worker).into();
    }
    if spec.role == Role::Prefill {
        entry["bootstrap_port"] = spec.bootstrap_port.into();
    }
    entry
}
