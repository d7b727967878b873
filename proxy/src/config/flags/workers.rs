//! These flags say which workers there are, which connector they use and how they are paired.

use std::str::FromStr;

use anyhow::{Result, anyhow, ensure};
use clap::{Args, ValueEnum};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::EngineName;
use crate::{
    config::{ListenAddress, VllmVersion, values},
    net::{Endpoint, Host, parse_port},
    role::Role,
};

#[derive(Debug, Args)]
pub(crate) struct Workers {
    /// A gateway chooses each request's workers and matches its model. Nothing says beforehand how they run.
    #[arg(skip)]
    pub chosen_by_gateway: bool,
    /// Split each request into two legs: one request to a prefill worker and one to a decode worker
    #[arg(
        id = "vllm-pd-disaggregation",
        long,
        default_value_if("pd-disaggregation", "true", "true")
    )]
    pub disaggregated: bool,
    /// The same, as SGLang's router spells it; named workers are taken for SGLang's until they say, and --host defaults to 0.0.0.0
    #[arg(id = "pd-disaggregation", long)]
    expects_sglang: bool,
    /// The KV connector that vLLM workers use, or `sglang` to take named workers for SGLang's until they say
    #[arg(
        long,
        value_name = "CONNECTOR",
        default_value = "nixl",
        ignore_case = true
    )]
    pub kv_connector: ConnectorName,
    /// Address on which workers register over ZMQ, such as 0.0.0.0:36367
    #[arg(long, value_name = "HOST:PORT")]
    pub vllm_discovery_address: Option<ListenAddress>,
    /// Networks that may register workers [default: loopback, and the private networks of this host's interfaces]
    #[arg(long, value_name = "CIDR", num_args = 1.., value_delimiter = ',', value_parser = values::network)]
    pub discovery_allow: Vec<IpNet>,
    /// A prefill worker's URL, optionally followed by its bootstrap port or `none`; repeat for more workers
    #[arg(long, value_name = "URL [PORT]", num_args = 1..)]
    prefill: Vec<String>,
    /// A decode worker's URL; repeat for more workers
    #[arg(long, value_name = "URL", num_args = 1..)]
    decode: Vec<String>,
    /// Workers that serve whole requests, without --vllm-pd-disaggregation
    #[arg(long, value_name = "URL", num_args = 0..)]
    worker_urls: Vec<String>,
    /// Number of DP ranks behind each vLLM worker's URL; with MoRI-IO, the number on each node
    #[arg(long, value_name = "N", default_value = "1", value_parser = values::parallel_size)]
    pub intra_node_data_parallel_size: u16,
    /// Overrides --intra-node-data-parallel-size for prefill workers
    #[arg(long, value_name = "N", value_parser = values::parallel_size)]
    prefill_dp_size: Option<u16>,
    /// Overrides --intra-node-data-parallel-size for decode workers
    #[arg(long, value_name = "N", value_parser = values::parallel_size)]
    decode_dp_size: Option<u16>,
    /// The nodes of one MoRI-IO instance in rank order, each with the port of its API server if it
    /// has one; repeat for each instance
    #[arg(long, value_name = "HOST[:PORT],...", num_args = 1..)]
    pub moriio_nodes: Vec<Nodes>,
    /// The DP size that MoRI-IO instances are expected to register; any other size causes a warning
    #[arg(long, value_name = "N", value_parser = values::parallel_size)]
    pub moriio_dp_size: Option<u16>,
    /// Order of the legs in MoRI-IO WRITE, NIXL push and Mooncake; `auto` is concurrent where the proxy can free decode after a failure
    #[arg(long, value_name = "ORDER", default_value = "auto", ignore_case = true)]
    pub write_order: WriteOrder,
    /// Pair MoRI-IO workers although one has restarted at its old handshake port, for a vLLM that copes with that
    #[arg(long)]
    pub allow_stale_pairs: bool,
    /// Pair MoRI-IO READ workers whose TP sizes differ, which ends decode unless the model has MLA or no more KV heads than the smaller size
    #[arg(long)]
    pub allow_unequal_tp: bool,
    /// Send workers no request to compare their weights, --dtype and chat templates
    #[arg(long)]
    pub no_weights_probe: bool,
    /// Treat every worker as this vLLM release, whatever its /version says
    #[arg(long, value_name = "VERSION")]
    pub assume_vllm_version: Option<VllmVersion>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum ConnectorName {
    Nixl,
    Mooncake,
    #[value(aliases = ["mori-io", "mori_io"])]
    Moriio,
    Sglang,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum WriteOrder {
    Auto,
    Concurrent,
    Serial,
}

/// The nodes of one MoRI-IO instance, in rank order. Only the first one registers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Vec<String>", into = "Vec<String>")]
pub(crate) struct Nodes(pub Vec<(Host, Option<u16>)>);

impl TryFrom<Vec<String>> for Nodes {
    type Error = String;

    fn try_from(nodes: Vec<String>) -> Result<Self, String> {
        nodes.join(",").parse()
    }
}

impl From<Nodes> for Vec<String> {
    fn from(Nodes(nodes): Nodes) -> Self {
        let name = |(host, port)| match port {
            Some(port) => format!("{host}:{port}"),
            None => format!("{host}"),
        };
        nodes.into_iter().map(name).collect()
    }
}

impl FromStr for Nodes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // MoRI-IO is IPv4 only, so a colon always starts a port.
        let node = |text: &str| match text.split_once(':') {
            Some((host, port)) => Ok((host.parse()?, Some(parse_port(port)?))),
            None => Ok((text.parse()?, None)),
        };
        let nodes: Result<Vec<_>, &str> = text.split(',').map(node).collect();
        let nodes = nodes.map_err(|problem| format!("a node {problem}"))?;
        let [_, (_, second_port), rest @ ..] = &nodes[..] else {
            return Err("name at least two nodes, in a flag with commas between".into());
        };
        if rest
            .iter()
            .any(|(_, port)| port.is_some() != second_port.is_some())
        {
            return Err(
                "after the first, give every node a port, or none of them if they are headless"
                    .into(),
            );
        }
        Ok(Self(nodes))
    }
}

