//! SGLang's hand-off. Both legs name prefill's bootstrap server, and a room there in which they meet.

use serde::Serialize;

use crate::{
    connector::{Connector, Delivery, Pair, PrefillParams, to_json},
    error::Fault,
    fleet::Slot,
    net::Host,
};

const DEFAULT_BOOTSTRAP_PORT: u16 = 8998;

pub(super) struct Rooms;

#[derive(Serialize)]
struct Params<'a> {
    bootstrap_host: &'a Host,
    bootstrap_port: u16,
    bootstrap_room: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    disagg_prefill_dp_rank: Option<u16>,
}

impl<'a> Params<'a> {
    fn of(pair: &'a Pair) -> Self {
        let (prefill, spec) = (&pair.prefill, &pair.prefill.worker().spec);
        let own_port = || prefill.view.info.launch.as_ref()?.bootstrap_port;
        // By default, prefill fails a request whose room does not leave its rank as the remainder.
        let (random, ranks) = (pair.id.hash() >> 2, u64::from(spec.dp_size));
        Self {
            bootstrap_host: &spec.endpoint.host,
            // The operator's port may be one that is mapped to the worker's own.
            bootstrap_port: spec
                .bootstrap_port
                .or_else(own_port)
                .unwrap_or(DEFAULT_BOOTSTRAP_PORT),
            bootstrap_room: random - random % ranks + u64::from(prefill.rank),
            disagg_prefill_dp_rank: None,
        }
    }
}

impl Connector for Rooms {
    fn delivery(&self, _: &Slot) -> Delivery {
        Delivery::Rendezvous
    }

    fn prefill_params(&self, pair: &Pair) -> String {
        to_json(&Params::of(pair))
    }

    /// Prefill answers once decode has the KV, or with 200 too if it was told to abort.
    fn read_answer(&self, _: &Pair, answer: &[u8]) -> Result<Option<PrefillParams>, Fault> {
        let marks = [
            r#""finish_reason":"abort""#,
            r#""finish_reason":{"type":"abort""#,
        ];
        if marks
            .iter()
            .any(|mark| memchr::memmem::find(answer, mark.as_bytes()).is_some())
        {
            return Err(Fault::ErrorEvent);
        }
        Ok(Some(PrefillParams::default()))
    }

    fn decode_params(&self, pair: &Pair, _: Option<&PrefillParams>) -> Option<String> {
        let prefill = &pair.prefill;
        Some(to_json(&Params {
            disagg_prefill_dp_rank: prefill.view.has_several_ranks().then_some(prefill.rank),
            ..Params::of(pair)
        }))
    }

    fn any_partner_can_fetch(&self, _: &Pair, _: &PrefillParams) -> bool {
        false
    }
}
