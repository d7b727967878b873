//! Exports what dashboards and launch scripts read from vllm-router. All of it follows from our own
//! series or from the fleet, so a request pays nothing for it.

use std::{fmt::Write, sync::atomic::Ordering::Relaxed};

use clap::ValueEnum;
use metrics::{counter, gauge};

use crate::{
    body::Api,
    config::Config,
    error::Outcome,
    fleet::{HealthStatus, Snapshot, WorkerView},
    observe::series,
    role::Role,
};

/// Repeats some series of a scrape under vllm-router's names.
pub(super) fn aliases(scrape: &str) -> String {
    let ok = format!("outcome=\"{}\"", Outcome::Ok.label());
    let apis = Api::ALL.map(|api| format!("\"{}\"", api.path()));
    let all = |_: &str| true;
    let failed = |sample: &str| !sample.contains(&ok);
    let generating = |sample: &str| apis.iter().any(|api| sample.contains(api));

    let mut text = String::new();
    let mut repeat = |own: &str, theirs: &str, is_wanted: &dyn Fn(&str) -> bool| {
        for (before, after) in scrape.lines().filter_map(|line| line.split_once(own)) {
            if before.starts_with('#') || (before.is_empty() && is_wanted(after)) {
                let _ = writeln!(text, "{before}{theirs}{after}");
            }
        }
    };
    let (duration, exhausted) = (series::REQUEST_DURATION, series::RETRY_BUDGET_EXHAUSTED);
    repeat(series::REQUESTS, series::ROUTER_REQUESTS, &all);
    repeat(series::REQUESTS, series::ROUTER_REQUEST_ERRORS, &failed);
    repeat(duration, series::ROUTER_REQUEST_DURATION, &all);
    repeat(duration, series::ROUTER_GENERATE_DURATION, &generating);
    repeat(series::RETRIES, series::ROUTER_RETRIES, &all);
    repeat(exhausted, series::ROUTER_RETRIES_EXHAUSTED, &all);
    text
}

/// vllm-router counts each DP rank as a worker.
pub(super) fn record_fleet(snapshot: &Snapshot) {
    let slots = &snapshot.all_models.serving.slots;
    let loads = || slots.iter().map(|slot| slot.load.legs());
    gauge!(series::ROUTER_ACTIVE_WORKERS).set(slots.len() as f64);
    gauge!(series::ROUTER_MAX_LOAD).set(loads().max().unwrap_or(0));
    gauge!(series::ROUTER_MIN_LOAD).set(loads().min().unwrap_or(0));
}

pub(super) fn record_worker(view: &WorkerView, config: &Config) {
    let worker = &view.worker;
    let url = [("worker", worker.spec.endpoint.url())];
    let legs = worker.legs.load(Relaxed);
    let failures = worker.failures.load(Relaxed);
    gauge!(series::ROUTER_WORKER_HEALTH, &url).set(u8::from(view.health.passes_probes()));
    gauge!(series::ROUTER_WORKER_LOAD, &url).set(worker.requests());
    gauge!(series::ROUTER_RUNNING, &url).set(worker.open_legs());
    gauge!(series::ROUTER_BREAKER, &url).set(u8::from(view.health == HealthStatus::Ejected));
    counter!(series::ROUTER_PROCESSED, &url).absolute(legs);
    let with = |name, value: &str| [url[0].clone(), (name, value.to_owned())];
    if let Some(policy) = config.routing.policy(worker.spec.role).to_possible_value() {
        counter!(series::ROUTER_DECISIONS, &with("policy", policy.get_name())).absolute(legs);
    }
    let all_ranks = with("rank", "aggregate");
    match worker.spec.role {
        Role::Prefill => {
            counter!(series::PD_PREFILL_REQUESTS, &url).absolute(legs);
            counter!(series::PD_PREFILL_ERRORS, &url).absolute(failures);
            let backlog: u64 = worker.loads.iter().map(|load| load.own_backlog()).sum();
            gauge!(series::PD_PREFILL_TOKENS, &all_ranks).set(backlog as f64);
            gauge!(series::PD_PREFILL_OCCUPANCY, &all_ranks).set(worker.open_legs());
        }
        Role::Decode => {
            counter!(series::PD_DECODE_REQUESTS, &url).absolute(legs);
            counter!(series::PD_DECODE_ERRORS, &url).absolute(failures);
            gauge!(series::PD_ACTIVE_DECODE, &all_ranks).set(worker.open_legs());
        }
        Role::Regular => {}
    }
}
