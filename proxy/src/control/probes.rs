//! Probes each worker's health, and asks it for its version, ranks, models and engines.
//!
//! A daemon probes its own workers all the time. It probes another daemon's workers only when it
//! has a reason to doubt what that daemon reports.

use std::{
    collections::HashSet,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::join3;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::{model_checks, reports, sleep::SleepState, worker_metrics};
use crate::{
    config::Config,
    connector,
    error::{Deadline, Fault, LegError},
    exchange::learn_models,
    fleet::{Fleet, HealthStatus, Worker},
    supervisor,
    upstream::Upstream,
};

/// The pause between probes while a worker's health is in doubt, and the least between any two.
const MIN_PAUSE: Duration = Duration::from_millis(250);
/// LoRA adapters come and go while a worker runs.
const RELIST_MODELS_AFTER: Duration = Duration::from_secs(5);
/// An instance can be scaled up while it runs, so a worker that lacks ranks is asked again.
const RECOUNT_RANKS_AFTER: Duration = Duration::from_secs(5);

/// Every sidecar probes the prefill workers that it uses, so each does that less often.
const NAMED_WORKER_INTERVAL: Duration = Duration::from_secs(5);

/// What a worker has told us since it last came up.
#[derive(Default)]
struct Learned {
    version: bool,
    models: Option<Instant>,
    metrics: Option<Instant>,
    lacks_ranks: bool,
    /// The worker's count of restarts at the time.
    restarts: u32,
    /// A drain that lasts until a restart ends only once we know what the new process serves.
    ends_drain: bool,
}

struct Prober {
    config: Arc<Config>,
    fleet: Arc<Fleet>,
    upstream: Upstream,
}

/// Starts a task for every worker that joins the fleet.
pub(crate) async fn run(config: Arc<Config>, fleet: Arc<Fleet>, upstream: Upstream) {
    let prober = Rc::new(Prober {
        config,
        fleet,
        upstream,
    });
    let mut watched = HashSet::new();
    loop {
        let snapshot = prober.fleet.snapshot().clone();
        let members = snapshot.members().iter();
        for member in members.clone() {
            if !watched.contains(&member.worker.id) {
                let name = format!("the prober of {}", member.worker.name);
                let worker = member.worker.clone();
                supervisor::spawn(name, prober.clone().watch(worker, member.needs_engines));
            }
        }
        watched = members.map(|member| member.worker.id).collect();
        drop(snapshot);
        prober.upstream.close_idle_connections();
        let _ = timeout(Duration::from_secs(1), prober.fleet.changed.notified()).await;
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
    async fn watch(self: Rc<Self>, worker: Arc<Worker>, needs_engines: bool) {
        let checks = join3(
            self.probe_forever(&worker, needs_engines),
            reports::follow(&self.config, &self.fleet, &self.upstream, &worker),
            model_checks::run(&self.config, &self.fleet, &self.upstream, &worker),
        );
        worker.departed.run_until_cancelled(checks).await;
        // Legs stay open when their worker leaves the fleet, and only probes show if it has stopped.
        while worker.open_legs() > 0 {
            self.record(&worker, &self.probe(&worker).await);
            sleep(self.config.health.interval.min(4 * MIN_PAUSE)).await;
        }
    }

    async fn probe_forever(&self, worker: &Arc<Worker>, needs_engines: bool) {
        let checks = &self.config.health;
        let mut learned = Learned::default();
        let mut last_fault = None;
        let mut sleep_state = SleepState::default();
        let needs_first_probe = worker.is_orphan() && worker.health() == HealthStatus::Starting;
        if worker.is_remote() && !needs_first_probe {
            self.wait_for_a_reason_to_probe(worker).await;
        }
        loop {
            let result = self.probe_with_sleep(worker, &mut sleep_state).await;
            let probe = result.as_ref().map_err(|error| error.fault).copied();
            if !worker.is_remote() || worker.is_orphan() {
                self.learn(worker, probe, &mut learned, needs_engines).await;
            } else if needs_engines && !worker.health().passes_probes() {
                // We forgot its engines when it went down, and its daemon may not report for minutes.
                self.learn_engines(worker, probe).await;
            }
            // A worker that comes back may have other weights, so its old root must not pair it.
            let is_unidentified = result.is_ok()
                && learned.models.is_none()
                && !worker.is_remote()
                && worker.is_down_with_known_root();
            if !is_unidentified {
                self.record(worker, &result);
            }
            // Say why a new worker gets no traffic, but only once for each kind of fault.
            if let (HealthStatus::Starting, Err(error)) = (worker.health(), &result)
                && last_fault.replace(error.fault.label()) != Some(error.fault.label())
            {
                info!("worker {} is not ready yet: it {error}", worker.name);
            }

            if worker.is_named_by_header() {
                self.fleet.until_all_published().await;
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
        let checks = &self.config.health;
        worker.take_served();
        let answer = self.upstream.get(worker, &checks.endpoint, checks).await;
        answer.map(drop)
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
        state
            .update(&self.upstream, worker, &self.config.health)
            .await;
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
            _ => self.fleet.probed(worker, probe.as_ref().copied()),
        }
    }

    /// For another daemon's worker. It is probed after a failed leg, while it is down with legs of
    /// ours still open, and by the daemons in turns if its own daemon's reports cannot be relied on.
    async fn wait_for_a_reason_to_probe(&self, worker: &Worker) {
        let interval = self.config.health.interval;
        while timeout(interval, worker.probe_now.notified())
            .await
            .is_err()
        {
            let is_down = !worker.health().passes_probes();
            let outage = worker.last_outage().filter(|_| is_down);
            let outage = outage.map(|began| began.elapsed());
            let odds = intervals_per_turn(outage, interval, self.fleet.daemons());
            let is_our_turn = !worker.needs_no_probe() && fastrand::u32(..odds) == 0;
            if is_our_turn || (is_down && worker.open_legs() > 0) {
                return;
            }
        }
    }

    async fn learn(
        &self,
        worker: &Arc<Worker>,
        probe: Result<(), Fault>,
        learned: &mut Learned,
        needs_engines: bool,
    ) {
        // A worker that was down may have come back as another release, or with other weights.
        let restarts = worker.restarts.load(Relaxed);
        if !worker.health().passes_probes() || learned.restarts != restarts {
            let ends_drain = learned.ends_drain || learned.restarts != restarts;
            *learned = Learned {
                restarts,
                ends_drain,
                ..Learned::default()
            };
        }
        if probe.is_ok() && !learned.version {
            learned.version = self.learn_version(worker).await;
        }
        let is_due = |at: Instant| learned.lacks_ranks && at.elapsed() > RECOUNT_RANKS_AFTER;
        if probe.is_ok() && learned.metrics.is_none_or(is_due) {
            self.learn_from_metrics(worker, learned, needs_engines)
                .await;
        }
        // A sidecar leaves it to the gateway to match models.
        if probe.is_ok()
            && self.config.sidecar.is_none()
            && learned
                .models
                .is_none_or(|at| at.elapsed() > RELIST_MODELS_AFTER)
            && learn_models(&self.fleet, &self.upstream, worker, &self.config.health).await
        {
            learned.models = Some(Instant::now());
            if std::mem::take(&mut learned.ends_drain) {
                self.fleet.end_drain_until_restart(&worker.name);
            }
        }
        if needs_engines {
            self.learn_engines(worker, probe).await;
        }
    }

    async fn learn_version(&self, worker: &Arc<Worker>) -> bool {
        let Some(answer) = self
            .upstream
            .get_json(worker, "/version", &self.config.health)
            .await
        else {
            return false;
        };
        let version = answer["version"]
            .as_str()
            .and_then(|text| text.parse().ok());
        self.fleet.learn(worker, |info| {
            info.version = version;
            info.takes_global_ranks = answer["rust_frontend_version"].is_string();
        });
        if version.is_none()
            && worker.spec.moriio.is_some()
            && self.config.workers.assume_vllm_version.is_none()
        {
            warn!(
                "worker {} names no release at /version, so it is treated as an old one: see --assume-vllm-version",
                worker.name
            );
        }
        true
    }

    /// This comes before a worker is admitted, so that a restart is known before any leg is sent.
    async fn learn_from_metrics(
        &self,
        worker: &Arc<Worker>,
        learned: &mut Learned,
        needs_engines: bool,
    ) {
        let Some(excerpt) = reports::read(&self.config, &self.fleet, &self.upstream, worker).await
        else {
            return;
        };
        learned.metrics = Some(Instant::now());
        let gets_rank_header = worker.spec.dp_size > 1 || needs_engines;
        if gets_rank_header {
            let ranks = worker_metrics::owned_ranks(&excerpt.text());
            learned.lacks_ranks =
                ranks.is_some_and(|ranks| ranks.count.get() < worker.spec.dp_size);
            self.fleet.learn(worker, |info| info.ranks = ranks);
        }
    }

    /// A restart gives new engine ids and shows in no other way, so every probe asks again.
    async fn learn_engines(&self, worker: &Arc<Worker>, probe: Result<(), Fault>) {
        let query = self
            .upstream
            .query_bootstrap(worker, connector::bootstrap_port(&worker.spec));
        let answer = match probe {
            Ok(()) => timeout(self.config.health.timeout, query)
                .await
                .map_or(Err(Fault::Late(Deadline::Probe)), |answer| {
                    answer.map_err(|error| error.fault)
                }),
            Err(fault) => Err(fault),
        };
        let mut engines = match answer {
            // Slowness is no sign of a restart.
            Err(Fault::Late(_) | Fault::NoSockets) => return,
            answer => answer
                .ok()
                .and_then(|answer| connector::read_bootstrap(&answer))
                .unwrap_or_default(),
        };
        // Servers with one rank each still share their pod's bootstrap server.
        let (sidecar, port) = (self.config.sidecar.as_ref(), worker.spec.endpoint.port);
        if let Some(rank) = sidecar.and_then(|flags| flags.rank_at_port(port)) {
            engines = Vec::from_iter(engines.into_iter().nth(rank.into()));
        }
        self.fleet.learn(worker, |info| info.engines = engines);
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
