//! Probes each worker's health, and asks what it runs.

use std::{collections::HashSet, rc::Rc, sync::Arc, time::Duration};

use futures_util::future::join;
use tokio::{
    task::spawn_local,
    time::{Instant, sleep, timeout},
};
use tracing::{info, warn};

use super::reports;
use crate::{
    config::Config,
    connector,
    error::{Deadline, Fault},
    fleet::{Fleet, HealthStatus, Worker},
    handoff::learn_models,
    upstream::Upstream,
};

/// The pause while a worker's state is in doubt, and the least between any two probes.
const SOON: Duration = Duration::from_millis(250);
/// LoRA adapters come and go while a worker runs.
const RELIST_MODELS_AFTER: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Learned {
    version: bool,
    models: Option<Instant>,
}

struct Prober {
    config: Arc<Config>,
    fleet: Arc<Fleet>,
    upstream: Upstream,
}

/// Watches every worker that joins the fleet, until it leaves.
pub(crate) async fn run(config: Arc<Config>, fleet: Arc<Fleet>, upstream: Upstream) {
    let prober = Rc::new(Prober {
        config,
        fleet,
        upstream,
    });
    let mut watched = HashSet::new();
    loop {
        let snapshot = prober.fleet.snapshot().clone();
        let workers = snapshot.members().iter().map(|member| &member.worker);
        for member in snapshot
            .members()
            .iter()
            .filter(|member| !watched.contains(&member.worker.id))
        {
            let (prober, worker, needs_engines) =
                (prober.clone(), member.worker.clone(), member.needs_engines);
            spawn_local(async move {
                let Prober {
                    config,
                    fleet,
                    upstream,
                } = &*prober;
                let checks = join(
                    prober.watch(&worker, needs_engines),
                    reports::follow(config, fleet, upstream, &worker),
                );
                worker.departed.run_until_cancelled(checks).await
            });
        }
        watched = workers.map(|worker| worker.id).collect();
        drop(snapshot);
        prober.upstream.sweep();
        let _ = timeout(Duration::from_secs(1), prober.fleet.changed.notified()).await;
    }
}

/// All daemons together probe about once an interval. But we may be the only one that lost the
/// worker, so a young outage is looked at sooner.
fn intervals_per_turn(outage: Option<Duration>, interval: Duration, daemons: u32) -> u32 {
    outage.map_or(daemons, |outage| {
        (outage.div_duration_f64(interval) as u32 / 2).clamp(1, daemons)
    })
}

impl Prober {
    async fn watch(&self, worker: &Arc<Worker>, needs_engines: bool) {
        let checks = &self.config.health;
        let mut learned = Learned::default();
        let mut last_fault = None;
        if worker.is_remote() && !(worker.is_orphan() && worker.health() == HealthStatus::Starting)
        {
            self.rest(worker).await;
        }
        loop {
            worker.take_served();
            let result = self
                .upstream
                .get(worker, &checks.endpoint, checks)
                .await
                .map(drop);
            if !worker.is_remote() || worker.is_orphan() {
                self.learn(worker, result, &mut learned, needs_engines)
                    .await;
            } else if needs_engines && !worker.health().passes_probes() {
                // We forgot them when it went down, and its daemon's next word may be minutes away.
                self.learn_engines(worker, result).await;
            }
            match result {
                Err(Fault::NoSockets) => {}
                // An API server that is too busy for probes, but serves, is not down.
                Err(Fault::Late(_)) if worker.take_served() => {}
                Ok(()) => self.fleet.probed(worker, Ok(())),
                Err(fault) => self.fleet.probed(worker, Err(&fault.into())),
            }
            // A worker that never gets traffic should not be a mystery, nor fill the log as it loads.
            if let (HealthStatus::Starting, Err(fault)) = (worker.health(), result)
                && last_fault
                    .replace(fault.label())
                    .is_none_or(|last| last != fault.label())
            {
                info!("worker {} is not ready yet: it {fault}", worker.name);
            }

            sleep(SOON.min(checks.interval)).await;
            let is_in_doubt = worker.health().passes_probes() != result.is_ok()
                || worker.health() == HealthStatus::Ejected;
            if worker.is_remote() && !is_in_doubt {
                self.rest(worker).await;
            } else if result.is_ok() && worker.health() == HealthStatus::Healthy {
                let _ = timeout(
                    checks.interval.saturating_sub(SOON),
                    worker.probe_now.notified(),
                )
                .await;
            }
        }
    }

    /// Waits until another daemon's worker fails a leg, or it is our turn to probe it. Turns come
    /// only where its daemon's word will not do.
    async fn rest(&self, worker: &Worker) {
        let interval = self.config.health.interval;
        while timeout(interval, worker.probe_now.notified())
            .await
            .is_err()
        {
            let outage = worker
                .last_outage()
                .filter(|_| !worker.health().passes_probes());
            let odds = intervals_per_turn(
                outage.map(|began| began.elapsed()),
                interval,
                self.fleet.daemons(),
            );
            if !worker.needs_no_probe() && fastrand::u32(..odds) == 0 {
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
        // A worker that was down may have come back as another release.
        if !worker.health().passes_probes() {
            *learned = Learned::default();
        }
        if probe.is_ok() && !learned.version {
            learned.version = self.learn_version(worker).await;
        }
        if probe.is_ok()
            && learned
                .models
                .is_none_or(|at| at.elapsed() > RELIST_MODELS_AFTER)
            && learn_models(&self.fleet, &self.upstream, worker, &self.config.health).await
        {
            learned.models = Some(Instant::now());
        }
        if needs_engines {
            self.learn_engines(worker, probe).await;
        }
    }

    async fn learn_version(&self, worker: &Arc<Worker>) -> bool {
        let Some(answer) = self
            .upstream
            .ask(worker, "/version", &self.config.health)
            .await
        else {
            return false;
        };
        let version = answer["version"]
            .as_str()
            .and_then(|text| text.parse().ok());
        self.fleet.learn(worker, |info| info.version = version);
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

    /// A restart gives new engine ids and shows in no other way, so every probe asks again.
    async fn learn_engines(&self, worker: &Worker, probe: Result<(), Fault>) {
        let query = self
            .upstream
            .query_bootstrap(worker, connector::bootstrap_port(&worker.spec));
        let answer = match probe {
            Ok(()) => timeout(self.config.health.timeout, query)
                .await
                .unwrap_or(Err(Fault::Late(Deadline::Probe))),
            Err(fault) => Err(fault),
        };
        let engines = match answer {
            // Slowness is no sign of a restart.
            Err(Fault::Late(_) | Fault::NoSockets) => return,
            answer => answer
                .ok()
                .and_then(|answer| connector::read_bootstrap(&answer))
                .unwrap_or_default(),
        };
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
