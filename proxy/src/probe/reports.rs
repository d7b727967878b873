//! Reads each worker's load now and then. That shows the traffic that it has from elsewhere,
//! and a restart that was too quick for the probes.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use super::{Prober, adoption};
use crate::{
    engine::{self, Reading},
    fleet::{
        AdminState, MoriioMode, Worker, find_sequence_limits, health::restarts, record_load_reports,
    },
    role::Role,
    util::NEVER,
};

/// The least time between two readings, however many legs fail.
const MIN_PAUSE: Duration = Duration::from_millis(250);
/// A large worker's metrics take half a megabyte, so a daemon with many reads each less often.
const BYTES_PER_SECOND: f64 = 32e6;

/// Does nothing for another daemon's worker, whose load that daemon reports.
pub(super) async fn follow(prober: &Prober, worker: &Arc<Worker>) {
    let fleet = &prober.fleet;
    if worker.is_remote() {
        return;
    }
    // The planner must know whether a READ decode worker has a prefix cache to warm.
    let is_needed =
        (worker.spec.role, worker.spec.mode()) == (Role::Decode, Some(MoriioMode::Read));
    let routing = &fleet.config().routing;
    let interval = routing.load_check_interval(worker.spec.role, is_needed);
    let interval = interval.filter(|_| !worker.is_named_by_header());
    let shortest = interval.map_or(MIN_PAUSE, |interval| interval.min(MIN_PAUSE));
    let mut pause = Duration::ZERO;
    loop {
        let rest = interval.map_or(NEVER, |interval| {
            interval.max(pause).saturating_sub(shortest)
        });
        let _ = timeout(rest, worker.scrape_now.notified()).await;
        let reading = if worker.health().passes_probes() {
            read(prober, worker).await
        } else {
            None
        };
        if reading.is_none() {
            record_load_reports(fleet, worker, Vec::new(), &[]);
        }
        let all_bytes =
            reading.map_or(0, |reading| reading.bytes_read) * fleet.snapshot().own_workers;
        pause = Duration::from_secs_f64(all_bytes as f64 / BYTES_PER_SECOND);
        sleep(shortest).await;
    }
}

/// Reads the metrics once, and tells the fleet what they say. Returns `None` if asking again might
/// get an answer.
pub(super) async fn read(prober: &Prober, worker: &Arc<Worker>) -> Option<Reading> {
    let fleet = &prober.fleet;
    let asked = worker.leg_counts();
    let mut reading = engine::of(worker).read_load(prober, worker).await?;
    adoption::check_age(worker, reading.process.started_at);
    if worker.adopted_renewal().is_none() {
        restarts::observe_process(fleet, worker, reading.process);
    }
    worker.state().note_generated(reading.generated);
    find_sequence_limits(worker, &mut reading.ranks, &reading.sequences);
    // With no later reading to replace it, a report must not go on counting as load.
    let is_followed =
        !worker.is_remote() && !worker.is_named_by_header() && fleet.config().routing.checks_load();
    let snapshot = fleet.snapshot();
    let view = snapshot.view(worker.id);
    let is_drained = view.is_some_and(|view| view.admin_state != AdminState::Active);
    drop(snapshot);
    let reports = if is_followed || is_drained {
        std::mem::take(&mut reading.ranks)
    } else {
        Vec::new()
    };
    record_load_reports(fleet, worker, reports, &asked);
    Some(reading)
}
