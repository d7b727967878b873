//! The command line, parsed once and handed down as typed values.

mod access;
mod failures;
mod limits;
mod node;
mod values;
mod version;

use clap::{Args, Parser, ValueEnum};
use ipnet::IpNet;

pub(crate) use self::{
    access::{Access, Key, Keys},
    failures::{Breaker, Deadlines, HealthChecks, Retries},
    limits::Limits,
    node::{Takeover, Xdp},
    values::ListenAddress,
    version::VllmVersion,
};

/// The node-level data plane for disaggregated vLLM.
#[derive(Debug, Parser)]
#[command(name = "pdproxy", version, args_override_self = true, after_help = OTHER_COMMANDS)]
pub(crate) struct Config {
    #[command(flatten, next_help_heading = "Serving")]
    pub serving: Serving,
    #[command(flatten, next_help_heading = "Workers")]
    pub workers: Workers,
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
    #[command(flatten, next_help_heading = "Upgrades")]
    pub takeover: Takeover,
    #[command(flatten, next_help_heading = "XDP")]
    pub xdp: Xdp,
}

const OTHER_COMMANDS: &str = "\
Other commands:
  pdproxy doctor [OPTIONS]  Say what this node can do, and how to fix each miss
  pdproxy probe             Ask one process whether it is ready or alive";

impl Config {
    /// What serving needs beyond each flag being valid.
    pub fn check(&self) -> anyhow::Result<()> {
        let workers = &self.workers;
        anyhow::ensure!(
            workers.vllm_pd_disaggregation
                && workers.kv_connector.is_some()
                && workers.vllm_discovery_address.is_some(),
            "--vllm-pd-disaggregation, --kv-connector moriio and --vllm-discovery-address are required"
        );
        Ok(())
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
    /// Least severe level that is logged
    #[arg(long, value_name = "LEVEL", default_value = "info", ignore_case = true)]
    pub log_level: LogLevel,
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

#[derive(Debug, Args)]
pub(crate) struct Workers {
    /// Run each request as a prefill leg and a decode leg
    #[arg(long)]
    vllm_pd_disaggregation: bool,
    /// The KV connector that the workers use
    #[arg(long, value_name = "CONNECTOR")]
    kv_connector: Option<Connector>,
    /// Where workers register over ZMQ, such as 0.0.0.0:36367
    #[arg(long, value_name = "HOST:PORT")]
    pub vllm_discovery_address: Option<ListenAddress>,
    /// Networks that may register workers
    #[arg(long, value_name = "CIDR", num_args = 1.., value_delimiter = ',', value_parser = values::network,
        default_value = "127.0.0.0/8,10.0.0.0/8,172.16.0.0/12,192.168.0.0/16,::1/128,fc00::/7")]
    pub discovery_allow: Vec<IpNet>,
    /// How a slot is chosen for each leg
    #[arg(long, default_value = "round_robin")]
    pub policy: PolicyName,
    /// Order of the legs in MoRI-IO WRITE; `auto` is concurrent where a failure can be cleaned up
    #[arg(long, value_name = "ORDER", default_value = "auto")]
    pub write_order: WriteOrder,
    /// Treat every worker as this vLLM release, whatever its /version says
    #[arg(long, value_name = "VERSION")]
    pub assume_vllm_version: Option<VllmVersion>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Connector {
    Moriio,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(crate) enum PolicyName {
    RoundRobin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum WriteOrder {
    Auto,
    Concurrent,
    Serial,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum EbpfMode {
    Auto,
    Require,
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum LogLevel {
    Debug,
    Info,
    #[value(alias = "warn")]
    Warning,
    Error,
    Critical,
}

#[cfg(test)]
impl Config {
    pub fn for_test(flags: &str) -> Self {
        let required = "pdproxy --vllm-pd-disaggregation --kv-connector moriio \
                        --vllm-discovery-address 127.0.0.1:0";
        Self::parse_from(required.split_whitespace().chain(flags.split_whitespace()))
    }
}
