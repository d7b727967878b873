//! Writes this daemon's Lease when its workers change, and otherwise just often enough to renew it.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use tokio::time::{Instant, sleep, timeout};

use super::{
    owner::LeaseOwner,
    record::{self, OwnLease},
};
use crate::{
    cluster::remote::{self, WorkerReport},
    discovery::kubernetes::{CALL_TIMEOUT, CallFailures, StallDetector},
    fleet::Fleet,
};

/// How often the workers are checked for a change, and so the least time between two writes.
const CHECK_EVERY: Duration = Duration::from_millis(500);

pub(super) async fn run(
    client: Client,
    own: OwnLease,
    mut owner: Option<LeaseOwner>,
    fleet: Arc<Fleet>,
    stalls: Arc<StallDetector>,
) {
    let (leases, mut failures) = (
        Api::<Lease>::default_namespaced(client),
        CallFailures::new("write_lease"),
    );
    let manager = PatchParams::apply("pdproxy").force();
    let mut written: Option<((Vec<WorkerReport>, u64), Instant)> = None;
    loop {
        sleep(CHECK_EVERY).await;
        // After a takeover the Lease is the successor's.
        if !fleet.registry.receives_heartbeats() {
            written = None;
            continue;
        }
        let (workers, period) = (
            remote::local_worker_reports(&fleet),
            record::period(fleet.daemons.count()),
        );
        // Loads change all the time, so they cause a write only while a drain waits for them.
        let compared = workers.iter().cloned().map(|mut worker| {
            worker.status.reports.retain(|_| worker.status.drained);
            worker
        });
        let current = (compared.collect(), *fleet.settings.own_edits.borrow());
        if written
            .as_ref()
            .is_some_and(|(known, at)| *known == current && at.elapsed() < period)
        {
            continue;
        }
        let mut lease = own.write(
            &workers,
            &fleet.settings.edits_to_repeat(&fleet.registry),
            period,
        );
        if let Some(owner) = &mut owner {
            lease.metadata.owner_references = owner.reference().await.map(|owner| vec![owner]);
        }
        let (lease, began) = (Patch::Apply(lease), Instant::now());
        match timeout(CALL_TIMEOUT, leases.patch(&own.lease, &manager, &lease)).await {
            Ok(Ok(_)) => {
                written = Some((current, Instant::now()));
                stalls.record_write(began);
            }
            Ok(Err(error)) => {
                if let Some(owner) = &mut owner {
                    owner.note_failed_write(&error);
                }
                failures.back_off(error, &fleet).await;
            }
            Err(late) => failures.back_off(late, &fleet).await,
        }
    }
}
