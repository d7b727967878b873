//! Describes a worker as it was registered or configured. A takeover passes these types to the next
//! process, so `cluster::takeover` limits how they may change.

use std::{fmt, ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    config::{Config, EngineName, NamedWorker, Workers},
    net::{Endpoint, Host},
    role::Role,
};

/// One API server.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct WorkerSpec {
    pub role: Role,
    #[serde(rename = "url")]
    pub endpoint: Endpoint,
    #[serde(default, skip_serializing_if = "EngineName::is_default")]
    pub engine: EngineName,
    /// `engine` and `dp_size` are the worker's own word, in the place of what it was named with.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_self_described: bool,
    /// The number of DP ranks that the server's rank header can name.
    pub dp_size: u16,
    /// Present in a MoRI-IO fleet, and in no other.
    pub moriio: Option<MoriioSpec>,
    /// The port of a prefill worker's bootstrap server, if the operator has given one.
    pub bootstrap_port: Option<u16>,
    /// The `host:port` where P2pNccl listens, if the worker's registration gave one.
    pub p2p_address: Option<String>,
    /// The group that its pod's label names.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<Arc<str>>,
    /// A request to a sidecar gave its name, so no public address of that name is dialled.
    #[serde(skip)]
    pub must_be_private: bool,
}

/// The instance that an API server belongs to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MoriioSpec {
    pub mode: MoriioMode,
    /// The node of rank 0.
    pub host: Host,
    /// On every node, each GPU listens at an offset from these two bases.
    pub handshake_port: u16,
    pub notify_port: u16,
    pub tp_size: u16,
    /// The DP size of the whole instance.
    pub dp_size: u16,
    /// The instance's rank that this API server calls 0.
    pub first_rank: u16,
    pub span: Option<NodeSpan>,
    /// Whether the worker registered in the format of vLLM 0.19.
    pub old_form: bool,
}

/// How an instance is spread over several nodes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct NodeSpan {
    pub ranks_per_node: u16,
    /// The nodes in rank order. The list is empty if the operator has not named them.
    pub hosts: Vec<Host>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum MoriioMode {
    Read,
    Write,
}

impl fmt::Display for MoriioMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Read => "READ",
            Self::Write => "WRITE",
        })
    }
}

impl WorkerSpec {
    pub fn new(role: Role, endpoint: Endpoint, dp_size: u16) -> Self {
        Self {
            role,
            endpoint,
            engine: EngineName::default(),
            is_self_described: false,
            dp_size,
            moriio: None,
            bootstrap_port: None,
            p2p_address: None,
            group: None,
            must_be_private: false,
        }
    }

    pub fn named(worker: NamedWorker, flags: &Workers) -> Self {
        let dp_size = flags.ranks_per_node(worker.role);
        Self {
            engine: flags.expected_engine(),
            bootstrap_port: worker.bootstrap_port,
            ..Self::new(worker.role, worker.endpoint, dp_size)
        }
    }

    /// The workers that the flags name.
    pub fn all_named(config: &Config) -> anyhow::Result<Vec<Self>> {
        let named = config.workers.named(config.access.worker_tls)?.into_iter();
        Ok(named
            .map(|worker| Self::named(worker, &config.workers))
            .collect())
    }

    /// Whether this is `named`, apart from what the worker has since said about itself.
    pub fn is_named_as(&self, named: &Self) -> bool {
        self == named
            || (self.is_self_described && *self == named.described_as(self.engine, self.dp_size))
    }

    pub fn described_as(&self, engine: EngineName, dp_size: u16) -> Self {
        Self {
            engine,
            dp_size,
            is_self_described: true,
            ..self.clone()
        }
    }

    /// Whether this is another API server of the instance whose first is `leader`.
    pub fn follows(&self, leader: &Self) -> bool {
        let both = self.moriio.as_ref().zip(leader.moriio.as_ref());
        both.is_some_and(|(own, first)| {
            own.first_rank > 0
                && MoriioSpec {
                    first_rank: 0,
                    ..own.clone()
                } == *first
        })
    }

    pub fn mode(&self) -> Option<MoriioMode> {
        self.moriio.as_ref().map(|moriio| moriio.mode)
    }

    /// Whether both are one server in one role, with its ranks at the same notify ports.
    pub fn is_notified_like(&self, other: &Self) -> bool {
        let (Some(own), Some(others)) = (&self.moriio, &other.moriio) else {
            return false;
        };
        let but_for_handshake = || MoriioSpec {
            handshake_port: own.handshake_port,
            ..others.clone()
        };
        self.endpoint == other.endpoint && self.role == other.role && *own == but_for_handshake()
    }

    /// Why the worker cannot be part of a fleet with these flags.
    pub fn config_conflict(&self, flags: &Workers) -> Option<&'static str> {
        let is_empty = |moriio: &MoriioSpec| moriio.tp_size == 0 || moriio.ranks_per_node() == 0;
        let has_no_ranks = self.dp_size == 0 || self.moriio.as_ref().is_some_and(is_empty);
        match (flags.disaggregated, self.role) {
            (true, Role::Regular) => Some("worker_type must be prefill or decode"),
            (false, Role::Prefill | Role::Decode) => {
                Some("prefill and decode workers need --vllm-pd-disaggregation")
            }
            _ if flags.uses_moriio() && self.moriio.is_none() && self.engine.is_default() => {
                Some("MoRI-IO workers must register themselves")
            }
            _ if !flags.uses_moriio() && self.moriio.is_some() => {
                Some("it needs --kv-connector moriio")
            }
            _ => has_no_ranks.then_some("it has no ranks"),
        }
    }
}

impl MoriioSpec {
    /// One for each TP rank of this DP rank.
    pub fn notify_ports(&self, rank_on_node: u16) -> Range<u32> {
        let tp_size = u32::from(self.tp_size);
        let first = u32::from(self.notify_port) + u32::from(rank_on_node) * tp_size;
        first..first + tp_size
    }

    pub fn zmq_address(&self) -> String {
        let (host, handshake, notify) = (&self.host, self.handshake_port, self.notify_port);
        format!("host:{host},handshake:{handshake},notify:{notify}")
    }

    pub fn has_dp_and_tp(&self) -> bool {
        self.dp_size > 1 && self.tp_size > 1
    }

    pub fn ranks_per_node(&self) -> u16 {
        self.span
            .as_ref()
            .map_or(self.dp_size, |span| span.ranks_per_node)
    }

    /// The node that runs one of this API server's ranks, if it is known, and the rank's place there.
    pub fn locate(&self, rank: u16) -> Option<(&Host, u16)> {
        let (rank, per_node) = (self.first_rank + rank, self.ranks_per_node());
        let hosts = self.span.as_ref().map(|span| &span.hosts);
        let named = hosts.and_then(|hosts| hosts.get(usize::from(rank / per_node)));
        let host = named.or((rank < per_node).then_some(&self.host))?;
        Some((host, rank % per_node))
    }
}

#[cfg(test)]
impl WorkerSpec {
    /// A MoRI-IO worker whose bases lie `offset` above the defaults.
    pub fn for_test(address: &str, dp_size: u16, tp_size: u16, offset: u16) -> Self {
        let endpoint = Endpoint::parse(address, false).unwrap();
        let moriio = MoriioSpec {
            mode: MoriioMode::Read,
            host: endpoint.host.clone(),
            handshake_port: 6301 + offset,
            notify_port: 61005 + offset,
            tp_size,
            dp_size,
            first_rank: 0,
            span: None,
            old_form: false,
        };
        Self {
            moriio: Some(moriio),
            ..Self::new(Role::Prefill, endpoint, dp_size)
        }
    }
}
