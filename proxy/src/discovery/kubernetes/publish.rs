//! Keeps this daemon's Lease: written when its workers change, and otherwise only to renew it.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use tokio::time::{Instant, sleep, timeout};

use super::{
    CALL_WITHIN, Setbacks,
    record::{self, Author},
};
use crate::fleet::{Fleet, WorkerReport};

/// Also the least time between two writes.
const LOOK_EVERY: Duration = Duration::from_millis(500);

pub(super) async fn run(client: Client, author: Author, fleet: Arc<Fleet>) {
    let (leases, setbacks) = (
        Api::<Lease>::default_namespaced(client),
        Setbacks::of("write_lease"),
    );
    let manager = PatchParams::apply("pdproxy").force();
    let mut written: Option<(Vec<WorkerReport>, Instant)> = None;
    loop {
        sleep(LOOK_EVERY).await;
        // After a takeover the Lease is the successor's.
        if !fleet.receives_heartbeats() {
            written = None;
            continue;
        }
        let (workers, period) = (
            fleet.local_worker_reports(),
            record::period(fleet.daemons()),
        );
        // Loads change all the time, so they only ride along.
        let without_loads = workers.iter().map(|worker| WorkerReport {
            reports: Vec::new(),
            ..worker.clone()
        });
        let news: Vec<_> = without_loads.collect();
        if written
            .as_ref()
            .is_some_and(|(known, at)| *known == news && at.elapsed() < period)
        {
            continue;
        }
        let lease = Patch::Apply(author.write(&workers, period));
        match timeout(CALL_WITHIN, leases.patch(&author.lease, &manager, &lease)).await {
            Ok(Ok(_)) => written = Some((news, Instant::now())),
            Ok(Err(error)) => setbacks.endure(error, &fleet).await,
            Err(late) => setbacks.endure(late, &fleet).await,
        }
    }
}
