//! The command line, parsed once and handed down as typed values.

mod access;
mod compat;
mod environment;
mod failures;
mod kubernetes;
mod limits;
mod node;
mod routing;
mod telemetry;
mod values;
mod version;
mod workers;

use std::ffi::OsString;

use anyhow::Result;
use clap::{Args, CommandFactory, FromArgMatches, Parser, ValueEnum};
use hyper::header::{HeaderName, HeaderValue};

pub(crate) use self::{
    access::{Access, Key, Keys},
    failures::{Breaker, Deadlines, HealthChecks, Retries},
    limits::Limits,
    node::{Takeover, Xdp},
    routing::{PolicyName, Routing},
    telemetry::{LogFormat, LogLevel, Telemetry},
    values::{ListenAddress, MAX_PARALLEL_SIZE, parallel_size},
    version::VllmVersion,
    workers::{ConnectorName, NamedWorker, Nodes, Workers, WriteOrder},
};

/// The node-level data plane for disaggregated vLLM.
#[derive(Debug, Parser)]
#[command(name = "pdproxy", version, args_override_self = true, after_help = OTHER_COMMANDS)]
pub(crate) struct Config {
    #[command(flatten, next_help_heading = "Serving")]
    pub serving: Serving,
    #[command(flatten, next_help_heading = "Workers")]
    pub workers: Workers,
    #[command(flatten, next_help_heading = "Kubernetes")]
    pub kubernetes: kubernetes::Kubernetes,
    #[command(flatten, next_help_heading = "Routing")]
    pub routing: Routing,
    #[command(flatten, next_help_heading = "Deadlines")]
    pub deadlines: Deadlines,
    #[command(flatten, next_help_heading = "Retries")]
    pub retries: Retries,
    #[command(flatten, next_help_heading = "Ejection")]
    pub breaker: Breaker,
    #[command(flatten, next_help_heading = "Health checks")]
    pub health: HealthChecks,
    #[command(flatten, next_help_heading = "Limits")]
    pub limits: Limits,
    #[command(flatten, next_help_heading = "Keys and TLS")]
    pub access: Access,
    #[command(flatten, next_help_heading = "Logs, metrics and traces")]
    pub telemetry: Telemetry,
    #[command(flatten, next_help_heading = "Upgrades")]
    pub takeover: Takeover,
    #[command(flatten, next_help_heading = "XDP")]
    pub xdp: Xdp,
}

const OTHER_COMMANDS: &str = "\
Other commands:
  pdproxy doctor [OPTIONS]  Say what this node can do, and how to fix each miss
  pdproxy probe             PlacementRequest one process whether it is ready or alive
  pdproxy status            Print a running proxy's workers as a table
  pdproxy worker-config     Print each MoRI-IO worker's --kv-transfer-config

Every flag can also come from a variable: PDPROXY_KV_HOLD_SECS=90 is --kv-hold-secs 90.";

impl Config {
    /// Reads the arguments and the environment, and also returns a warning for each flag that has
    /// no effect. On a flag that does not parse, it exits.
    pub fn load(mut arguments: Vec<OsString>) -> Result<(Self, Vec<String>)> {
        let command = Self::command().args(compat::arguments());
        environment::add_flags(&command, &mut arguments)?;
        let matches = command.get_matches_from(arguments);
        let config = Self::from_arg_matches(&matches)?;
        let warnings = [
            compat::check(&matches)?,
            config.workers.check()?,
            config.kubernetes.check(&config.workers)?,
            config.routing.check(config.workers.disaggregated)?,
        ]
        .concat();
        Ok((config, warnings))
    }
}

#[derive(Debug, Args)]
pub(crate) struct Serving {
    /// Address that clients connect to
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// Port that clients connect to
    #[arg(long, default_value_t = 30000)]
    pub port: u16,
    /// Address of the metrics listener
    #[arg(long, value_name = "HOST", default_value = "127.0.0.1")]
    pub prometheus_host: String,
    /// Port of the metrics listener
    #[arg(long, value_name = "PORT", default_value_t = 29000)]
    pub prometheus_port: u16,
    /// Serving threads [default: usable CPUs, at most 8]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(pdproxy_ebpf::MAX_SHARDS)))]
    shards: Option<u32>,
    /// Whether to load the kernel programs; `require` exits if one cannot be attached
    #[arg(long, value_name = "MODE", default_value = "auto")]
    pub ebpf: EbpfMode,
    /// Headers that may hold a client's request id; the first one present is echoed as X-Request-Id
    #[arg(long, value_name = "HEADER", num_args = 0.., default_values = ["x-request-id", "x-correlation-id", "x-trace-id", "request-id"])]
    pub request_id_headers: Vec<HeaderName>,
    /// Origins whose pages may read responses [default: any]
    #[arg(long, value_name = "ORIGIN", num_args = 0..)]
    pub cors_allowed_origins: Vec<HeaderValue>,
}

impl Serving {
    pub fn shards(&self) -> u32 {
        // The standard library heeds both the affinity mask and the cgroup's quota.
        let usable = || std::thread::available_parallelism().map_or(1, |n| n.get().min(8) as u32);
        self.shards.unwrap_or_else(usable)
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

impl Config {
    #[cfg(any(test, feature = "benchmarks"))]
    pub fn for_plain_workers(flags: &str) -> Self {
        Self::parse_from(["pdproxy"].into_iter().chain(flags.split_whitespace()))
    }

    #[cfg(any(test, fuzzing))]
    pub fn for_test(flags: &str) -> Self {
        let required = "pdproxy --vllm-pd-disaggregation --kv-connector moriio \
                        --vllm-discovery-address 127.0.0.1:0";
        Self::parse_from(required.split_whitespace().chain(flags.split_whitespace()))
    }
}
