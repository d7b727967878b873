//! llm-d's `nixlv2`, which covers both NIXL and MoRI-IO READ. In both, decode gets prefill's params
//! unchanged, and only those params tell which of the two the workers run.

use std::ops::Range;

use super::{
    interface::{Connector, Delivery, Pair},
    nixl::Nixl,
    params::PrefillParams,
};
use crate::{config::MAX_PARALLEL_SIZE, error::Fault, fleet::Slot};

pub(super) struct NixlOrRead;

/// Stands in the fleet for the engine of a slot that has answered as MoRI-IO does.
const READ: &str = "moriio-read";

impl Connector for NixlOrRead {
    fn delivery(&self, prefill: &Slot) -> Delivery {
        match prefill.engine() {
            Some(READ) => Delivery::MoriioRead,
            _ => Nixl.delivery(prefill),
        }
    }

    /// NIXL ignores the transfer's id. MoRI-IO would make one up, which no `release` of ours names.
    fn prefill_params(&self, pair: &Pair) -> String {
        let (nixl, id) = (Nixl.prefill_params(pair), pair.id.transfer_id());
        format!(r#"{},"transfer_id":"{id}"}}"#, nixl.trim_end_matches('}'))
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
        match self.release_ports_in(answer) {
            Some(_) => Some(READ.to_owned()),
            None => Nixl.engine_in(pair, answer),
        }
    }

    fn release_ports_in(&self, answer: &PrefillParams) -> Option<Range<u32>> {
        // Ports keep the type that they were configured with, which may be a string.
        let number = |name| answer.get(name)?.trim_matches('"').parse::<u16>().ok();
        let size = |name| number(name).filter(|size| (1..=MAX_PARALLEL_SIZE).contains(size));
        let base = u32::from(number("remote_notify_port")?);
        let per_node = size("remote_dp_size_local").or(size("remote_dp_size"));
        let rank = number("remote_dp_rank").unwrap_or(0) % per_node.unwrap_or(1);
        let tp_size = u32::from(size("tp_size").unwrap_or(1));
        let first = base + u32::from(rank) * tp_size;
        Some(first..first + tp_size)
    }
}
