//! These flags let a new process replace a running proxy without dropping its streams.

use clap::Args;

#[derive(Clone, Debug, Args)]
pub(crate) struct Takeover {
    /// Replace the pdproxy that holds these ports, or simply start if there is none
    #[arg(id = "takeover", long)]
    pub enabled: bool,
    /// After being replaced, wait for SIGTERM instead of exiting, so that a supervisor does not restart this process
    #[arg(id = "linger", long)]
    pub linger: bool,
    /// A name, such as the pod's UID, by which `pdproxy probe` tells this process from another on the same ports
    #[arg(long, value_name = "NAME")]
    pub instance: Option<String>,
}
