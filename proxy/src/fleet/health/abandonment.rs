//! Ejects a worker that clients keep giving up on.
//!
//! Clients usually leave long before any deadline of ours, so a hung engine never fails a leg. One
//! client that leaves proves nothing. But if several do, while the worker yields no token and
//! others of its kind yield some, the worker is the cause.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use foldhash::HashMap;
use tokio::time::Instant;

use super::verdicts;
use crate::{
    error::Fault,
    fleet::{Fleet, HealthStatus, Worker, worker::Silence},
};

/// How long a worker must stay silent after the first client has left.
const MIN_SILENCE: Duration = Duration::from_secs(1);
/// Only a client's patience can test such a worker, so each ejection in a row lasts twice as long.
const MAX_DOUBLINGS: u32 = 5;

/// Call this twice a second.
pub(crate) fn eject_abandoned(fleet: &Fleet) {
    let (snapshot, now) = (fleet.snapshot(), Instant::now());
    let mut last_outputs = HashMap::default();
    for view in snapshot.views() {
        let (worker, mut state) = (&view.worker, view.worker.state());
        if worker.take_output() {
            worker.abandoned.store(0, Relaxed);
            state.silence = Silence {
                last_output: Some(now),
                ..Silence::default()
            };
        }
        let latest: &mut Option<Instant> = last_outputs.entry(view.job()).or_default();
        *latest = state.silence.last_output.max(*latest);
    }
    for view in snapshot.views() {
        if let Some(doublings) = is_abandoned(fleet, &view.worker, last_outputs[&view.job()], now) {
            let breaker = &fleet.config().breaker;
            let extra = breaker.ejection * ((1 << doublings) - 1);
            let error = Fault::Abandoned.into();
            verdicts::update_health(fleet, &view.worker, Some(&error), |health| {
                health.eject(breaker, now + extra)
            });
        }
    }
}

/// If the worker is to be ejected, returns how often the ejection's length is to be doubled.
fn is_abandoned(
    fleet: &Fleet,
    worker: &Worker,
    peers_output: Option<Instant>,
    now: Instant,
) -> Option<u32> {
    let (breaker, clients) = (&fleet.config().breaker, worker.abandoned.load(Relaxed));
    if clients == 0 || breaker.disabled {
        return None;
    }
    let mut state = worker.state();
    let is_healthy = state.health.status == HealthStatus::Healthy;
    let silence = &mut state.silence;
    let since = *silence.since.get_or_insert(now);
    let is_enough = clients >= breaker.failure_threshold || silence.ejections > 0;
    let is_cause =
        is_healthy && is_enough && now >= since + MIN_SILENCE && peers_output >= Some(since);
    if is_cause || !is_healthy || (!is_enough && now > since + breaker.window) {
        worker.abandoned.store(0, Relaxed);
        silence.since = None;
    }
    is_cause.then(|| {
        silence.ejections += 1;
        MAX_DOUBLINGS.min(silence.ejections - 1)
    })
}
