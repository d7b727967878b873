//! MoRI-IO's ids, params and notify messages. A wrong field here can hang or kill an engine.

use std::ops::Range;

use serde::Serialize;
use serde_json::value::to_raw_value;

use super::{Order, Pair, PrefillParams};
use crate::{
    config::WriteOrder,
    fleet::{Mode, Slot},
};

pub(crate) fn mode(pair: &Pair) -> Mode {
    pair.prefill.worker().spec.moriio.mode
}

pub(crate) fn order(pair: &Pair, wanted: WriteOrder) -> Order {
    // A decode leg whose prefill never runs keeps its blocks until it is sent `write_failed`.
    let can_clean_up =
        pair.decode.member.notifiable && pair.prefill.member.abilities.takes_notify_messages;
    match (mode(pair), wanted) {
        (Mode::Write, WriteOrder::Concurrent) => Order::Concurrent,
        (Mode::Write, WriteOrder::Auto) if can_clean_up => Order::Concurrent,
        _ => Order::Serial,
    }
}

/// Each worker parses its peer's address out of this. Some releases read only this and others only
/// the params, so the address goes both ways.
pub(crate) fn request_id(pair: &Pair) -> String {
    let [prefill, decode] =
        [&pair.prefill, &pair.decode].map(|slot| slot.worker().spec.moriio.zmq_address());
    format!(
        "___prefill_addr_{prefill}___decode_addr_{decode}_{}",
        pair.id
    )
}

fn transfer_id(pair: &Pair) -> String {
    format!("tx-{}", pair.id)
}

/// Every `remote_*` member describes the other worker.
#[derive(Serialize)]
struct Params {
    do_remote_decode: bool,
    do_remote_prefill: bool,
    transfer_id: String,
    /// Null, but the scheduler raises if these two are absent.
    remote_engine_id: (),
    remote_block_ids: (),
    remote_host: String,
    remote_handshake_port: u16,
    remote_notify_port: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    remote_port: Option<u16>,
    /// Releases differ in which of these two they read.
    remote_tp_size: u16,
    tp_size: u16,
    remote_dp_size: u16,
    #[serde(flatten)]
    decode: Option<DecodeParams>,
}

#[derive(Serialize)]
struct DecodeParams {
    remote_dp_rank: u16,
    /// Only one engine gets the leg, so it must notify prefill whatever its own rank.
    is_request_leader: bool,
    /// Without this, decode reports the whole prompt as a cache hit.
    remote_prefill_cached_tokens: u64,
}

impl Params {
    fn new(pair: &Pair, recipient: &Slot, peer: &Slot, decode: Option<DecodeParams>) -> Self {
        let spec = &peer.worker().spec;
        Self {
            do_remote_decode: decode.is_none(),
            do_remote_prefill: decode.is_some(),
            transfer_id: transfer_id(pair),
            remote_engine_id: (),
            remote_block_ids: (),
            remote_host: spec.moriio.host.to_string(),
            remote_handshake_port: spec.moriio.handshake_port,
            remote_notify_port: spec.moriio.notify_port,
            remote_port: recipient
                .member
                .abilities
                .needs_numeric_ports
                .then_some(spec.endpoint.port),
            remote_tp_size: spec.moriio.tp_size,
            tp_size: spec.moriio.tp_size,
            remote_dp_size: spec.dp_size,
            decode,
        }
    }
}

fn to_json(params: &impl Serialize) -> String {
    serde_json::to_string(params).expect("params have only string keys")
}

pub(crate) fn prefill_params(pair: &Pair) -> String {
    to_json(&Params::new(pair, &pair.prefill, &pair.decode, None))
}

/// Whether decode can find the prompt's KV with these. In READ, params that name no blocks would
/// have it read nothing and still count the prompt as computed.
pub(crate) fn names_blocks(pair: &Pair, answer: &PrefillParams) -> bool {
    let blocks = answer.get("remote_block_ids");
    mode(pair) == Mode::Write
        || (answer.get("remote_engine_id").is_some()
            && blocks.is_some_and(|list| list.contains(|c: char| c.is_ascii_digit())))
}

