//! Probes each worker's health, and admits it once it has been introduced.
//!
//! A daemon probes its own workers all the time. It probes another daemon's workers only when it
//! has a reason to doubt what that daemon reports.

use std::{collections::HashSet, rc::Rc, sync::Arc, time::Duration};

use futures_util::future::join4;
use tokio::time::{Instant, sleep, timeout};
use tracing::info;

use super::{Prober, introduction::Learned, model_checks, reports};
use crate::{
    engine::{self, SleepState},
    error::{Fault, LegError},
    fleet::{Fleet, HealthStatus, Worker, health::verdicts},
    upstream::Upstream,
    util::supervisor,
};

/// The pause between probes while a worker's health is in doubt, and the least between any two.
const MIN_PAUSE: Duration = Duration::from_millis(250);
/// A MoRI-IO worker that has been starting for this many intervals gets a warning.
const SLOW_START: u32 = 120;

/// Every sidecar probes the prefill workers that it uses, so each does that less often.
const NAMED_WORKER_INTERVAL: Duration = Duration::from_secs(5);

/// Starts a task for every worker that joins the fleet.
pub(crate) async fn run(fleet: Arc<Fleet>, upstream: Upstream) {
    let upstream = Rc::new(upstream);
    let prober = Prober { fleet, upstream };
    let mut watched = HashSet::new();
    loop {
        let snapshot = prober.fleet.snapshot().clone();
        let views = snapshot.views().iter();
        for view in views.clone() {
            if !watched.contains(&view.worker.id) {
                let name = format!("the prober of {}", view.worker.name);
                let worker = view.worker.clone();
                supervisor::spawn(name, prober.clone().watch(worker, view.needs_engines));
            }
        }
        watched = views.map(|view| view.worker.id).collect();
        drop(snapshot);
        prober.upstream.close_idle_connections();
        let changed = prober.fleet.snapshots.changed.notified();
        let _ = timeout(Duration::from_secs(1), changed).await;
    }
}

/// How many intervals a daemon waits, on average, between probes of another daemon's worker. All
/// daemons together then probe it about once an interval. A recent outage is probed more often,
/// because we may be the only daemon that has lost the worker.
fn intervals_per_turn(outage: Option<Duration>, interval: Duration, daemons: u32) -> u32 {
    outage.map_or(daemons, |outage| {
        (outage.div_duration_f64(interval) as u32 / 2).clamp(1, daemons)
    })
}

impl Prober {
    async fn watch(self, worker: Arc<Worker>, needs_engines: bool) {
        let checks = join4(
            self.probe_forever(&worker, needs_engines),
            reports::follow(&self, &worker),
            model_checks::run(&self, &worker),
            engine::of(&worker).watch(&self, &worker),
        );
        worker.departed.run_until_cancelled(checks).await;
        // Legs stay open when their worker leaves the fleet, and only probes show if it has stopped.
        while worker.open_legs() > 0 {
            self.record(&worker, &self.probe(&worker).await);
            sleep(self.checks().interval.min(4 * MIN_PAUSE)).await;
        }
    }

