//! Describes a sidecar's workers from its flags, as they do not register.
//!
//! `Nodes` are given only in WRITE mode.

use std::net::IpAddr;

use super::nodes::Nodes;
use crate::{
    config::{Instance, SidecarSettings, WriteSettings},
    fleet::{MoriioMode, MoriioSpec, NodeSpan, WorkerSpec},
    net::{Endpoint, Host},
    role::Role,
};

/// The worker behind the sidecar's port with this index.
pub(super) fn decode(flags: &SidecarSettings, nodes: Option<&Nodes>, index: u16) -> WorkerSpec {
    let host = Host::Name("localhost".into());
    let tls = flags.tls_roles.contains(&Role::Decode);
    let endpoint = Endpoint::new(host, flags.first_decode_port + index, tls);
    let spec = WorkerSpec {
        engine: flags.engine,
        ..WorkerSpec::new(Role::Decode, endpoint, 1)
    };
    let Some((write, nodes)) = flags.write.as_ref().zip(nodes) else {
        return spec;
    };
    let rank = (flags.ports > 1).then_some(index);
    with_instance(spec, write, &write.decode, &nodes.decode, &nodes.own, rank)
}

pub(super) fn prefill(
    flags: &SidecarSettings,
    nodes: Option<&Nodes>,
    endpoint: Endpoint,
) -> Result<WorkerSpec, &'static str> {
    let host = endpoint.host.clone();
    let rank = flags.rank_at_port(endpoint.port);
    let ranks = rank.map_or(flags.instance_ranks, |_| 1);
    let spec = WorkerSpec {
        engine: flags.engine,
        bootstrap_port: flags.bootstrap_port,
        must_be_private: flags.only_private_prefill,
        ..WorkerSpec::new(Role::Prefill, endpoint, ranks)
    };
    let Some((write, nodes)) = flags.write.as_ref().zip(nodes) else {
        return Ok(spec);
    };
    let named = &write.prefill.nodes;
    let by_name = named.iter().position(|node| *node == host);
    let host = by_name.map_or(&host, |index| &nodes.prefill[index]);
    // Addresses in the flag may be those of another interface, but a pod's name gives its own.
    let has_names = named.iter().any(|node| matches!(node, Host::Name(_)));
    if matches!(host, Host::Ip(IpAddr::V6(_))) {
        return Err("is an IPv6 address, which MoRI-IO cannot use");
    }
    if has_names && !nodes.prefill.contains(host) {
        return Err("is none of --moriio-remote-hosts");
    }
    let spec = with_instance(spec, write, &write.prefill, &nodes.prefill, host, rank);
    Ok(spec)
}

/// The server on an instance's first node may have all of its ranks, and its metrics show how many it
/// really has. Any other has those of its own node. `rank` is set if it has only that one of them.
fn with_instance(
    spec: WorkerSpec,
    flags: &WriteSettings,
    instance: &Instance,
    nodes: &[Host],
    host: &Host,
    rank: Option<u16>,
) -> WorkerSpec {
    let node = nodes.iter().position(|node| node == host).unwrap_or(0) as u16;
    let moriio = MoriioSpec {
        mode: MoriioMode::Write,
        host: nodes.first().unwrap_or(host).clone(),
        handshake_port: instance.handshake_port,
        notify_port: instance.notify_port,
        tp_size: flags.tp_size,
        dp_size: flags.dp_size,
        first_rank: node * flags.ranks_per_node + rank.unwrap_or(0),
        span: (!nodes.is_empty()).then(|| NodeSpan {
            ranks_per_node: flags.ranks_per_node,
            hosts: nodes.to_vec(),
        }),
        old_form: false,
    };
    WorkerSpec {
        dp_size: match (rank, node) {
            (Some(_), _) => 1,
            (None, 0) => flags.dp_size,
            (None, _) => flags.ranks_per_node,
        },
        moriio: Some(moriio),
        ..spec
    }
}
