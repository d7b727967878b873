//! What a sidecar is told beyond the proxy's own flags.

use std::{str::FromStr, time::Duration};

use clap::ValueEnum;
use ipnet::IpNet;

use super::EngineName;
use crate::{net::Host, role::Role};

#[derive(Debug)]
pub(crate) struct SidecarSettings {
    /// The port of this pod's rank 0. Every pod of a pool has the same ports.
    pub first_port: u16,
    pub first_decode_port: u16,
    /// How many ranks have a port of their own.
    pub ports: u16,
    /// The ranks of one prefill instance, which the sidecar chooses among.
    pub instance_ranks: u16,
    pub pod_address: Option<Host>,
    pub samples_prefill: bool,
    /// Present if prefill workers must be pods of this pool.
    pub pool: Option<(PoolGroup, PoolName)>,
    /// Whether a prefill worker must have a private address instead.
    pub only_private_prefill: bool,
    pub trusted_sidecars: Vec<IpNet>,
    pub prefill_retries: u32,
    pub prefill_retry_pause: Duration,
    pub bootstrap_port: Option<u16>,
    /// What workers are taken for, until they say what they are.
    pub engine: EngineName,
    pub write: Option<WriteSettings>,
    pub serves_metrics: bool,
    pub signs_own_certificate: bool,
    pub needs_tls_1_3: bool,
    /// The names of the TLS 1.2 suites that clients may use. If empty, they may use all.
    pub cipher_suites: Vec<String>,
    /// The workers that are reached by TLS, and those whose certificates are not checked.
    pub tls_roles: Vec<Role>,
    pub unverified_roles: Vec<Role>,
}

/// What MoRI-IO workers would otherwise say in their registrations.
#[derive(Debug)]
pub(crate) struct WriteSettings {
    /// Where prefill reaches this pod.
    pub own_host: Host,
    pub prefill: Instance,
    pub decode: Instance,
    pub tp_size: u16,
    pub dp_size: u16,
    pub ranks_per_node: u16,
    pub resolve_every: Duration,
    pub resolve_timeout: Duration,
}

#[derive(Debug)]
pub(crate) struct Instance {
    pub handshake_port: u16,
    pub notify_port: u16,
    /// In rank order. It is empty for an instance on one node.
    pub nodes: Vec<Host>,
}

impl SidecarSettings {
    /// Which of a sidecar's ports this is.
    pub fn index_of_port(&self, port: u16) -> Option<u16> {
        let index = port.checked_sub(self.first_port)?;
        (index < self.ports).then_some(index)
    }

    /// Which of its pod's ranks a server is, if each has a port of its own.
    pub fn rank_at_port(&self, port: u16) -> Option<u16> {
        self.index_of_port(port).filter(|_| self.ports > 1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum PoolGroup {
    #[value(name = "inference.networking.k8s.io")]
    Stable,
    #[value(name = "inference.networking.x-k8s.io")]
    Experimental,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PoolName {
    pub namespace: String,
    pub name: String,
}

impl FromStr for PoolName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (namespace, name) = text.split_once('/').unwrap_or(("default", text));
        let is_name = |part: &str| {
            let is_allowed = |b: u8| b.is_ascii_alphanumeric() || b"-.".contains(&b);
            !part.is_empty() && part.bytes().all(is_allowed)
        };
        let pool = Self {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
        };
        (is_name(namespace) && is_name(name))
            .then_some(pool)
            .ok_or("expected NAMESPACE/NAME, or a NAME in the namespace default")
    }
}
