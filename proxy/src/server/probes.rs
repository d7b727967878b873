//! The routes that say whether the proxy can serve, in vllm-router's shapes.

use bytes::Bytes;
use futures_util::future::join_all;
use hyper::{Response, StatusCode};
use serde_json::json;

use super::{Server, Shard, routes::Probe};
use crate::{
    fleet::{EligibleSlots, pairing::stale_pairs},
    respond,
    role::Role,
};

const UNAVAILABLE: StatusCode = StatusCode::SERVICE_UNAVAILABLE;

pub(super) async fn answer(shard: &Shard, probe: Probe, names_workers: bool) -> Response<Bytes> {
    let server = &shard.server;
    let snapshot = server.fleet.snapshot().clone();
    let fleet = &snapshot.all_models;
    let discovers = server.config().workers.vllm_discovery_address.is_some();
    match (probe, server.unready_reason()) {
        (Probe::Health, None) if !discovers && snapshot.views().iter().all(|view| view.serving) => {
            respond::text(StatusCode::OK, "All servers healthy")
        }
        (Probe::Liveness, _) | (Probe::Health, None) => respond::text(StatusCode::OK, "OK"),
        (Probe::Readiness, unready) => readiness(server, fleet, unready),
        (Probe::HealthGenerate, None) => Box::pin(probe_a_pair(shard, fleet, names_workers)).await,
        (_, Some(reason)) if server.is_terminating() || !discovers => {
            respond::text(UNAVAILABLE, reason)
        }
        (_, Some(_)) => {
            let prefill = fleet.serving_count(Role::Prefill);
            let decode = fleet.serving_count(Role::Decode);
            let problem = fleet.pairing_problem();
            let obstacle = problem.map_or(String::new(), |text| format!(" ({text})"));
            let text = format!(
                "Waiting for discovered workers: {prefill} prefill, {decode} decode{obstacle}"
            );
            respond::text(UNAVAILABLE, text)
        }
    }
}

fn readiness(server: &Server, fleet: &EligibleSlots, unready: Option<String>) -> Response<Bytes> {
    let counts = |role| json!({"healthy": fleet.serving_count(role), "total": fleet.with_role(role).count()});
    let mut body = if server.config().workers.disaggregated {
        json!({"status": "ready", "prefill": counts(Role::Prefill), "decode": counts(Role::Decode)})
    } else {
        json!({"status": "ready", "healthy_workers": fleet.serving_count(Role::Regular), "total_workers": fleet.views.len()})
    };
    let mut warnings = Vec::new();
    if fleet.views.iter().any(|view| view.stale_peers > 0) {
        warnings.push(stale_pairs::PROBLEM);
    }
    if server.fleet.registry.refused_registration().is_some() {
        warnings.push("a registration was refused: add the worker's network to --discovery-allow");
    }
    if !warnings.is_empty() {
        body["warnings"] = warnings.into();
    }
    let Some(reason) = unready else {
        return respond::json(StatusCode::OK, &body);
    };
    body["status"] = "not_ready".into();
    body["reason"] = reason.into();
    respond::json(UNAVAILABLE, &body)
}

/// Without disaggregation, the pair is one worker.
async fn probe_a_pair(
    shard: &Shard,
    fleet: &EligibleSlots,
    names_workers: bool,
) -> Response<Bytes> {
    let prefill = fleet.prefill.slots.first();
    let last = prefill.map_or(Some(&fleet.standalone), |prefill| {
        fleet.partners_of(prefill)
    });
    let workers: Vec<_> = prefill
        .into_iter()
        .chain(last.and_then(|set| set.slots.first()))
        .map(|slot| slot.worker())
        .collect();
    let (upstream, health) = (&shard.context().upstream, &shard.server.config().health);
    let probes = workers.iter().map(|one| upstream.can_generate(one, health));
    if workers.is_empty() || join_all(probes).await.contains(&false) {
        return respond::text(UNAVAILABLE, "Health generate failed");
    }
    if !names_workers {
        return respond::text(StatusCode::OK, "Health generate passed");
    }
    let names: Vec<_> = workers
        .iter()
        .map(|worker| format!("{}={}", worker.spec.role, worker.spec.endpoint.url()))
        .collect();
    let pair = names.join(", ");
    let text = format!("Health generate passed on selected pair: {pair}");
    respond::text(StatusCode::OK, text)
}
