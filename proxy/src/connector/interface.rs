//! The trait that each connector implements, and the types that it shares with a generation.

use std::ops::Range;

use super::{AttemptId, PrefillParams};
use crate::{config::WriteOrder, error::Fault, fleet::Slot};

/// The two slots of one attempt.
#[derive(Clone)]
pub(crate) struct Pair {
    pub prefill: Slot,
    pub decode: Slot,
    pub id: AttemptId,
    /// See [`Connector::release_ports_in`].
    pub release_ports: Option<Range<u32>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    /// The decode leg is sent after prefill has answered.
    Serial,
    /// Both legs are sent at once.
    Concurrent,
}

/// How the KV moves from prefill to decode. The order of the legs and their clean-up depend on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Delivery {
    MoriioRead,
    MoriioWrite,
    /// Decode needs prefill's answer: NIXL pull, P2pNccl, and NIXL push until its engine is known.
    AfterAnswer,
    NixlPush,
    Mooncake,
    /// Each leg waits until the other has come to the same room, and closing a leg frees its blocks.
    Rendezvous,
}

/// Everything that differs between connectors. "Params" are the JSON object that tells a leg of its transfer.
pub(crate) trait Connector: Sync {
    fn delivery(&self, prefill: &Slot) -> Delivery;

    fn may_be_read(&self, prefill: &Slot) -> bool {
        self.delivery(prefill) == Delivery::MoriioRead
    }

    /// The `X-Request-Id` of both legs.
    fn request_id(&self, pair: &Pair) -> String {
        match [&pair.prefill, &pair.decode].map(|slot| slot.worker().spec.p2p_address.as_ref()) {
            [Some(prefill), Some(decode)] => pair.id.with_addresses(prefill, decode),
            _ => pair.id.to_string(),
        }
    }

    fn prefill_params(&self, pair: &Pair) -> String;

    /// Reads prefill's answer. Returns `None` if prefill holds nothing that decode could use.
    fn read_answer(&self, pair: &Pair, answer: &[u8]) -> Result<Option<PrefillParams>, Fault>;

    /// `answer` is `None` if the legs are concurrent, as prefill has not answered yet.
    fn decode_params(&self, pair: &Pair, answer: Option<&PrefillParams>) -> Option<String>;

    /// Whether a decode worker other than the pair's can serve the request from these blocks.
    fn any_partner_can_fetch(&self, pair: &Pair, answer: &PrefillParams) -> bool;

    /// What an answer says about the engine that gave it, if later legs can use that. The pair
    /// must already have the answer's release ports.
    fn engine_in(&self, _pair: &Pair, _answer: &PrefillParams) -> Option<String> {
        None
    }

    /// Prefill's MoRI-IO notify ports, if it is its answer that must say where they are.
    fn release_ports_in(&self, _answer: &PrefillParams) -> Option<Range<u32>> {
        None
    }
}

impl Delivery {
    /// Whether a decode worker that begins after the hold would read reused blocks, and not notice.
    pub fn must_begin_within_hold(self, prefill: &Slot) -> bool {
        self == Self::MoriioRead && prefill.view.capabilities.hold_expires
    }

    pub fn order(self, prefill: &Slot, decode: &Slot, wanted: WriteOrder) -> Order {
        // A decode leg whose prefill never runs keeps its blocks, and only `write_failed` frees them.
        let can_free_decode = self == Self::MoriioWrite
            && decode.view.notifiable
            && prefill.view.capabilities.takes_notify_messages;
        match (self, wanted) {
            (Self::Rendezvous, _) => Order::Concurrent,
            (Self::MoriioRead | Self::AfterAnswer, _) | (_, WriteOrder::Serial) => Order::Serial,
            (_, WriteOrder::Auto) if !can_free_decode => Order::Serial,
            _ => Order::Concurrent,
        }
    }
}
