//! These flags attach the XDP program, which is off unless an interface is named.

use clap::Args;

use crate::config::values::at_least_one;

#[derive(Clone, Debug, Args)]
pub(crate) struct Xdp {
    /// Network interface to attach XDP to, in order to count workers' packets and drop unwanted SYNs
    #[arg(id = "xdp-interface", long, value_name = "NAME")]
    pub interface: Option<String>,
    /// Maximum number of new connections a second from one source address to the client port [default: no limit]
    #[arg(id = "xdp-syn-rate", long, value_name = "N", value_parser = at_least_one, requires = "xdp-interface")]
    pub syn_rate: Option<u32>,
    /// Attach XDP even if the interface carries RDMA
    #[arg(id = "xdp-allow-rdma", long, requires = "xdp-interface")]
    pub allow_rdma: bool,
}
