//! What a leg says about the other worker, read the way MoRI-IO reads it.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::sim::{Api, Mode, Role, SimConfig, engine::Engine, request::Request};

/// Messages carry this, so that the worker it describes can check it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Peer {
    pub hosts: Vec<IpAddr>,
    pub ranks_per_node: u16,
    pub handshake_port: u16,
    pub notify_port: u16,
    pub tp: u16,
    pub dp: u16,
}

impl Peer {
    pub fn of(config: &SimConfig) -> Self {
        let SimConfig {
            handshake_port,
            notify_port,
            tp,
            dp,
            ..
        } = *config;
        let hosts = config.hosts().to_vec();
        Self {
            ranks_per_node: dp / hosts.len() as u16,
            hosts,
            handshake_port,
            notify_port,
            tp,
            dp,
        }
    }

    /// NIXL and Mooncake address one rank, and know nothing of the others.
    pub fn one_rank(address: SocketAddr, tp: u16) -> Self {
        Self {
            hosts: vec![address.ip()],
            ranks_per_node: 1,
            handshake_port: 0,
            notify_port: address.port(),
            tp,
            dp: 1,
        }
    }

    pub fn host_of(&self, rank: u16) -> IpAddr {
        let node = usize::from(rank / self.ranks_per_node.max(1));
        *self.hosts.get(node).unwrap_or(&self.hosts[0])
    }

    pub fn notify_addresses(&self, rank: u16) -> impl Iterator<Item = SocketAddr> + use<> {
        let (host, per_node) = (self.host_of(rank), self.ranks_per_node.max(1));
        let first = self
            .notify_port
            .wrapping_add((rank % per_node).wrapping_mul(self.tp));
        (0..self.tp).map(move |tp| SocketAddr::new(host, first.wrapping_add(tp)))
    }
}

type Address = (IpAddr, u16, u16);

pub(crate) fn number(value: &Value) -> Option<u16> {
    value
        .as_u64()
        .and_then(|number| number.try_into().ok())
        .or_else(|| value.as_str()?.parse().ok())
}

fn from_zmq_address(text: &str) -> Option<Address> {
    let value = |key| text.split(',').find_map(|pair| pair.strip_prefix(key));
    Some((
        value("host:")?.parse().ok()?,
        value("handshake:")?.parse().ok()?,
        value("notify:")?.parse().ok()?,
    ))
}

/// Prefill's and decode's addresses in an engine's request id.
fn from_id(id: &str) -> Option<[Address; 2]> {
    let (prefill, rest) = id
        .split_once("___prefill_addr_")?
        .1
        .split_once("___decode_addr_")?;
    let ends_the_address = |&(at, _): &(usize, &str)| {
        let hex = rest
            .get(at + 1..at + 33)
            .is_some_and(|hex| hex.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f')));
        hex && matches!(rest.as_bytes().get(at + 33), None | Some(b'-'))
    };
    let end = rest.rmatch_indices('_').find(ends_the_address)?.0;
    Some([from_zmq_address(prefill)?, from_zmq_address(&rest[..end])?])
}

fn from_params(params: &Value) -> Option<Address> {
    let host = params["remote_host"].as_str()?.parse().ok()?;
    Some((
        host,
        number(&params["remote_handshake_port"])?,
        number(&params["remote_notify_port"])?,
    ))
}

/// Whether a READ leg for prefill was planned before this start. Real engines take so long to start
/// that such a leg meets a dead one, and never gets an answer with other ports than those in its id.
pub(crate) fn is_for_earlier_start(config: &SimConfig, request: &Request) -> bool {
    (config.mode, config.role) == (Mode::Read, Role::Prefill)
        && from_id(&request.engine_id()).is_some_and(|[(_, handshake_port, _), _]| {
            config.earlier_ports.contains(&handshake_port)
        })
}

/// `None` where a real engine would raise. Every release must be satisfied at once, so the id and
/// the params must both name the peer, and agree.
pub(crate) fn read(engine: &Engine, request: &Request, params: &Value) -> Option<Peer> {
    let config = &engine.config;
    let in_id = from_id(&request.engine_id()).map(|[prefill, decode]| {
        let (own, peer) = if config.role == Role::Prefill {
            (prefill, decode)
        } else {
            (decode, prefill)
        };
        engine.expect(
            (own.0, own.2) == (config.hosts()[0], config.notify_port) && config.has_had_port(own.1),
            "the id names another worker as this one",
        );
        peer
    });
    let explicit = from_params(params);
    let may_be_plain =
        config.plain_ids || (request.api == Api::Responses && !config.is_before_0_26());
    engine.expect(
        explicit.is_some() && (in_id == explicit || (in_id.is_none() && may_be_plain)),
        "the id and the params do not name the same peer",
    );
    if config.is_0_19() {
        let ports = ["remote_port", "remote_handshake_port", "remote_notify_port"];
        engine.expect(
            ports.iter().all(|key| params[key].is_u64()),
            "0.19 needs all three ports as numbers",
        );
    }

    let (host, handshake_port, notify_port) = in_id.or(explicit)?;
    let newer_key = number(&params["remote_tp_size"]).filter(|_| !config.is_before_0_35());
    let tp = newer_key
        .or(number(&params["tp_size"]))
        .unwrap_or(config.tp);
    let dp = number(&params["remote_dp_size"]).unwrap_or(1);
    let hosts = serde_json::from_value(params["remote_hosts"].clone())
        .ok()
        .filter(|hosts: &Vec<_>| !hosts.is_empty());
    let ranks_per_node = number(&params["remote_dp_size_local"]).unwrap_or(dp);
    Some(Peer {
        hosts: hosts.unwrap_or(vec![host]),
        ranks_per_node,
        handshake_port,
        notify_port,
        tp,
        dp,
    })
}