/// A worker that the operator names, in a flag or through the API.
pub(crate) struct NamedWorker {
    pub role: Role,
    pub endpoint: Endpoint,
    pub bootstrap_port: Option<u16>,
}

impl Workers {
    pub fn uses_moriio(&self) -> bool {
        self.disaggregated && self.kv_connector == ConnectorName::Moriio
    }

    /// What a worker that a flag, a pod or the API names is taken for, until it says what it is.
    pub fn expected_engine(&self) -> EngineName {
        if self.expects_sglang || self.kv_connector == ConnectorName::Sglang {
            EngineName::Sglang
        } else {
            EngineName::Vllm
        }
    }

    /// MoRI-IO's workers register themselves, so beside them only another engine's can be named.
    pub fn takes_named_workers(&self) -> bool {
        !self.uses_moriio() || self.expects_sglang
    }

    /// Those of the instance that registers with this API server, and this host for its transfers.
    pub fn nodes_of(&self, server: &Endpoint, transfer_host: &Host) -> Option<&Nodes> {
        self.moriio_nodes.iter().find(|Nodes(nodes)| {
            let (host, port) = &nodes[0];
            [&server.host, transfer_host].contains(&host)
                && port.is_none_or(|port| port == server.port)
        })
    }

    pub fn ranks_per_node(&self, role: Role) -> u16 {
        let for_role = match role {
            Role::Prefill => self.prefill_dp_size,
            Role::Decode => self.decode_dp_size,
            Role::Regular => None,
        };
        for_role.unwrap_or(self.intra_node_data_parallel_size)
    }

    /// `tls` is for URLs that name no scheme.
    pub fn named(&self, tls: bool) -> Result<Vec<NamedWorker>> {
        let mut named: Vec<NamedWorker> = Vec::new();
        let lists = [
            ("--prefill", Role::Prefill, &self.prefill),
            ("--decode", Role::Decode, &self.decode),
            ("--worker-urls", Role::Regular, &self.worker_urls),
        ];
        for (flag, role, words) in lists.into_iter().filter(|_| self.takes_named_workers()) {
            let mut words = words.iter().peekable();
            while let Some(url) = words.next() {
                let explain = |problem| anyhow!("{flag}: {url} {problem}");
                let endpoint = Endpoint::from_url_or_address(url, tls).map_err(explain)?;
                ensure!(
                    named.iter().all(|other| other.endpoint != endpoint),
                    "{flag}: {url} is named twice"
                );
                let is_port = |word: &&String| role == Role::Prefill && !word.contains([':', '.']);
                let bootstrap_port = match words.next_if(is_port) {
                    Some(port) if !port.eq_ignore_ascii_case("none") => {
                        Some(parse_port(port).map_err(explain)?)
                    }
                    _ => None,
                };
                named.push(NamedWorker {
                    role,
                    endpoint,
                    bootstrap_port,
                });
            }
        }
        Ok(named)
    }

    /// Fails if the flags contradict each other, and returns a warning for each flag that has no effect.
    pub fn check(&self) -> Result<Vec<String>> {
        let has_prefill_or_decode = !self.prefill.is_empty() || !self.decode.is_empty();
        let has_discovery = self.vllm_discovery_address.is_some();
        if self.disaggregated {
            ensure!(
                self.worker_urls.is_empty(),
                "--worker-urls is for plain balancing: with --vllm-pd-disaggregation, use --prefill and --decode"
            );
        } else {
            ensure!(
                !has_prefill_or_decode && !has_discovery,
                "--prefill, --decode and --vllm-discovery-address need --vllm-pd-disaggregation"
            );
        }
        ensure!(
            has_discovery || !self.uses_moriio(),
            "--kv-connector moriio needs --vllm-discovery-address, as only a registration gives a worker's transfer ports"
        );
        ensure!(
            self.uses_moriio() || (self.moriio_nodes.is_empty() && self.moriio_dp_size.is_none()),
            "--moriio-nodes and --moriio-dp-size need --kv-connector moriio"
        );
        self.named(false)?;

        let mut warnings = Vec::new();
        if has_prefill_or_decode && !self.takes_named_workers() {
            warnings.push("--prefill and --decode have no effect with MoRI-IO, whose workers register themselves".to_owned());
        }
        Ok(warnings)
    }
}
