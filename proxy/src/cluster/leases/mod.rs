//! Shares workers and settings between daemons, each of which keeps a Kubernetes Lease.

mod owner;
mod publish;
pub(crate) mod record;
mod watch;

use std::net::SocketAddr;

pub(crate) use self::record::FLEET_LABEL;
use self::record::OwnLease;
use crate::{discovery::kubernetes::FleetClient, util::supervisor};

/// Does nothing without `--kubernetes-fleet`.
pub(crate) fn start(api: FleetClient, peer_address: Option<SocketAddr>) {
    let flags = &api.fleet.config().kubernetes;
    let (Some(name), Some(node)) = (&flags.fleet, &flags.node_name) else {
        return;
    };
    let own = OwnLease::new(name, node, peer_address);
    supervisor::spawn_forever("the Lease writer", publish::run(api.clone(), own.clone()));
    supervisor::spawn_forever("the Lease watch", watch::follow(api, own));
}
