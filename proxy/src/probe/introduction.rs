//! Asks a worker what it is: its engine, ranks, cache, models, engines and fingerprint. All of that
//! decides whom it may pair with, so it comes before the worker is admitted.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::{Instant, timeout};

use super::{Prober, fingerprints::FingerprintCheck, identity, moriio_checks, reports};
use crate::{
    engine::{Reading, capabilities, vllm::mooncake},
    error::{Deadline, Fault},
    fleet::{MoriioMode, Worker},
    request::learn_models,
    role::Role,
};

/// LoRA adapters come and go while a worker runs.
const RELIST_MODELS_AFTER: Duration = Duration::from_secs(5);
/// An instance can be scaled up while it runs, so a worker that lacks ranks is asked again.
const RECOUNT_RANKS_AFTER: Duration = Duration::from_secs(5);
/// A healthy worker that leaves a question unanswered for this long is admitted all the same.
const ADMIT_AFTER: Duration = Duration::from_secs(20);

/// What a worker has told us since it last came up.
#[derive(Default)]
pub(super) struct Learned {
    identity: bool,
    models: Option<Instant>,
    metrics: Option<Instant>,
    lacks_ranks: bool,
    hold: bool,
    fingerprint: FingerprintCheck,
    is_complete: bool,
    /// When its health check first passed.
    since: Option<Instant>,
    /// The worker's count of restarts and its last outage at the time.
    life: (u32, Option<Instant>),
    /// A drain that lasts until a restart ends only once we know what the new process serves.
    ends_drain: bool,
}

impl Prober {
    /// Whether a worker whose health check passes must go on waiting to be admitted.
    pub(super) fn must_wait(&self, worker: &Worker, learned: &Learned) -> bool {
        let flags = &self.fleet.config().workers;
        // A worker that comes back may have other weights, so its old root must not pair it.
        let has_old_root = learned.models.is_none() && worker.is_down_with_known_root();
        let is_patient = learned
            .since
            .is_some_and(|since| since.elapsed() < ADMIT_AFTER);
        let may_yet_say = flags.disaggregated && !learned.is_complete && is_patient;
        has_old_root || (may_yet_say && !worker.health().passes_probes())
    }

    /// Call this with the result of each health probe.
    pub(super) async fn learn(
        &self,
        worker: &Arc<Worker>,
        probe: Result<(), Fault>,
        learned: &mut Learned,
        needs_engines: bool,
    ) {
        // A worker that was down may have come back as another release, or with other weights.
        let life = (worker.restarts.load(Relaxed), worker.last_outage());
        if learned.life != life || (probe.is_err() && !worker.health().passes_probes()) {
            let ends_drain = learned.ends_drain || learned.life.0 != life.0;
            *learned = Learned {
                life,
                ends_drain,
                ..Learned::default()
            };
        }
        if probe.is_ok() {
            self.ask_what_is_due(worker, learned, needs_engines).await;
        }
        if needs_engines {
            self.learn_engines(worker, probe).await;
        }
    }

    async fn ask_what_is_due(
        &self,
        worker: &Arc<Worker>,
        learned: &mut Learned,
        needs_engines: bool,
    ) {
        let Self { fleet, upstream } = self;
        let flags = &fleet.config().workers;
        learned.since.get_or_insert_with(Instant::now);
        if !learned.identity {
            learned.identity = identity::learn(self, worker).await;
        }
        let is_due = |at: Instant| learned.lacks_ranks && at.elapsed() > RECOUNT_RANKS_AFTER;
        if learned.metrics.is_none_or(is_due) {
            self.learn_from_metrics(worker, learned, needs_engines)
                .await;
        }
        // What else we know may be of the process before this one.
        if worker.restarts.load(Relaxed) != learned.life.0 {
            learned.is_complete = false;
            return;
        }
        let is_due = |at: Instant| !flags.chosen_by_gateway && at.elapsed() > RELIST_MODELS_AFTER;
        if learned.models.is_none_or(is_due)
            && learn_models(fleet, upstream, worker, &self.checks()).await
        {
            learned.models = Some(Instant::now());
            if std::mem::take(&mut learned.ends_drain) {
                fleet.settings.end_drain_until_restart(&worker.name);
            }
        }
        // A sidecar cannot tell beforehand whether its workers run READ.
        let may_read = worker.spec.mode() == Some(MoriioMode::Read) || flags.chosen_by_gateway;
        let needs_hold = may_read && worker.spec.role == Role::Prefill;
        if needs_hold && !learned.hold {
            learned.hold = moriio_checks::learn_hold(self, worker).await;
        }
        let needs_fingerprint = learned.identity && self.can_be_fingerprinted(worker);
        if needs_fingerprint {
            learned.fingerprint.advance(self, worker).await;
        }
        learned.is_complete = learned.identity
            && learned.metrics.and(learned.models).is_some()
            && (learned.hold || !needs_hold)
            && (learned.fingerprint.is_known || !needs_fingerprint);
    }

    /// A request without params can hang or end an old MoRI-IO engine.
    fn can_be_fingerprinted(&self, worker: &Worker) -> bool {
        let flags = &self.fleet.config().workers;
        let can = capabilities::of(&worker.spec, &worker.state().info, flags);
        let is_safe = if flags.chosen_by_gateway {
            can.always_serves_without_params
        } else {
            can.serves_without_params
        };
        flags.disaggregated && !flags.no_weights_probe && is_safe
    }

    /// This comes before a worker is admitted, so that a restart is known before any leg is sent.
    async fn learn_from_metrics(
        &self,
        worker: &Arc<Worker>,
        learned: &mut Learned,
        needs_engines: bool,
    ) {
        let Some(Reading {
            cache,
            owned_ranks: ranks,
            ..
        }) = reports::read(self, worker).await
        else {
            return;
        };
        self.fleet.learn(worker, |info| info.cache = cache);
        learned.metrics = Some(Instant::now());
        let gets_rank_header = worker.spec.dp_size > 1 || needs_engines;
        if gets_rank_header {
            learned.lacks_ranks =
                ranks.is_some_and(|ranks| ranks.count.get() < worker.spec.dp_size);
            self.fleet.learn(worker, |info| info.ranks = ranks);
            if !self.fleet.config().workers.chosen_by_gateway {
                learned.lacks_ranks |=
                    moriio_checks::learn_ranks_elsewhere(&self.fleet, worker).await;
            }
        }
    }

    /// A restart gives new engine ids and shows in no other way, so every probe asks again.
    pub(super) async fn learn_engines(&self, worker: &Arc<Worker>, probe: Result<(), Fault>) {
        let port = mooncake::bootstrap_port(&worker.spec);
        let query = self.upstream.query_bootstrap(worker, port);
        let answer = match probe {
            Ok(()) => match timeout(self.checks().timeout, query).await {
                Ok(answer) => answer.map_err(|error| error.fault),
                Err(_) => Err(Fault::Late(Deadline::Probe)),
            },
            Err(fault) => Err(fault),
        };
        let mut engines = match answer {
            Ok(answer) => mooncake::read_bootstrap(&answer).unwrap_or_default(),
            // Slowness is no sign of a restart.
            Err(Fault::Late(_) | Fault::NoSockets) => return,
            Err(_) => Vec::new(),
        };
        // Servers with one rank each still share their pod's bootstrap server.
        if let Some(flags) = &self.fleet.config().sidecar
            && let Some(rank) = flags.rank_at_port(worker.spec.endpoint.port)
        {
            engines = Vec::from_iter(engines.into_iter().nth(rank.into()));
        }
        self.fleet.learn(worker, |info| info.engines = engines);
    }
}
