//! Runs the thread that follows events, with a task for each worker, and reconnects what fails.

use std::{cell::Cell, collections::HashSet, rc::Rc, sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::{rank::Rank, subscription};
use crate::{
    config::{Config, EventSource},
    engine,
    fleet::Worker,
    role::Role,
    server::Server,
    upstream::Upstream,
    util::{runtime, supervisor},
};

/// How often the fleet and the workers' health are looked at.
const TICK: Duration = Duration::from_millis(250);
/// The pause after a failure doubles up to this, since each new subscription asks for a whole replay.
const MAX_PAUSE: Duration = Duration::from_secs(60);

struct Follower {
    server: Arc<Server>,
    upstream: Upstream,
    free_bytes: Cell<usize>,
}

pub(crate) fn start(server: Arc<Server>) -> Result<()> {
    let config = &server.config();
    let roles: &[Role] = if config.workers.disaggregated {
        &[Role::Prefill, Role::Decode]
    } else {
        &[Role::Regular]
    };
    let uses_events = |&role: &Role| config.routing.uses_kv_events(role);
    if !roles.iter().any(uses_events) {
        return Ok(());
    }
    let main = async move || {
        runtime::lower_priority();
        run(server).await
    };
    supervisor::spawn_thread("kv-events", "the follower of KV events".into(), main)
}

async fn run(server: Arc<Server>) {
    let follower = Rc::new(Follower {
        upstream: server.upstream(),
        free_bytes: server.config().routing.kv_events.kv_events_bytes.into(),
        server: server.clone(),
    });
    let mut followed = HashSet::new();
    loop {
        let snapshot = server.fleet.snapshot().clone();
        let workers = snapshot.views().iter().map(|view| &view.worker);
        for worker in workers.clone() {
            if !followed.contains(&worker.id)
                && server.config().routing.uses_kv_events(worker.spec.role)
            {
                let (follower, worker) = (follower.clone(), worker.clone());
                supervisor::spawn(format!("the follower of {}", worker.name), async move {
                    let follow = follower.follow_worker(&worker);
                    worker.departed.run_until_cancelled(follow).await
                });
            }
        }
        followed = workers.map(|worker| worker.id).collect();
        drop(snapshot);
        follower.upstream.close_idle_connections();
        sleep(TICK).await;
    }
}

impl Follower {
    async fn follow_worker(&self, worker: &Arc<Worker>) {
        loop {
            let sources = self.find_sources(worker).await;
            let incarnation = worker.loads[0].cache.id();
            if sources.iter().any(Option::is_some) {
                info!("worker {} publishes KV events", worker.name);
                let router = &self.server.shared.planner.router;
                router.note_events_from(worker.spec.role);
                let first_sources = sources.into_iter().chain(std::iter::repeat(None));
                let ranks = (0..worker.loads.len()).zip(first_sources);
                join_all(ranks.map(|(rank, source)| self.follow_rank(worker, rank, source))).await;
            }
            // A worker that has been down may come back with events.
            while worker.loads[0].cache.id() == incarnation {
                sleep(4 * TICK).await;
            }
        }
    }

    /// Waits until the worker is up and answers.
    async fn find_sources(&self, worker: &Arc<Worker>) -> Vec<Option<EventSource>> {
        let config = &self.server.config();
        loop {
            if !worker.health().passes_probes() {
                sleep(TICK).await;
            } else if let Some(sources) = self.ask_for_sources(config, worker).await {
                // Such a worker gets no rank header, so no one rank says what a request will find.
                let chooses_rank_itself = worker.spec.dp_size == 1 && sources.len() > 1;
                return if chooses_rank_itself {
                    Vec::new()
                } else {
                    sources
                };
            } else {
                sleep(config.health.interval).await;
            }
        }
    }

    async fn ask_for_sources(
        &self,
        config: &Config,
        worker: &Arc<Worker>,
    ) -> Option<Vec<Option<EventSource>>> {
        match config.routing.kv_events.sources_of(&worker.spec.endpoint) {
            Some(named) => Some(named.into_iter().map(Some).collect()),
            None => {
                engine::of(worker)
                    .event_sources(config, &self.upstream, worker)
                    .await
            }
        }
    }

    /// Never returns. A rank's ports may change when its worker restarts, so it asks for them again.
    async fn follow_rank(
        &self,
        worker: &Arc<Worker>,
        rank: usize,
        mut source: Option<EventSource>,
    ) {
        let cache = &worker.loads[rank].cache;
        let index = &self.server.shared.planner.router.index;
        let mut pause = TICK;
        loop {
            cache.set_has_events(source.is_some());
            let began = Instant::now();
            if let Some(source) = &source {
                let Err(error) =
                    subscription::run(source, Rank::new(cache, index, &self.free_bytes)).await;
                if began.elapsed() > MAX_PAUSE {
                    pause = TICK;
                }
                if pause == TICK {
                    let (name, at) = (&worker.name, &source.publisher);
                    warn!(
                        "cannot follow the KV events of {name}@{rank} at {} port {}: {error}",
                        at.host, at.port
                    );
                }
            }
            let (until, incarnation) = (Instant::now() + pause, cache.id());
            while Instant::now() < until && cache.id() == incarnation {
                sleep(TICK).await;
            }
            pause = MAX_PAUSE.min(pause * 2);
            let sources = self.find_sources(worker).await;
            source = sources.into_iter().nth(rank).flatten();
        }
    }
}
