//! Expands the registration of a MoRI-IO instance that spans several nodes.
//!
//! Such an instance registers only once, from its first node. The other nodes come from
//! `--moriio-nodes`.

use super::Invalid;
use crate::{
    config::{Nodes, Workers},
    fleet::{MoriioSpec, NodeSpan, WorkerSpec},
    net::Endpoint,
};

/// Returns one spec for each of the instance's API servers.
pub(super) fn api_servers(
    mut spec: WorkerSpec,
    flags: &Workers,
) -> Result<Vec<WorkerSpec>, Invalid> {
    let Some(mut moriio) = spec.moriio.take() else {
        return Ok(vec![spec]);
    };
    let names_this_instance = |Nodes(nodes): &&Nodes| {
        let (host, port) = &nodes[0];
        (*host == spec.endpoint.host || *host == moriio.host)
            && port.is_none_or(|port| port == spec.endpoint.port)
    };
    let named = flags.moriio_nodes.iter().find(names_this_instance);
    let nodes = named.map_or(&[][..], |Nodes(nodes)| nodes);
    let ranks_per_node = match (flags.ranks_per_node(spec.role), nodes.len()) {
        (1, 0) => moriio.dp_size,
        (1, count) => (usize::from(moriio.dp_size) / count) as u16,
        (stated, _) => stated,
    };
    if !nodes.is_empty() && usize::from(ranks_per_node) * nodes.len() != usize::from(moriio.dp_size)
    {
        return Err(Invalid {
            field: "dp_size",
            problem: "is not the nodes in --moriio-nodes times the ranks on each",
        });
    }
    if ranks_per_node < moriio.dp_size {
        moriio.span = Some(NodeSpan {
            ranks_per_node,
            hosts: nodes.iter().map(|(host, _)| host.clone()).collect(),
        });
    }

    let others = nodes
        .iter()
        .skip(1)
        .filter_map(|(host, port)| Some(Endpoint::new(host.clone(), (*port)?, spec.endpoint.tls)));
    let endpoints: Vec<_> = [spec.endpoint.clone()].into_iter().chain(others).collect();
    // If the other nodes are headless, the one API server serves all of the instance's ranks.
    let ranks_each = if endpoints.len() == 1 {
        moriio.dp_size
    } else {
        ranks_per_node
    };
    let server = |(index, endpoint)| WorkerSpec {
        moriio: Some(MoriioSpec {
            first_rank: index * ranks_each,
            ..moriio.clone()
        }),
        ..WorkerSpec::new(spec.role, endpoint, ranks_each)
    };
    Ok((0_u16..).zip(endpoints).map(server).collect())
}
