//! Holds a takeover back until the new process is ready, so that a mistake in its flags does not
//! replace a proxy that works.
//!
//! The workers that the new process inherits prove little, because its predecessor found and probed
//! them with other flags. So it first lists the pods itself, and probes one pair itself.

use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::TaskTracker;
use tracing::info;

use crate::{cluster::takeover::PortOwnership, error::Fault, server::Server, upstream::Upstream};

const CHECK_EVERY: Duration = Duration::from_millis(100);
/// `--health-check-timeout-secs` can be longer than the predecessor waits.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// If the API server does not answer within this time, the inherited pods are taken to be right.
const LISTING_TIMEOUT: Duration = Duration::from_secs(3);

/// Fails if this process is still not ready after `--takeover-wait-secs`. Returns early if the
/// predecessor dies, because nobody serves the ports then.
pub(crate) async fn wait(
    server: &Server,
    ownership: &PortOwnership,
    pod_listings: &TaskTracker,
) -> Result<()> {
    let give_up = Instant::now() + server.config().takeover.wait;
    let predecessor_gone = async {
        while ownership.has_standby() {
            sleep(CHECK_EVERY).await;
        }
    };
    let ready = async {
        let _ = timeout(LISTING_TIMEOUT, pod_listings.wait()).await;
        let (upstream, mut has_logged) = (server.upstream(), false);
        while let Err(reason) = check(server, &upstream).await {
            if Instant::now() >= give_up {
                bail!(
                    "this process did not become ready, so the running pdproxy keeps the ports: {reason} \
                     (--takeover-wait-secs 0 takes over regardless)"
                );
            }
            if !std::mem::replace(&mut has_logged, true) {
                info!("waiting to be ready before taking the ports: {reason}");
            }
            sleep(CHECK_EVERY).await;
        }
        Ok(())
    };
    tokio::select! {
        () = predecessor_gone => Ok(()),
        result = ready => result,
    }
}

/// Probes a pair that is chosen at random, so that one dead worker does not hold up the takeover.
async fn check(server: &Server, upstream: &Upstream) -> Result<(), String> {
    server.fleet.snapshots.until_all_published().await;
    let snapshot = server.fleet.snapshot().clone();
    snapshot.unready_reason().map_or(Ok(()), Err)?;
    let (fleet, checks) = (&snapshot.all_models, &server.config().health);
    let prefill = fastrand::choice(&fleet.prefill.slots);
    let partners = prefill.and_then(|slot| fleet.partners_of(slot));
    let last = fastrand::choice(&partners.unwrap_or(&fleet.standalone).slots);
    let probes = prefill.into_iter().chain(last).map(async |slot| {
        let worker = slot.worker();
        let probe = upstream.check_health(worker, checks);
        match timeout(PROBE_TIMEOUT, probe).await {
            // A busy worker can be slow to answer, which says nothing about our flags.
            Ok(Err(error)) if !matches!(error.fault, Fault::Late(_)) => {
                Err(format!("worker {} {error}", worker.name))
            }
            _ => Ok(()),
        }
    });
    try_join_all(probes).await.map(drop)
}
