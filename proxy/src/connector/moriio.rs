//! The MoRI-IO connector. In READ, decode fetches the blocks that prefill's answer names. In WRITE,
//! prefill pushes them to decode. A wrong field here can hang or kill an engine.

use serde::Serialize;
use serde_json::{Value, value::to_raw_value};

use super::{
    interface::{Connector, Delivery, Pair},
    params::{PrefillParams, to_json},
};
use crate::{
    endpoint::Host,
    error::Fault,
    fleet::{Mode, MoriioSpec, Slot},
};

pub(super) struct Moriio;

fn instance(slot: &Slot) -> &MoriioSpec {
    slot.worker()
        .spec
        .moriio
        .as_ref()
        .expect("a MoRI-IO fleet admits no other worker")
}

/// Params count ranks over the whole instance, while the rank header counts them within one API server.
fn instance_rank(slot: &Slot) -> u16 {
    instance(slot).first_rank + slot.rank
}

impl Connector for Moriio {
    fn delivery(&self, prefill: &Slot) -> Delivery {
        match instance(prefill).mode {
            Mode::Read => Delivery::MoriioRead,
            Mode::Write => Delivery::MoriioWrite,
        }
    }

    /// Some releases read the peer's address only here and others only in the params, so it goes in both.
    fn request_id(&self, pair: &Pair) -> String {
        pair.id.with_addresses(
            &instance(&pair.prefill).zmq_address(),
            &instance(&pair.decode).zmq_address(),
        )
    }

    fn prefill_params(&self, pair: &Pair) -> String {
        to_json(&Params::new(pair, &pair.prefill, &pair.decode, None))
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
        if let (Delivery::MoriioRead, Some(answer)) = (self.delivery(&pair.prefill), answer) {
            return Some(read_params(pair, answer));
        }
        // Prefill's own params would tie decode's rank to prefill's, so only the count is taken.
        let cached = answer.and_then(PrefillParams::cached_tokens);
        let decode = DecodeParams {
            remote_dp_rank: instance_rank(&pair.prefill),
            is_request_leader: true,
            remote_prefill_cached_tokens: cached.unwrap_or(0),
        };
        Some(to_json(&Params::new(
            pair,
            &pair.decode,
            &pair.prefill,
            Some(decode),
        )))
    }
}

/// Every `remote_*` member describes the other worker.
#[derive(Serialize)]
struct Params<'a> {
    do_remote_decode: bool,
    do_remote_prefill: bool,
    transfer_id: String,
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
    fn new(pair: &Pair, recipient: &Slot, peer: &'a Slot, decode: Option<DecodeParams>) -> Self {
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
            remote_port: recipient
                .member
                .capabilities
                .needs_numeric_ports
                .then_some(peer.worker().spec.endpoint.port),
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
    let numeric_ports = pair.decode.member.capabilities.needs_numeric_ports;
    let mut params = answer.0.clone();
    let mut supply = |key: &str, replace: bool, value: &dyn Fn() -> Value| {
        if (replace || answer.get(key).is_none())
            && let Ok(value) = to_raw_value(&value())
        {
            params.insert(key.to_owned(), value);
        }
    };
    supply("transfer_id", false, &|| pair.id.transfer_id().into());
    supply("remote_host", false, &|| theirs.host.to_string().into());
    supply("remote_handshake_port", numeric_ports, &|| {
        theirs.handshake_port.into()
    });
    supply("remote_notify_port", numeric_ports, &|| {
        theirs.notify_port.into()
    });
    supply("tp_size", false, &|| theirs.tp_size.into());
    supply("remote_dp_size", false, &|| theirs.dp_size.into());
    supply("remote_dp_rank", false, &|| {
        instance_rank(&pair.prefill).into()
    });
    supply("remote_prefill_cached_tokens", false, &|| 0.into());
    if numeric_ports {
        supply("remote_port", false, &|| {
            pair.prefill.worker().spec.endpoint.port.into()
        });
    }
    to_json(&params)
}
