//! Expands the registration of a MoRI-IO instance that spans several nodes.
//!
//! Such an instance registers only once, from its first node. The other nodes come from
//! `--moriio-nodes`, or else from the worker API, or else from its pods.

use super::Invalid;
use crate::{
    config::{Nodes, Workers},
    fleet::{Fleet, MoriioSpec, NodeSpan, PodGroup, WorkerSpec},
    net::Endpoint,
    util::lock,
};

pub(super) fn find(spec: &WorkerSpec, fleet: &Fleet) -> Result<Option<Nodes>, Invalid> {
    let (Some(moriio), server) = (&spec.moriio, &spec.endpoint) else {
        return Ok(None);
    };
    let named = fleet
        .config()
        .workers
        .nodes_of(server, &moriio.host)
        .cloned();
    match named.or_else(|| fleet.settings.of_worker(&server.to_string()).nodes) {
        Some(nodes) => Ok(Some(nodes)),
        None => PodGroup::nodes_of(
            &lock(&fleet.registry.table).pod_groups,
            server,
            &moriio.host,
        )
        .map_err(|problem| Invalid {
            field: "http_address",
            problem,
        }),
    }
}

/// Returns one spec for each of the instance's API servers.
pub(super) fn api_servers(
    mut spec: WorkerSpec,
    nodes: Option<Nodes>,
    flags: &Workers,
) -> Result<Vec<WorkerSpec>, Invalid> {
    let Some(mut moriio) = spec.moriio.take() else {
        return Ok(vec![spec]);
    };
    let nodes = nodes.map_or(Vec::new(), |Nodes(nodes)| nodes);
    let ranks_per_node = match (flags.ranks_per_node(spec.role), nodes.len()) {
        (1, 0) => moriio.dp_size,
        (1, count) => (usize::from(moriio.dp_size) / count) as u16,
        (stated, _) => stated,
    };
    if !nodes.is_empty() && usize::from(ranks_per_node) * nodes.len() != usize::from(moriio.dp_size)
    {
        return Err(Invalid {
            field: "dp_size",
            problem: "is not the instance's nodes times the ranks on each: check --moriio-nodes, its `nodes` or its pods",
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
