//! The routes that describe the proxy and its workers, in vllm-router's shapes.

use hyper::StatusCode;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{Server, respond, routes::Probe, shard::Shard};
use crate::{
    fleet::{Member, Slot, Snapshot},
    handoff::Answer,
    role::Role,
};

const UNAVAILABLE: StatusCode = StatusCode::SERVICE_UNAVAILABLE;

pub(super) async fn probe(shard: &Shard, probe: Probe) -> Answer {
    let snapshot = shard.server.fleet.snapshot().clone();
    let unready = shard.server.unready_reason();
    match (probe, unready) {
        (Probe::Liveness, _) | (Probe::Health, None) => respond::text(StatusCode::OK, "OK"),
        (Probe::Readiness, unready) => readiness(&snapshot, unready),
        (Probe::HealthGenerate, None) => Box::pin(probe_a_pair(shard, &snapshot)).await,
        (_, Some(reason)) if shard.server.is_terminating() => respond::text(UNAVAILABLE, reason),
        (_, Some(_)) => {
            let [prefill, decode] =
                [Role::Prefill, Role::Decode].map(|role| snapshot.serving_count(role));
            let obstacle = snapshot
                .obstacle()
                .map(|text| format!(" ({text})"))
                .unwrap_or_default();
            let text = format!(
                "Waiting for discovered workers: {prefill} prefill, {decode} decode{obstacle}"
            );
            respond::text(UNAVAILABLE, text)
        }
    }
}

impl Server {
    pub fn unready_reason(&self) -> Option<String> {
        match self.is_terminating() {
            true => Some("shutting down".to_owned()),
            false => self.fleet.snapshot().unready_reason(),
        }
    }
}

fn readiness(snapshot: &Snapshot, unready: Option<String>) -> Answer {
    let counts = |role| json!({"healthy": snapshot.serving_count(role), "total": snapshot.with_role(role).count()});
    let mut body = json!({"status": "ready", "prefill": counts(Role::Prefill), "decode": counts(Role::Decode)});
    let Some(reason) = unready else {
        return respond::json(StatusCode::OK, &body);
    };
    (body["status"], body["reason"]) = ("not_ready".into(), reason.into());
    respond::json(UNAVAILABLE, &body)
}

async fn probe_a_pair(shard: &Shard, snapshot: &Snapshot) -> Answer {
    let prefill = snapshot.prefill.slots.first();
    let decode = prefill.and_then(|prefill| snapshot.partners_of(prefill)?.slots.first());
    let (Some(prefill), Some(decode)) = (prefill, decode) else {
        return respond::text(UNAVAILABLE, "No usable prefill/decode pair");
    };
    let checks = &shard.server.config.health;
    let passes = async |slot: &Slot| {
        let answer = timeout(
            checks.timeout,
            shard.handoff.upstream.get(slot.worker(), &checks.endpoint),
        );
        matches!(answer.await, Ok(Ok((StatusCode::OK, _))))
    };
    let (status, verdict) = match tokio::join!(passes(prefill), passes(decode)) {
        (true, true) => (StatusCode::OK, "passed"),
        _ => (UNAVAILABLE, "failed"),
    };
    let [prefill, decode] = [prefill, decode].map(|slot| slot.worker().spec.endpoint.url());
    respond::text(
        status,
        format!("Health generate {verdict} on selected pair: prefill={prefill}, decode={decode}"),
    )
}

/// One entry for each DP rank. Launchers wait on `stats`, so it counts only ranks that serve.
pub(super) fn workers(server: &Server) -> Answer {
    let snapshot = server.fleet.snapshot();
    let workers: Vec<Value> = snapshot
        .members
        .iter()
        .flat_map(|member| entries(member))
        .collect();
    let ranks = |role| {
        snapshot
            .any
            .slots
            .iter()
            .filter(|slot| slot.worker().spec.role == role)
            .count()
    };
    let stats = json!({"prefill_count": ranks(Role::Prefill), "decode_count": ranks(Role::Decode), "regular_count": 0});
    respond::json(
        StatusCode::OK,
        &json!({"total": workers.len(), "workers": workers, "stats": stats}),
    )
}

fn entries(member: &Member) -> impl Iterator<Item = Value> {
    let (spec, identity) = (&member.worker.spec, member.worker.identity());
    member.worker.loads().enumerate().map(move |(rank, load)| {
        let suffix = if spec.dp_size > 1 {
            format!("@{rank}")
        } else {
            String::new()
        };
        let mut entry = json!({
            "url": spec.endpoint.url() + &suffix,
            "model_id": identity.model.as_deref().unwrap_or("unknown"),
            "worker_type": spec.role.name(),
            "is_healthy": member.serving,
            "load": load,
            "connection_mode": "Http",
            "priority": 50,
            "cost": 1.0,
            "state": member.condition.name(),
            "vllm_version": identity.version.map(|version| version.to_string()),
            "transfer_mode": spec.moriio.mode.to_string(),
            "dp_size": spec.dp_size,
            "tp_size": spec.moriio.tp_size,
            "warnings": member.warnings,
        });
        if spec.role == Role::Prefill {
            entry["bootstrap_port"] = Value::Null;
        }
        entry
    })
}
