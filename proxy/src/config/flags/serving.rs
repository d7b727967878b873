//! These flags say where the proxy listens, how many threads serve, and which headers it adds for
//! clients.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use hyper::header::{HeaderName, HeaderValue, InvalidHeaderValue};

use crate::config::ListenAddress;

/// A takeover passes a descriptor for each client address, and makes room for this many.
pub(crate) const MAX_EXTRA_ADDRESSES: usize = 8;

#[derive(Debug, Args)]
pub(crate) struct Serving {
    /// Address that clients connect to
    #[arg(
        long,
        default_value = "127.0.0.1",
        default_value_if("pd-disaggregation", "true", "0.0.0.0")
    )]
    pub host: String,
    /// Port that clients connect to
    #[arg(long, default_value_t = 30000)]
    pub port: u16,
    /// More addresses that clients connect to, at most 8
    #[arg(long, value_name = "HOST:PORT", num_args = 1..)]
    pub also_listen: Vec<ListenAddress>,
    /// Address of the metrics listener
    #[arg(long, value_name = "HOST", default_value = "127.0.0.1")]
    pub prometheus_host: String,
    /// Port of the metrics listener
    #[arg(long, value_name = "PORT", default_value_t = 29000)]
    pub prometheus_port: u16,
    /// More addresses of the metrics listener, at most 8
    #[arg(long, value_name = "HOST:PORT", num_args = 1..)]
    pub prometheus_also_listen: Vec<ListenAddress>,
    /// Number of threads that serve requests [default: the usable CPUs, at most 8]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(pdproxy_ebpf::MAX_SHARDS)))]
    pub shards: Option<u32>,
    /// Whether to load the eBPF programs; with `require`, the proxy exits if one cannot be attached
    #[arg(long, value_name = "MODE", default_value = "auto", ignore_case = true)]
    pub ebpf: EbpfMode,
    /// Pass answers from this node's workers from socket to socket, past TCP; the cgroup v2 directory must hold them and the proxy
    #[arg(long, value_name = "DIR")]
    pub ebpf_redirect_cgroup: Option<PathBuf>,
    /// Serve clients only in HTTP/1
    #[arg(long)]
    pub disable_http2: bool,
    /// Headers that may hold a client's request id; the first one present is echoed as X-Request-Id
    #[arg(long, value_name = "HEADER", num_args = 0.., default_values = ["x-request-id", "x-correlation-id", "x-trace-id", "request-id"])]
    pub request_id_headers: Vec<HeaderName>,
    /// Origins whose web pages may read responses, or * for any [default: none]
    #[arg(long, value_name = "ORIGIN", num_args = 0.., value_delimiter = ',', value_parser = origin)]
    pub cors_allowed_origins: Vec<HeaderValue>,
}

/// Browsers send an origin in lower case, and without a final slash.
fn origin(text: &str) -> Result<HeaderValue, InvalidHeaderValue> {
    text.trim_end_matches('/').to_ascii_lowercase().parse()
}

impl Serving {
    pub fn shards(&self) -> u32 {
        // The standard library takes account of both the affinity mask and the cgroup's quota.
        let usable = || std::thread::available_parallelism().map_or(1, |n| n.get().min(8) as u32);
        self.shards.unwrap_or_else(usable)
    }

    pub fn check(&self) -> Result<()> {
        let lists = [&self.also_listen, &self.prometheus_also_listen];
        ensure!(
            lists.iter().all(|list| list.len() <= MAX_EXTRA_ADDRESSES),
            "--also-listen and --prometheus-also-listen each take at most {MAX_EXTRA_ADDRESSES} addresses"
        );
        Ok(())
    }

    pub fn client_address(&self) -> ListenAddress {
        ListenAddress::new(&self.host, self.port)
    }

    pub fn metrics_address(&self) -> ListenAddress {
        ListenAddress::new(&self.prometheus_host, self.prometheus_port)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum EbpfMode {
    Auto,
    Require,
    Off,
}
