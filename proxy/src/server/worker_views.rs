//! The routes that list workers, in vllm-router's shapes.

use bytes::Bytes;
use hyper::{Response, StatusCode};
use serde_json::{Map, Value, json};

use super::{groups, routes::View, state::Server, worker_api};
use crate::{
    fleet::{AdminState, Fleet, Member, Snapshot},
    respond,
    role::Role,
};

/// `url` is the part of the path that names a worker, decoded.
pub(super) fn show(server: &Server, view: View, url: &str) -> Response<Bytes> {
    let snapshot = server.fleet.snapshot();
    let staying = snapshot
        .members()
        .iter()
        .filter(|member| member.admin_state != AdminState::Leaving);
    let all_ranks = staying.flat_map(|member| {
        ranks(member).map(move |(url, load)| (member.worker.spec.role, url, load))
    });
    let body = match view {
        View::All => all(&server.fleet, &snapshot),
        View::Groups => groups::list(server),
        View::One => match one(server, url) {
            Some(entry) => entry,
            None => return worker_api::not_found(url),
        },
        View::Urls => json!({"urls": all_ranks.map(|(_, url, _)| url).collect::<Value>()}),
        View::Loads if server.config.workers.disaggregated => {
            let loads: Map<_, _> = all_ranks
                .map(|(role, url, load)| (format!("{role}_{url}"), load.into()))
                .collect();
            json!({"loads": loads, "errors": []})
        }
        View::Loads => {
            json!({"workers": all_ranks.map(|(_, url, load)| json!({"worker": url, "load": load})).collect::<Value>()})
        }
    };
    respond::json(StatusCode::OK, &body)
}

/// Each DP rank's URL and load.
fn ranks(member: &Member) -> impl Iterator<Item = (String, u32)> {
    let spec = &member.worker.spec;
    member
        .worker
        .loads
        .iter()
        .take(member.rank_count().into())
        .map(|load| load.all_requests())
        .enumerate()
        .map(|(rank, load)| match spec.dp_size {
            1 => (spec.endpoint.url(), load),
            _ => (format!("{}@{rank}", spec.endpoint.url()), load),
        })
}

/// Launchers wait on `stats`, so it counts only ranks that serve.
fn all(fleet: &Fleet, snapshot: &Snapshot) -> Value {
    let members = snapshot.members().iter();
    let workers: Vec<_> = members
        .flat_map(|member| {
            ranks(member).map(|(url, load)| entry(fleet, snapshot, member, &url, load))
        })
        .collect();
    let count = |role| {
        snapshot
            .all_models
            .serving
            .slots
            .iter()
            .filter(|slot| slot.worker().spec.role == role)
            .count()
    };
    let stats = json!({"prefill_count": count(Role::Prefill), "decode_count": count(Role::Decode), "regular_count": count(Role::Regular)});
    json!({"total": workers.len(), "workers": workers, "stats": stats})
}

/// A URL without a rank gets the load of all the worker's ranks.
fn one(server: &Server, url: &str) -> Option<Value> {
    let member = worker_api::find(server, url)?;
    let rank = ranks(&member).find(|(rank, _)| {
        rank == url || rank.split_once("://").is_some_and(|(_, rest)| rest == url)
    });
    let load = rank.map_or_else(|| member.worker.requests(), |(_, load)| load);
    Some(entry(
        &server.fleet,
        &server.fleet.snapshot(),
        &member,
        url,
        load,
    ))
}

fn entry(fleet: &Fleet, snapshot: &Snapshot, member: &Member, url: &str, load: u32) -> Value {
    let spec = &member.worker.spec;
    let mut entry = json!({
        "url": url,
        "model_id": member.info.model.as_deref().unwrap_or("unknown"),
        "models": member.info.models.names,
        "worker_type": spec.role.name(),
        "is_healthy": member.serving,
        "load": load,
        "connection_mode": "Http",
        "priority": 50,
        "cost": 1.0,
        "state": member.state(),
        "vllm_version": member.info.version,
        "transfer_mode": spec.mode().map(|mode| mode.to_string()),
        "dp_size": spec.dp_size,
        "tp_size": spec.moriio.as_ref().map(|moriio| moriio.tp_size),
        "warnings": member.warnings,
    });
    // A fleet that uses none of these gets the entries that it always had.
    if member.group.is_counted || member.group.is_one_of_several {
        entry["group"] = json!(member.group.name);
    }
    let mut unpaired = snapshot.all_models.unpaired().iter();
    if let Some((_, obstacle)) = unpaired.find(|(other, _)| other.worker.id == member.worker.id) {
        entry["cannot_pair"] = obstacle.to_string().into();
    }
    if member.weight != 1.0 {
        entry["weight"] = groups::number(member.weight).into();
    }
    if member.admin_state != AdminState::Active {
        entry["may_stop"] = fleet.may_stop(&member.worker).into();
    }
    if spec.role == Role::Prefill {
        entry["bootstrap_port"] = spec.bootstrap_port.into();
    }
    entry
}
