//! The routes that say whether the proxy can serve, in vllm-router's shapes.

use bytes::Bytes;
use futures_util::future::join_all;
use hyper::{Response, StatusCode};
use serde_json::json;

use super::{routes::Probe, shard::Shard, state::Server};
use crate::{
    fleet::{EligibleSlots, pairing::stale_pairs},
    respond,
    role::Role,
};

const UNAVAILABLE: StatusCode = StatusCode::SERVICE_UNAVAILABLE;

pub(super) async fn answer(shard: &Shard, probe: Probe, names_workers: bool) -> Response<Bytes> {
    let server = &shard.server;
    let snapshot = server.fleet.snapshot().clone();
    let discovers = server.config.workers.vllm_discovery_address.is_some();
    match (probe, server.unready_reason()) {
        (Probe::Health, None) if !discovers && snapshot.views().iter().all(|view| view.serving) => {
            respond::text(StatusCode::OK, "All servers healthy")
        }
        (Probe::Liveness, _) | (Probe::Health, None) => respond::text(StatusCode::OK, "OK"),
        (Probe::Readiness, unready) => readiness(server, &snapshot.all_models, unready),
        (Probe::HealthGenerate, None) => {
            Box::pin(probe_a_pair(shard, &snapshot.all_models, names_workers)).await
        }
        (_, Some(reason)) if server.is_terminating() || !discovers => {
            respond::text(UNAVAILABLE, reason)
        }
        (_, Some(_)) => {
            let [prefill, decode] =
                [Role::Prefill, Role::Decode].map(|role| snapshot.all_models.serving_count(role));
            let obstacle = snapshot
                .all_models
                .pairing_problem()
                .map(|text| format!(" ({text})"))
                .unwrap_or_default();
            let text = format!(
                "Waiting for discovered workers: {prefill} prefill, {decode} decode{obstacle}"
            );
            respond::text(UNAVAILABLE, text)
        }
    }
}

fn readiness(server: &Server, fleet: &EligibleSlots, unready: Option<String>) -> Response<Bytes> {
    let counts = |role| json!({"healthy": fleet.serving_count(role), "total": fleet.with_role(role).count()});
    let mut body = if server.config.workers.disaggregated {
        json!({"status": "ready", "prefill": counts(Role::Prefill), "decode": counts(Role::Decode)})
    } else {
        json!({"status": "ready", "healthy_workers": fleet.serving_count(Role::Regular), "total_workers": fleet.views.len()})
    };
    let has_stale_pair = fleet.views.iter().any(|view| view.stale_peers > 0);
    let refused = server.fleet.registry.refused_registration();
    let warnings = [
        has_stale_pair.then_some(stale_pairs::PROBLEM),
        refused.and(Some(
            "a registration was refused: add the worker's network to --discovery-allow",
        )),
    ];
    if warnings.iter().any(Option::is_some) {
        body["warnings"] = warnings.into_iter().flatten().collect();
    }
    let Some(reason) = unready else {
        return respond::json(StatusCode::OK, &body);
    };
    (body["status"], body["reason"]) = ("not_ready".into(), reason.into());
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
    let probes = workers.iter().map(|worker| {
        shard
            .context
            .upstream
            .can_generate(worker, &shard.server.config.health)
    });
    let (status, verdict) = if !workers.is_empty() && !join_all(probes).await.contains(&false) {
        (StatusCode::OK, "passed")
    } else {
        (UNAVAILABLE, "failed")
    };
    if status != StatusCode::OK || !names_workers {
        return respond::text(status, format!("Health generate {verdict}"));
    }
    let names: Vec<_> = workers
        .iter()
        .map(|worker| format!("{}={}", worker.spec.role, worker.spec.endpoint.url()))
        .collect();
    respond::text(
        status,
        format!(
            "Health generate {verdict} on selected pair: {}",
            names.join(", ")
        ),
    )
}
