//! The NIXL connector. In pull mode, decode gets prefill's params unchanged. In push mode it needs
//! only to know prefill's engine, so the legs can be concurrent once one answer has named that engine.

use std::{
    collections::BTreeMap,
    fmt::{Display, Write},
};

use serde_json::Value;

use crate::{
    connector::{Connector, Delivery, Pair, PrefillParams, to_json},
    error::Fault,
    fleet::Slot,
};

pub(super) struct Nixl;

/// The params that are the same for all of an engine's requests.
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
    fn delivery(&self, prefill: &Slot) -> Delivery {
        if prefill.engine().is_some() {
            Delivery::NixlPush
        } else {
            Delivery::AfterAnswer
        }
    }

    /// From vLLM 0.36, push pairs the legs by the transfer's id. Pull ignores it.
    fn prefill_params(&self, pair: &Pair) -> String {
        const PARAMS: &str = r#"{"do_remote_decode":true,"do_remote_prefill":false,"remote_engine_id":null,"remote_block_ids":null,"remote_host":null,"remote_port":null"#;
        let mut params = String::with_capacity(PARAMS.len() + 64);
        let id = pair.id.transfer_id();
        let _ = write!(params, r#"{PARAMS},"transfer_id":"{id}"}}"#);
        params
    }

    fn read_answer(&self, pair: &Pair, answer: &[u8]) -> Result<Option<PrefillParams>, Fault> {
        // P2pNccl returns no params, and its decode leg finds the KV by the request's id.
        let pairs_by_id = pair.prefill.worker().spec.p2p_address.is_some();
        let params = PrefillParams::find(answer)?.filter(PrefillParams::names_blocks);
        Ok(params.or_else(|| pairs_by_id.then(PrefillParams::default)))
    }

    fn decode_params(&self, pair: &Pair, answer: Option<&PrefillParams>) -> Option<String> {
        let id = pair.id.transfer_id();
        match answer {
            Some(params) if is_push(params) => {
                Some(params.with(&[("transfer_id", &format_args!("\"{id}\""))]))
            }
            Some(params) => params.as_json().map(str::to_owned),
            None => {
                let mut params = Value::Object(serde_json::from_str(pair.prefill.engine()?).ok()?);
                params["do_remote_prefill"] = true.into();
                params["do_remote_decode"] = false.into();
                params["remote_request_id"] = self.request_id(pair).into();
                params["remote_prefill_cached_tokens"] = 0.into();
                params["transfer_id"] = id.to_string().into();
                Some(to_json(&params))
            }
        }
    }

    /// P2pNccl sends the KV to the address in the request's id. Push pairs the legs by an id that,
    /// on Responses, names the decode worker.
    fn any_partner_can_fetch(&self, pair: &Pair, answer: &PrefillParams) -> bool {
        pair.prefill.worker().spec.p2p_address.is_none() && !is_push(answer)
    }

    fn engine_in(&self, pair: &Pair, answer: &PrefillParams) -> Option<String> {
        (is_push(answer) && !answer.is_from_unpinned_rank(&pair.prefill)).then(|| {
            let is_engines = |(key, _): &(_, _)| ENGINE_KEYS.contains(key);
            // Daemons compare this text, so its members are sorted.
            let sorted: BTreeMap<_, _> = answer.members().filter(is_engines).collect();
            let members = sorted
                .iter()
                .map(|(&key, value)| (key, value as &dyn Display));
            PrefillParams::default().with(&members.collect::<Vec<_>>())
        })
    }
}

fn is_push(answer: &PrefillParams) -> bool {
    answer.get("transfer_mode") == Some("\"push\"")
}
