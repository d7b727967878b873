//! Finds workers through the Kubernetes API server, as pods and in other daemons' Leases.
//!
//! While the API server cannot be reached, the fleet stays as it is, so known workers go on
//! serving.

mod calls;
mod leases;
mod owner;
mod pods;
mod publish;
mod record;
mod stall;

use std::sync::Arc;

use anyhow::{Context, Result};
use kube::Client;

use self::{owner::LeaseOwner, stall::StallDetector};
use crate::{config::Config, fleet::Fleet, supervisor};

/// Reads the pod's service account or `KUBECONFIG`, if any flag needs the API server.
pub(crate) async fn client(config: &Config) -> Result<Option<Client>> {
    if !config.kubernetes.is_used() {
        return Ok(None);
    }
    let client = Client::try_default().await;
    client
        .map(Some)
        .context("cannot reach Kubernetes: there is no usable service account or KUBECONFIG")
}

pub(crate) fn start(client: &Client, config: &Arc<Config>, fleet: &Arc<Fleet>) {
    let stalls = Arc::new(StallDetector::new());
    for (role, labels) in config.kubernetes.selectors(&config.workers) {
        supervisor::spawn_forever(
            format!("the watch of {} pods", role.name()),
            pods::follow(
                client.clone(),
                config.clone(),
                fleet.clone(),
                stalls.clone(),
                role,
                labels,
            ),
        );
    }
    if let (Some(name), Some(node)) = (&config.kubernetes.fleet, &config.kubernetes.node_name) {
        let own = record::OwnLease::new(name, node);
        let owner = config.kubernetes.lease_owner.clone();
        let owner = owner.map(|name| LeaseOwner::new(client.clone(), name));
        supervisor::spawn_forever(
            "the Lease writer",
            publish::run(
                client.clone(),
                own.clone(),
                owner,
                fleet.clone(),
                stalls.clone(),
            ),
        );
        supervisor::spawn_forever(
            "the Lease watch",
            leases::follow(client.clone(), own, config.clone(), fleet.clone(), stalls),
        );
    }
}
