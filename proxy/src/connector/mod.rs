//! What a connector puts on each leg. Everything here is pure: slots in, text out.

mod answer;
mod ids;
mod mooncake;
mod moriio;
mod nixl;
mod notify;

pub(crate) use self::{
    answer::PrefillParams,
    ids::{AttemptId, WorkerMark},
    mooncake::{bootstrap_port, read_bootstrap},
    notify::NotifyMessage,
};
use crate::{
    config::{ConnectorName, WriteOrder},
    error::Fault,
    fleet::Slot,
};

/// The two slots of one attempt.
#[derive(Clone)]
pub(crate) struct Pair {
    pub prefill: Slot,
    pub decode: Slot,
    pub id: AttemptId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    /// Decode's leg leaves after prefill has answered.
    Serial,
    Concurrent,
}

/// How a pair's KV moves, as far as ordering its legs and cleaning up after them depend on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Delivery {
    MoriioRead,
    MoriioWrite,
    /// Decode needs prefill's answer: NIXL pull, P2pNccl, and NIXL push until its engine is known.
    Fetched,
    NixlPush,
    Mooncake,
}

/// All that differs between connectors.
pub(crate) trait Connector {
    fn delivery(&self, pair: &Pair) -> Delivery;

    /// Both legs' `X-Request-Id`.
    fn request_id(&self, pair: &Pair) -> String {
        match [&pair.prefill, &pair.decode].map(|slot| slot.worker().spec.p2p_address.as_ref()) {
            [Some(prefill), Some(decode)] => pair.id.with_addresses(prefill, decode),
            _ => pair.id.to_string(),
        }
    }

    fn prefill_params(&self, pair: &Pair) -> String;

    /// `None` if prefill holds nothing that decode could use.
    fn read_answer(&self, pair: &Pair, answer: &[u8]) -> Result<Option<PrefillParams>, Fault>;

    /// `answer` is prefill's, unless the legs are concurrent.
    fn decode_params(&self, pair: &Pair, answer: Option<&PrefillParams>) -> Option<String>;

    /// What an answer says of the engine that gave it, if later legs can use that.
    fn engine_in(&self, _pair: &Pair, _answer: &PrefillParams) -> Option<String> {
        None
    }
}

pub(crate) fn named(name: ConnectorName) -> &'static dyn Connector {
    match name {
        ConnectorName::Nixl => &nixl::Nixl,
        ConnectorName::Mooncake => &mooncake::Mooncake,
        ConnectorName::Moriio => &moriio::Moriio,
    }
}

impl Delivery {
    pub fn order(self, pair: &Pair, wanted: WriteOrder) -> Order {
        // A WRITE decode leg whose prefill never runs keeps its blocks until it is sent `write_failed`.
        let takes_write_failed =
            pair.decode.member.notifiable && pair.prefill.member.capabilities.takes_notify_messages;
        match (self, wanted) {
            (Self::MoriioRead | Self::Fetched, _) | (_, WriteOrder::Serial) => Order::Serial,
            (Self::MoriioWrite, WriteOrder::Auto) if !takes_write_failed => Order::Serial,
            _ => Order::Concurrent,
        }
    }
}

fn to_json(params: &impl serde::Serialize) -> String {
    serde_json::to_string(params).expect("params have only string keys")
}
