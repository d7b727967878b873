//! Checks that a worker from a dead daemon's Lease is the process that the Lease described.
//!
//! vLLM does not say which role it has, but its metrics say when it started. A process that started
//! after the Lease's last renewal has taken over the address, and may have the other role.

use std::{sync::Arc, time::UNIX_EPOCH};

use hyper::http::uri::PathAndQuery;

use crate::{config::HealthChecks, fleet::Worker, upstream::Upstream};

/// The start time is derived from the host's boot time, which is known only to a second.
const TOLERANCE_SECS: f64 = 2.0;

/// A worker that gives no start time passes. One that is too new stays unconfirmed, and so expires.
pub(super) async fn check_age(upstream: &Upstream, worker: &Arc<Worker>, checks: &HealthChecks) {
    let Some(renewed) = worker.adopted_renewal() else {
        return;
    };
    let answer = upstream
        .get(worker, &PathAndQuery::from_static("/metrics"), checks)
        .await;
    let started = match answer.map_err(|error| error.fault) {
        Ok(text) => start_time(&String::from_utf8_lossy(&text)),
        Err(fault) if fault.is_final_answer() => None,
        Err(_) => return,
    };
    let renewed = renewed.duration_since(UNIX_EPOCH).unwrap_or_default();
    if started.is_none_or(|started| started <= renewed.as_secs_f64() + TOLERANCE_SECS) {
        worker.confirm_age();
    }
}

fn start_time(metrics: &str) -> Option<f64> {
    let mut lines = metrics.lines();
    lines.find_map(|line| {
        line.strip_prefix("process_start_time_seconds ")?
            .parse()
            .ok()
    })
}
