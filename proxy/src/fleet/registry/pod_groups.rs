//! The groups of pods that each run one MoRI-IO instance. A takeover passes them on, in case Kubernetes is unreachable.

use serde::{Deserialize, Serialize};

use crate::{
    config::Nodes,
    net::{Endpoint, Host},
};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PodGroup {
    /// In rank order, from the leader's.
    pub nodes: Vec<PodNode>,
    pub is_leaving: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PodNode {
    pub host: Host,
    pub is_headless: bool,
    /// That of its API server, if it is stated. Otherwise it is the leader's.
    pub port: Option<u16>,
}

impl PodGroup {
    /// The nodes of the instance that registers with this API server, and this host for its transfers.
    pub fn nodes_of(
        groups: &[Self],
        server: &Endpoint,
        host: &Host,
    ) -> Result<Option<Nodes>, &'static str> {
        let is_led_by_it = |group: &&Self| {
            let is_leader = |node: &PodNode| {
                [&server.host, host].contains(&&node.host)
                    && node.port.is_none_or(|port| port == server.port)
            };
            group.nodes.first().is_some_and(is_leader)
        };
        let mut found: Vec<_> = groups.iter().filter(is_led_by_it).collect();
        // On the host's network, a new leader can have the address of one that is still being deleted.
        if found.iter().any(|group| !group.is_leaving) {
            found.retain(|group| !group.is_leaving);
        }
        let group = match found[..] {
            [] => return Ok(None),
            [group] => group,
            _ => {
                return Err(
                    "fits the leaders of two groups of pods: give each the annotation pdproxy/http-port",
                );
            }
        };
        let is_headless = group.nodes.iter().any(|node| node.is_headless);
        let node = |node: &PodNode| {
            (
                node.host.clone(),
                (!is_headless).then(|| node.port.unwrap_or(server.port)),
            )
        };
        Ok(Some(Nodes(group.nodes.iter().map(node).collect())))
    }
}
