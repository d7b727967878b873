//! These flags let several daemons route as one, by telling each other what they place.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;

use super::Kubernetes;
use crate::config::ListenAddress;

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
    /// File that holds the key with which all daemons sign their hints; without it, a hint cannot change a setting
    #[arg(id = "peer-key-file", long, value_name = "PATH")]
    pub key_file: Option<PathBuf>,
}

impl Peers {
    /// Returns a warning if the daemons have no way to share their settings.
    pub fn check(&self, kubernetes: &Kubernetes) -> Result<Vec<String>> {
        ensure!(
            self.named.len() <= MAX_PEERS,
            "--peers takes at most {MAX_PEERS} addresses"
        );
        let Some(address) = &self.address else {
            ensure!(self.named.is_empty(), "--peers needs --peer-address");
            return Ok(Vec::new());
        };
        if self.named.is_empty() {
            ensure!(
                kubernetes.fleet.is_some(),
                "--peer-address needs --peers or --kubernetes-fleet"
            );
            ensure!(
                !address.is_wildcard(),
                "--peer-address goes into this daemon's Lease, so it must be an address that other nodes can reach"
            );
        }
        let is_cut_off = self.key_file.is_none() && kubernetes.fleet.is_none();
        let warning = "without --peer-key-file, drains, groups and weights reach no other daemon";
        Ok(Vec::from_iter(is_cut_off.then(|| warning.to_owned())))
    }
}
