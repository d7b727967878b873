//! Writes this daemon's Lease when its workers change, and otherwise just often enough to renew it.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use tokio::time::{Instant, sleep, timeout};

use super::{
    owner::LeaseOwner,
    record::{self, OwnLease},
};
use crate::{
    cluster::remote::{self, WorkerReport},
    discovery::kubernetes::{CALL_TIMEOUT, CallFailures, FleetClient},
};

/// How often the workers are checked for a change, and so the least time between two writes.
const CHECK_EVERY: Duration = Duration::from_millis(500);

pub(super) async fn run(api: FleetClient, own: OwnLease) {
    let fleet = &api.fleet;
    let owner = fleet.config().kubernetes.lease_owner.clone();
    let mut owner = owner.map(|name| LeaseOwner::new(api.client.clone(), name));
    let leases = Api::<Lease>::default_namespaced(api.client);
    let mut failures = CallFailures::new("write_lease");
    let manager = PatchParams::apply("pdproxy").force();
    let mut written: Option<((Vec<WorkerReport>, u64), Instant)> = None;
    loop {
        sleep(CHECK_EVERY).await;
        // After a takeover the Lease is the successor's.
        if !fleet.registry.receives_heartbeats() {
            written = None;
            continue;
        }
        let workers = remote::local_worker_reports(fleet);
        let period = record::period(fleet.daemons.count());
        // Loads change all the time, so they cause a write only while a drain waits for them.
        let compared = workers.iter().cloned().map(|mut worker| {
            worker.status.reports.retain(|_| worker.status.drained);
            worker
        });
        let current = (compared.collect(), *fleet.settings.own_edits.borrow());
        if let Some((known, at)) = &written
            && *known == current
            && at.elapsed() < period
        {
            continue;
        }
        let settings = fleet.settings.edits_to_repeat(&fleet.registry);
        let mut lease = own.write(workers, settings, period);
        if let Some(owner) = &mut owner {
            lease.metadata.owner_references = owner.reference().await.map(|owner| vec![owner]);
        }
        let (lease, began) = (Patch::Apply(lease), Instant::now());
        match timeout(CALL_TIMEOUT, leases.patch(&own.lease, &manager, &lease)).await {
            Ok(Ok(_)) => {
                written = Some((current, Instant::now()));
                api.stalls.record_write(began);
            }
            Ok(Err(error)) => {
                if let Some(owner) = &mut owner {
                    owner.note_failed_write(&error);
                }
                failures.back_off(error, fleet).await;
            }
            Err(late) => failures.back_off(late, fleet).await,
        }
    }
}
