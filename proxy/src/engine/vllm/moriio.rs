//! The MoRI-IO connector. In READ, decode fetches the blocks that prefill's answer names. In WRITE,
//! prefill pushes them to decode. A wrong field here can hang or kill an engine.

use std::fmt::Display;

use serde::Serialize;

use crate::{
    connector::{Connector, Delivery, Pair, PrefillParams, TransferId, to_json},
    error::Fault,
    fleet::{MoriioMode, MoriioSpec, Slot},
    net::Host,
};

pub(super) struct Moriio;

fn instance(slot: &Slot) -> &MoriioSpec {
    let moriio = slot.worker().spec.moriio.as_ref();
    moriio.expect("a MoRI-IO fleet admits no other worker")
}

/// Params count ranks over the whole instance, while the rank header counts them within one API server.
fn instance_rank(slot: &Slot) -> u16 {
    instance(slot).first_rank + slot.rank
}

impl Connector for Moriio {
    fn delivery(&self, prefill: &Slot) -> Delivery {
        match instance(prefill).mode {
            MoriioMode::Read => Delivery::MoriioRead,
            MoriioMode::Write => Delivery::MoriioWrite,
        }
    }

    /// Some releases read the peer's address only here and others only in the params, so it goes in both.
    fn request_id(&self, pair: &Pair) -> String {
        let [prefill, decode] =
            [&pair.prefill, &pair.decode].map(|slot| &slot.worker().zmq_address);
        pair.id.with_addresses(prefill, decode)
    }

    fn prefill_params(&self, pair: &Pair) -> String {
        to_json(&Params::new(pair, None))
    }

    fn read_answer(&self, pair: &Pair, answer: &[u8]) -> Result<Option<PrefillParams>, Fault> {
        let is_usable = |params: &PrefillParams| {
            self.delivery(&pair.prefill) == Delivery::MoriioWrite || params.names_blocks()
        };
        Ok(PrefillParams::find(answer)?.filter(is_usable))
    }

    /// In WRITE, prefill writes only to the worker that its own leg named.
    fn any_partner_can_fetch(&self, pair: &Pair, _: &PrefillParams) -> bool {
        self.delivery(&pair.prefill) == Delivery::MoriioRead
    }

    fn decode_params(&self, pair: &Pair, answer: Option<&PrefillParams>) -> Option<String> {
        Some(match (self.delivery(&pair.prefill), answer) {
            (Delivery::MoriioRead, Some(answer)) => read_params(pair, answer),
            _ => to_json(&write_params(pair, answer)),
        })
    }
}

/// Decode's params in WRITE.
pub(super) fn write_params(pair: &Pair, answer: Option<&PrefillParams>) -> impl Serialize {
    // Prefill's own params would tie decode's rank to prefill's, so only the count is taken.
    let cached = answer.and_then(PrefillParams::cached_tokens);
    let decode = DecodeParams {
        remote_dp_rank: instance_rank(&pair.prefill),
        is_request_leader: true,
        remote_prefill_cached_tokens: cached.unwrap_or(0),
    };
    Params::new(pair, Some(decode))
}

/// Every `remote_*` member describes the other worker.
#[derive(Serialize)]
struct Params<'a> {
    do_remote_decode: bool,
    do_remote_prefill: bool,
    transfer_id: TransferId,
    /// Null, but the scheduler raises if these two are absent.
    remote_engine_id: (),
    remote_block_ids: (),
    remote_host: &'a Host,
    remote_handshake_port: u16,
    remote_notify_port: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    remote_port: Option<u16>,
    /// Releases differ in which of these two they read.
    remote_tp_size: u16,
    tp_size: u16,
    remote_dp_size: u16,
    #[serde(flatten)]
    nodes: Option<NodeParams<'a>>,
    #[serde(flatten)]
    decode: Option<DecodeParams>,
}

#[derive(Serialize)]
struct NodeParams<'a> {
    remote_hosts: &'a [Host],
    remote_dp_size_local: u16,
}

#[derive(Serialize)]
struct DecodeParams {
    remote_dp_rank: u16,
    /// Only one engine gets the leg, so it must notify prefill whatever its own rank.
    is_request_leader: bool,
    /// Without this, decode reports the whole prompt as a cache hit.
    remote_prefill_cached_tokens: u64,
}

impl<'a> Params<'a> {
    fn new(pair: &'a Pair, decode: Option<DecodeParams>) -> Self {
        let (recipient, peer) = match decode {
            Some(_) => (&pair.decode, &pair.prefill),
            None => (&pair.prefill, &pair.decode),
        };
        let numeric_ports = recipient.view.capabilities.needs_numeric_ports;
        let theirs = instance(peer);
        let named_nodes = theirs.span.as_ref().filter(|span| !span.hosts.is_empty());
        Self {
            do_remote_decode: decode.is_none(),
            do_remote_prefill: decode.is_some(),
            transfer_id: pair.id.transfer_id(),
            remote_engine_id: (),
            remote_block_ids: (),
            remote_host: &theirs.host,
            remote_handshake_port: theirs.handshake_port,
            remote_notify_port: theirs.notify_port,
            remote_port: numeric_ports.then_some(peer.worker().spec.endpoint.port),
            remote_tp_size: theirs.tp_size,
            tp_size: theirs.tp_size,
            remote_dp_size: theirs.dp_size,
            nodes: named_nodes.map(|span| NodeParams {
                remote_hosts: &span.hosts,
                remote_dp_size_local: span.ranks_per_node,
            }),
            decode,
        }
    }
}

/// Passes on all of prefill's params, and adds the members that older releases leave out.
fn read_params(pair: &Pair, answer: &PrefillParams) -> String {
    let theirs = instance(&pair.prefill);
    let numeric_ports = pair.decode.view.capabilities.needs_numeric_ports;
    let transfer_id = format_args!("\"{}\"", pair.id.transfer_id());
    let host = format_args!("\"{}\"", theirs.host);
    let lacks = |name| answer.get(name).is_none();
    let rank = instance_rank(&pair.prefill);
    let port = pair.prefill.worker().spec.endpoint.port;
    let members: [(_, &dyn Display); _] = [
        ("transfer_id", &transfer_id),
        ("remote_host", &host),
        ("remote_handshake_port", &theirs.handshake_port),
        ("remote_notify_port", &theirs.notify_port),
        ("tp_size", &theirs.tp_size),
        ("remote_dp_size", &theirs.dp_size),
        ("remote_dp_rank", &rank),
        ("remote_prefill_cached_tokens", &0),
        ("remote_port", &port),
    ];
    let needed = members.into_iter().filter(|&(name, _)| match name {
        "remote_handshake_port" | "remote_notify_port" => numeric_ports || lacks(name),
        "remote_port" => numeric_ports && lacks(name),
        _ => lacks(name),
    });
    answer.with(&needed.collect::<Vec<_>>())
}
