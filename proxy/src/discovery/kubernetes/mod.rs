//! Finds workers through the API server: as pods, and in other daemons' Leases. While it is away,
//! the fleet stays as it is.

mod leases;
mod pods;
mod publish;
mod record;

use std::{cell::Cell, fmt::Display, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures_util::{FutureExt, Stream, StreamExt};
use kube::Client;
use tokio::{
    task::spawn_local,
    time::{Instant, sleep},
};
use tracing::warn;

use crate::{config::Config, fleet::Fleet, telemetry::series};

/// For any call but a watch.
const CALL_WITHIN: Duration = Duration::from_secs(10);
/// Most events that are taken in together, for one new snapshot of the fleet.
const BATCH: usize = 1024;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LOG_EVERY: Duration = Duration::from_secs(30);

/// Reads the pod's service account or `KUBECONFIG`, if any flag needs the API server.
pub(crate) async fn client(config: &Config) -> Result<Option<Client>> {
    if config.kubernetes.fleet.is_none() && !config.kubernetes.service_discovery {
        return Ok(None);
    }
    let client = Client::try_default().await;
    client
        .map(Some)
        .context("cannot reach Kubernetes: there is no usable service account or KUBECONFIG")
}

pub(crate) fn start(client: &Client, config: &Arc<Config>, fleet: &Arc<Fleet>) {
    for (role, labels) in config.kubernetes.selectors(&config.workers) {
        spawn_local(pods::follow(
            client.clone(),
            config.clone(),
            fleet.clone(),
            role,
            labels,
        ));
    }
    if let (Some(name), Some(node)) = (&config.kubernetes.fleet, &config.kubernetes.node_name) {
        let own = record::Author::new(name, node);
        spawn_local(publish::run(client.clone(), own.clone(), fleet.clone()));
        spawn_local(leases::follow(
            client.clone(),
            own,
            config.clone(),
            fleet.clone(),
        ));
    }
}

/// The failures of one kind of call.
struct Setbacks {
    operation: &'static str,
    logged: Cell<Option<Instant>>,
    /// When it ended, and its length.
    last_pause: Cell<Option<(Instant, Duration)>>,
}

impl Setbacks {
    fn of(operation: &'static str) -> Self {
        metrics::counter!(series::KUBERNETES_ERRORS, "operation" => operation).increment(0);
        Self {
            operation,
            logged: Cell::new(None),
            last_pause: Cell::new(None),
        }
    }

    fn note(&self, error: impl Display) {
        metrics::counter!(series::KUBERNETES_ERRORS, "operation" => self.operation).increment(1);
        if self.logged.get().is_none_or(|at| at.elapsed() > LOG_EVERY) {
            self.logged.set(Some(Instant::now()));
            warn!(
                "Kubernetes: {} failed, and known workers go on serving: {error}",
                self.operation
            );
        }
    }

    /// The next events of a watch, which resumes by itself after an error.
    async fn next_batch<T, E: Display>(
        &self,
        events: &mut (impl Stream<Item = Result<T, E>> + Unpin),
        fleet: &Fleet,
    ) -> Vec<T> {
        let (mut batch, mut next) = (Vec::new(), events.next().await);
        while let Some(event) = next.take() {
            match event {
                Ok(event) => batch.push(event),
                Err(error) if batch.is_empty() => {
                    self.endure(error, fleet).await;
                    break;
                }
                Err(error) => {
                    self.note(error);
                    break;
                }
            }
            if batch.len() < BATCH {
                next = events.next().now_or_never().flatten();
            }
        }
        batch
    }

    /// Also waits: briefly at first, and in a long outage for as long as between two renewals.
    async fn endure(&self, error: impl Display, fleet: &Fleet) {
        self.note(error);
        let longest = record::period(fleet.daemons());
        let pause = match self.last_pause.get() {
            Some((ended, pause)) if ended.elapsed() < 2 * CALL_WITHIN => longest.min(2 * pause),
            _ => FIRST_PAUSE,
        };
        sleep(pause.mul_f64(0.5 + fastrand::f64())).await;
        self.last_pause.set(Some((Instant::now(), pause)));
    }
}
