//! Shares workers and settings between daemons, each of which keeps a Kubernetes Lease.

mod owner;
mod publish;
pub(crate) mod record;
mod watch;

use std::{net::SocketAddr, sync::Arc};

use kube::Client;

pub(crate) use self::record::FLEET_LABEL;
use self::{owner::LeaseOwner, record::OwnLease};
use crate::{config::Config, discovery::kubernetes::StallDetector, fleet::Fleet, util::supervisor};

/// Does nothing without `--kubernetes-fleet`.
pub(crate) fn start(
    client: &Client,
    config: &Arc<Config>,
    fleet: &Arc<Fleet>,
    stalls: Arc<StallDetector>,
    peer_address: Option<SocketAddr>,
) {
    let flags = &config.kubernetes;
    let (Some(name), Some(node)) = (&flags.fleet, &flags.node_name) else {
        return;
    };
    let own = OwnLease::new(name, node, peer_address);
    let owner = (flags.lease_owner.clone()).map(|name| LeaseOwner::new(client.clone(), name));
    let write = publish::run(
        client.clone(),
        own.clone(),
        owner,
        fleet.clone(),
        stalls.clone(),
    );
    supervisor::spawn_forever("the Lease writer", write);
    let watch = watch::follow(client.clone(), own, config.clone(), fleet.clone(), stalls);
    supervisor::spawn_forever("the Lease watch", watch);
}
