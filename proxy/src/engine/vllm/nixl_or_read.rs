//! llm-d's `nixlv2`, which covers both NIXL and MoRI-IO READ. In both, decode gets prefill's params
//! unchanged, and only those params tell which of the two the workers run.

use std::ops::Range;

use super::nixl::Nixl;
use crate::{
    connector::{Connector, Delivery, Pair, PrefillParams},
    error::Fault,
    fleet::Slot,
};

pub(super) struct NixlOrRead;

/// Stands in the fleet for the engine of a slot that has answered as MoRI-IO does.
const READ: &str = "moriio-read";

impl Connector for NixlOrRead {
    /// Only prefill's answer shows which it is.
    fn may_be_read(&self, _: &Slot) -> bool {
        true
    }

    fn delivery(&self, prefill: &Slot) -> Delivery {
        match prefill.engine() {
            Some(READ) => Delivery::MoriioRead,
            _ => Nixl.delivery(prefill),
        }
    }

    fn prefill_params(&self, pair: &Pair) -> String {
        Nixl.prefill_params(pair)
    }

    fn read_answer(&self, pair: &Pair, answer: &[u8]) -> Result<Option<PrefillParams>, Fault> {
        Nixl.read_answer(pair, answer)
    }

    fn decode_params(&self, pair: &Pair, answer: Option<&PrefillParams>) -> Option<String> {
        Nixl.decode_params(pair, answer)
    }

    fn any_partner_can_fetch(&self, pair: &Pair, answer: &PrefillParams) -> bool {
        Nixl.any_partner_can_fetch(pair, answer)
    }

    fn engine_in(&self, pair: &Pair, answer: &PrefillParams) -> Option<String> {
        match pair.release_ports {
            Some(_) => Some(READ.to_owned()),
            None => Nixl.engine_in(pair, answer),
        }
    }

    fn release_ports_in(&self, answer: &PrefillParams) -> Option<Range<u32>> {
        answer.notify_ports()
    }
}
