//! Finds workers through the Kubernetes API server, as pods and in other daemons' Leases.
//!
//! While the API server cannot be reached, the fleet stays as it is, so known workers go on
//! serving.

mod calls;
mod instances;
mod pods;
mod pool;
mod stall;

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Context, Result};
use kube::Client;
use tokio_util::task::TaskTracker;

pub(crate) use self::calls::{CALL_TIMEOUT, CallFailures};
use self::stall::StallDetector;
use crate::{cluster::leases, config::Config, fleet::Fleet, sidecar::Sidecar, util::supervisor};

pub(crate) struct ApiServer {
    client: Client,
    pub url: String,
}

/// What the tasks that follow the fleet's pods and Leases share.
#[derive(Clone)]
pub(crate) struct FleetClient {
    pub client: Client,
    pub fleet: Arc<Fleet>,
    pub stalls: Arc<StallDetector>,
}

impl ApiServer {
    /// Reads the pod's service account or `KUBECONFIG`, if any flag needs the API server.
    pub async fn find(config: &Config) -> Result<Option<Self>> {
        let has_pool = matches!(&config.sidecar, Some(flags) if flags.pool.is_some());
        if !config.kubernetes.is_used() && !has_pool {
            return Ok(None);
        }
        let find = async {
            let settings = kube::Config::infer().await?;
            let url = settings.cluster_url.to_string();
            let client = settings.try_into()?;
            anyhow::Ok(Some(Self { client, url }))
        };
        find.await
            .context("cannot reach Kubernetes: there is no usable service account or KUBECONFIG")
    }

    /// The namespace of the fleet's Leases.
    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }
}

/// Keeps a sidecar's list of allowed prefill workers up to date, if it has one.
pub(crate) fn watch_pool(api_server: &ApiServer, sidecar: &Sidecar, fleet: &Arc<Fleet>) {
    if let Some((name, pods)) = sidecar.flags().pool.clone().zip(sidecar.pool.clone()) {
        let watch = pool::follow(api_server.client.clone(), name, pods, fleet.clone());
        supervisor::spawn_forever("the watch of the InferencePool", watch);
    }
}

/// Each watch of pods counts in `pod_listings` until it has listed them once.
pub(crate) fn start(
    api_server: &ApiServer,
    fleet: &Arc<Fleet>,
    pod_listings: &TaskTracker,
    peer_address: Option<SocketAddr>,
) {
    let api = FleetClient {
        client: api_server.client.clone(),
        fleet: fleet.clone(),
        stalls: Arc::new(StallDetector::new()),
    };
    let config = fleet.config();
    if config.kubernetes.service_discovery && config.workers.uses_moriio() {
        supervisor::spawn_forever(
            "the watch of instances' pods",
            instances::follow(api.clone(), pod_listings.token()),
        );
    }
    for (role, labels) in config.kubernetes.selectors(&config.workers) {
        let watch = pods::follow(api.clone(), role, labels, pod_listings.token());
        supervisor::spawn_forever(format!("the watch of {} pods", role.name()), watch);
    }
    leases::start(api, peer_address);
}
