//! NIXL. In pull, decode gets prefill's params as they are. In push it needs only to know prefill's
//! engine, so once one answer has named that, the legs can be concurrent.

use serde_json::{Map, Value};

use super::{Connector, Delivery, Pair, PrefillParams, to_json};
use crate::error::Fault;

pub(super) struct Nixl;

/// What stays the same for all of an engine's requests.
const ENGINE_KEYS: [&str; 7] = [
    "remote_engine_id",
    "remote_host",
    "remote_port",
    "tp_size",
    "pp_size",
    "dcp_size",
    "transfer_mode",
];

impl Connector for Nixl {
    fn delivery(&self, pair: &Pair) -> Delivery {
        if pair.prefill.engine().is_some() {
            Delivery::NixlPush
        } else {
            Delivery::Fetched
        }
    }

    fn prefill_params(&self, _: &Pair) -> String {
        r#"{"do_remote_decode":true,"do_remote_prefill":false,"remote_engine_id":null,"remote_block_ids":null,"remote_host":null,"remote_port":null}"#.to_owned()
    }

    fn read_answer(&self, pair: &Pair, answer: &[u8]) -> Result<Option<PrefillParams>, Fault> {
        // P2pNccl returns no params, and its decode leg finds the KV by the request's id.
        let pairs_by_id = pair.prefill.worker().spec.p2p_address.is_some();
        let params = PrefillParams::find(answer)?.filter(PrefillParams::names_blocks);
        Ok(params.or_else(|| pairs_by_id.then(PrefillParams::default)))
    }

    fn decode_params(&self, pair: &Pair, answer: Option<&PrefillParams>) -> Option<String> {
        if let Some(PrefillParams(params)) = answer {
            return (!params.is_empty()).then(|| to_json(params));
        }
        let mut params: Map<String, Value> = serde_json::from_str(pair.prefill.engine()?).ok()?;
        params.extend(
            [
                ("do_remote_prefill", true.into()),
                ("do_remote_decode", false.into()),
                ("remote_request_id", self.request_id(pair).into()),
                ("remote_prefill_cached_tokens", 0.into()),
            ]
            .map(|(key, value): (&str, Value)| (key.to_owned(), value)),
        );
        Some(to_json(&params))
    }

    fn engine_in(&self, pair: &Pair, answer: &PrefillParams) -> Option<String> {
        // vLLM marks the engines of a DP worker. If we do not pin its rank, the next may be another.
        let is_unpinned = pair.prefill.worker().spec.dp_size == 1
            && answer.get("remote_engine_id")?.contains("_dp");
        (answer.get("transfer_mode") == Some("\"push\"") && !is_unpinned).then(|| {
            let members = answer
                .0
                .iter()
                .filter(|(key, _)| ENGINE_KEYS.contains(&key.as_str()));
            to_json(&members.collect::<std::collections::BTreeMap<_, _>>())
        })
    }
}