    async fn probe_forever(&self, worker: &Arc<Worker>, needs_engines: bool) {
        let mut learned = Learned::default();
        let (began, mut last_fault) = (Instant::now(), None);
        let mut sleep_state = SleepState::default();
        let needs_first_probe = worker.is_orphan() && worker.health() == HealthStatus::Starting;
        if worker.is_remote() && !needs_first_probe {
            self.wait_for_a_reason_to_probe(worker).await;
        }
        loop {
            let checks = self.checks();
            let result = self.probe_with_sleep(worker, &mut sleep_state).await;
            let probe = result.as_ref().map_err(|error| error.fault).copied();
            if !worker.is_remote() || worker.is_orphan() {
                self.learn(worker, probe, &mut learned, needs_engines).await;
            } else if needs_engines && !worker.health().passes_probes() {
                // We forgot its engines when it went down, and its daemon may not report for minutes.
                self.learn_engines(worker, probe).await;
            }
            let is_decided =
                result.is_err() || worker.is_remote() || !self.must_wait(worker, &learned);
            if is_decided {
                self.record(worker, &result);
            }
            if worker.spec.moriio.is_some() && !worker.is_remote() {
                let is_slow = worker.health() == HealthStatus::Starting
                    && began.elapsed() > checks.interval * SLOW_START;
                self.fleet
                    .learn(worker, |info| info.is_slow_to_start = is_slow);
            }
            // Say why a new worker gets no traffic, but only once for each kind of fault.
            if let (HealthStatus::Starting, Err(error)) = (worker.health(), &result)
                && last_fault.replace(error.fault.label()) != Some(error.fault.label())
            {
                info!("worker {} is not ready yet: it {error}", worker.name);
            }

            if worker.is_named_by_header() && is_decided {
                self.fleet.snapshots.until_all_published().await;
                worker.checks.send_modify(|checks| *checks += 1);
            }

            sleep(MIN_PAUSE.min(checks.interval)).await;
            let is_in_doubt = worker.health().passes_probes() != result.is_ok()
                || worker.health() == HealthStatus::Ejected;
            if worker.is_remote() && !is_in_doubt {
                self.wait_for_a_reason_to_probe(worker).await;
            } else if worker.is_named_by_header() && !is_in_doubt {
                let _ = timeout(NAMED_WORKER_INTERVAL, worker.probe_now.notified()).await;
            } else if result.is_ok() && worker.health() == HealthStatus::Healthy {
                let rest_of_interval = checks.interval.saturating_sub(MIN_PAUSE);
                let _ = timeout(rest_of_interval, worker.probe_now.notified()).await;
            }
        }
    }

    async fn probe(&self, worker: &Arc<Worker>) -> Result<(), LegError> {
        let checks = &self.checks();
        worker.take_served();
        self.upstream.check_health(worker, checks).await
    }

    /// Like [`Self::probe`], but a worker that is asleep fails.
    async fn probe_with_sleep(
        &self,
        worker: &Arc<Worker>,
        state: &mut SleepState,
    ) -> Result<(), LegError> {
        if let Err(error) = self.probe(worker).await {
            // The worker may come back with other settings.
            if *state == SleepState::CannotSleep {
                *state = SleepState::default();
            }
            return Err(error);
        }
        if *state != SleepState::CannotSleep {
            *state = engine::of(worker).sleep_state(self, worker, *state).await;
        }
        match state {
            SleepState::Asleep => Err(Fault::Asleep.into()),
            SleepState::Awake | SleepState::CannotSleep => Ok(()),
        }
    }

    fn record(&self, worker: &Worker, probe: &Result<(), LegError>) {
        match probe.as_ref().map_err(|error| error.fault) {
            Err(Fault::NoSockets) => {}
            // An API server that is too busy for probes, but serves, is not down.
            Err(Fault::Late(_)) if worker.take_served() => {}
            // While another process has the ports, that one sees whether it serves.
            Err(Fault::Late(_)) if !self.fleet.registry.receives_heartbeats() => {}
            _ => verdicts::probed(&self.fleet, worker, probe.as_ref().copied()),
        }
    }

    /// For another daemon's worker. It is probed after a failed leg, while it is down with legs of
    /// ours still open, and by the daemons in turns if its own daemon's reports cannot be relied on.
    async fn wait_for_a_reason_to_probe(&self, worker: &Worker) {
        let interval = self.checks().interval;
        while timeout(interval, worker.probe_now.notified())
            .await
            .is_err()
        {
            let is_down = !worker.health().passes_probes();
            let outage = worker.last_outage().filter(|_| is_down);
            let outage = outage.map(|began| began.elapsed());
            let odds = intervals_per_turn(outage, interval, self.fleet.daemons.count());
            let is_our_turn = !worker.needs_no_probe() && fastrand::u32(..odds) == 0;
            if is_our_turn || (is_down && worker.open_legs() > 0) {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn probes_of_another_daemons_worker_thin_out_as_its_outage_ages() {
        let turns = [Some(0), Some(20), Some(86_400), None].map(|secs| {
            intervals_per_turn(secs.map(Duration::from_secs), Duration::from_secs(1), 1000)
        });
        assert_eq!(turns, [1, 10, 1000, 1000]);
    }
}