/// `answer` is prefill's, unless the legs are concurrent.
pub(crate) fn decode_params(pair: &Pair, answer: Option<&PrefillParams>) -> String {
    match (mode(pair), answer) {
        (Mode::Read, Some(answer)) => read_params(pair, answer),
        // Prefill's own params would tie decode's rank to prefill's, so only the count is taken.
        _ => {
            let cached = answer.and_then(|answer| answer.get("remote_prefill_cached_tokens"));
            let decode = DecodeParams {
                remote_dp_rank: pair.prefill.rank,
                is_request_leader: true,
                remote_prefill_cached_tokens: cached
                    .and_then(|text| text.parse().ok())
                    .unwrap_or(0),
            };
            to_json(&Params::new(
                pair,
                &pair.decode,
                &pair.prefill,
                Some(decode),
            ))
        }
    }
}

/// Prefill's params whole, with what older releases leave out of them.
fn read_params(pair: &Pair, answer: &PrefillParams) -> String {
    let spec = &pair.prefill.worker().spec;
    let numeric_ports = pair.decode.member.abilities.needs_numeric_ports;
    let mut params = answer.0.clone();
    let mut supply = |key: &str, replace: bool, value: &dyn Fn() -> serde_json::Value| {
        if (replace || answer.get(key).is_none())
            && let Ok(value) = to_raw_value(&value())
        {
            params.insert(key.to_owned(), value);
        }
    };
    supply("transfer_id", false, &|| transfer_id(pair).into());
    supply("remote_host", false, &|| {
        spec.moriio.host.to_string().into()
    });
    supply("remote_handshake_port", numeric_ports, &|| {
        spec.moriio.handshake_port.into()
    });
    supply("remote_notify_port", numeric_ports, &|| {
        spec.moriio.notify_port.into()
    });
    supply("tp_size", false, &|| spec.moriio.tp_size.into());
    supply("remote_dp_size", false, &|| spec.dp_size.into());
    supply("remote_dp_rank", false, &|| pair.prefill.rank.into());
    supply("remote_prefill_cached_tokens", false, &|| 0.into());
    if numeric_ports {
        supply("remote_port", false, &|| spec.endpoint.port.into());
    }
    to_json(&params)
}

/// A message that frees a transfer's blocks. Sent to the wrong role, it ends the listener for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Notice {
    /// To prefill: nobody will fetch these blocks.
    Release,
    /// To decode: nobody will write to these blocks.
    WriteFailed,
}

impl Notice {
    pub fn name(self) -> &'static str {
        match self {
            Self::Release => "release",
            Self::WriteFailed => "write_failed",
        }
    }

    pub fn recipient(self, pair: &Pair) -> &Slot {
        match self {
            Self::Release => &pair.prefill,
            Self::WriteFailed => &pair.decode,
        }
    }

    /// The notify port of every TP rank of the recipient's DP rank.
    pub fn ports(self, pair: &Pair) -> Range<u32> {
        let slot = self.recipient(pair);
        let moriio = &slot.worker().spec.moriio;
        let tp_size = u32::from(moriio.tp_size);
        let first = u32::from(moriio.notify_port) + u32::from(slot.rank) * tp_size;
        first..first + tp_size
    }

    pub fn encode(self, pair: &Pair) -> Vec<u8> {
        #[derive(Serialize)]
        struct Message {
            r#type: &'static str,
            transfer_id: String,
            #[serde(skip_serializing_if = "Option::is_none")]
            consumer_tp_size: Option<u8>,
        }
        let message = Message {
            r#type: self.name(),
            transfer_id: transfer_id(pair),
            consumer_tp_size: (self == Self::Release).then_some(1),
        };
        rmp_serde::to_vec_named(&message).expect("a vector takes any message")
    }
}
