//! These flags let several daemons route as one, by telling each other what they place.

use anyhow::{Result, ensure};
use clap::Args;

use super::{kubernetes::Kubernetes, values::ListenAddress};

/// The most daemons that exchange hints with each other. Each sends every hint to all the others,
/// so their total work grows with the square of their number.
pub(crate) const MAX_PEERS: usize = 64;

#[derive(Debug, Args)]
pub(crate) struct Peers {
    /// Address on which this daemon receives other daemons' hints about prefixes, load and sessions; without it, none are sent or received
    #[arg(id = "peer-address", long, value_name = "HOST:PORT")]
    pub address: Option<ListenAddress>,
    /// The --peer-address of each daemon to exchange hints with, at most 64; the list may include this daemon [default: those in the Leases of --kubernetes-fleet]
    #[arg(id = "peers", long, value_name = "HOST:PORT", num_args = 1..)]
    pub named: Vec<ListenAddress>,
}

impl Peers {
    pub(super) fn check(&self, kubernetes: &Kubernetes) -> Result<()> {
        ensure!(
            self.named.len() <= MAX_PEERS,
            "--peers takes at most {MAX_PEERS} addresses"
        );
        match (&self.address, self.named.is_empty()) {
            (None, is_empty) => ensure!(is_empty, "--peers needs --peer-address"),
            (Some(address), true) => {
                ensure!(
                    kubernetes.fleet.is_some(),
                    "--peer-address needs --peers or --kubernetes-fleet"
                );
                ensure!(
                    !address.is_wildcard(),
                    "--peer-address goes into this daemon's Lease, so it must be an address that other nodes can reach"
                );
            }
            (Some(_), false) => {}
        }
        Ok(())
    }
}
