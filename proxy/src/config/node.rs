//! Flags for replacing a running proxy, and for XDP.

use clap::Args;

use super::values::at_least_one;

#[derive(Clone, Debug, Args)]
pub(crate) struct Takeover {
    /// Replace the pdproxy that holds these ports, or simply start if there is none
    #[arg(id = "takeover", long)]
    pub enabled: bool,
    /// Once replaced, wait for SIGTERM instead of exiting, so that no supervisor restarts us
    #[arg(id = "linger", long)]
    pub linger: bool,
    /// A name, such as the pod's UID, by which `pdproxy probe` reaches this very process
    #[arg(long, value_name = "NAME")]
    pub instance: Option<String>,
}

#[derive(Clone, Debug, Args)]
pub(crate) struct Xdp {
    /// Attach XDP here, to count workers' packets and drop unwanted SYNs
    #[arg(id = "xdp-interface", long, value_name = "NAME")]
    pub interface: Option<String>,
    /// Most new connections a second from one source to the client port [default: no limit]
    #[arg(id = "xdp-syn-rate", long, value_name = "N", value_parser = at_least_one, requires = "xdp-interface")]
    pub syn_rate: Option<u32>,
    /// Attach even if the interface carries RDMA
    #[arg(id = "xdp-allow-rdma", long, requires = "xdp-interface")]
    pub allow_rdma: bool,
}
