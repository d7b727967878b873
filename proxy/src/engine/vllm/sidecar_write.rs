//! MoRI-IO WRITE in a sidecar. No worker registers there, and the flags about prefill may well be
//! unset or wrong. So where the legs are serial, decode is told what prefill says about itself.

use std::ops::Range;

use super::moriio::{Moriio, write_params};
use crate::{
    connector::{Connector, Delivery, Pair, PrefillParams, to_json},
    error::Fault,
    fleet::Slot,
};

pub(super) struct SidecarWrite;

/// Each of decode's params that prefill's answer may correct, and its name in that answer.
const FROM_ANSWER: [(&str, &str); 8] = [
    ("remote_host", "remote_host"),
    ("remote_handshake_port", "remote_handshake_port"),
    ("remote_notify_port", "remote_notify_port"),
    ("remote_dp_rank", "remote_dp_rank"),
    ("remote_dp_size", "remote_dp_size"),
    ("remote_dp_size_local", "remote_dp_size_local"),
    ("remote_tp_size", "tp_size"),
    ("tp_size", "tp_size"),
];

impl Connector for SidecarWrite {
    fn delivery(&self, _: &Slot) -> Delivery {
        Delivery::MoriioWrite
    }

    /// An address in the id would take the place of the one in the params.
    fn request_id(&self, pair: &Pair) -> String {
        pair.id.to_string()
    }

    fn prefill_params(&self, pair: &Pair) -> String {
        Moriio.prefill_params(pair)
    }

    fn read_answer(&self, pair: &Pair, answer: &[u8]) -> Result<Option<PrefillParams>, Fault> {
        Moriio.read_answer(pair, answer)
    }

    fn decode_params(&self, pair: &Pair, answer: Option<&PrefillParams>) -> Option<String> {
        let from_flags = write_params(pair, answer);
        let Some(answer) = answer else {
            return Some(to_json(&from_flags));
        };
        let mut params = serde_json::to_value(from_flags).ok()?;
        for (name, in_answer) in FROM_ANSWER {
            if let Some(Ok(value)) = answer.get(in_answer).map(serde_json::from_str) {
                params[name] = value;
            }
        }
        Some(to_json(&params))
    }

    fn any_partner_can_fetch(&self, _: &Pair, _: &PrefillParams) -> bool {
        false
    }

    fn release_ports_in(&self, answer: &PrefillParams) -> Option<Range<u32>> {
        answer.notify_ports()
    }
}
