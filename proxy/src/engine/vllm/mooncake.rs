//! The Mooncake connector. Decode asks prefill's bootstrap server where the engine is, so the two
//! legs need to share only a transfer id and can be sent at once.

use std::{collections::BTreeMap, sync::Arc};

use serde::Deserialize;
use serde_json::json;

use crate::{
    config::MAX_PARALLEL_SIZE,
    connector::{Connector, Delivery, Pair, PrefillParams},
    error::Fault,
    fleet::{Slot, WorkerSpec},
    net::Endpoint,
};

pub(super) struct Mooncake;

pub(crate) fn bootstrap_port(prefill: &WorkerSpec) -> u16 {
    const VLLMS_DEFAULT: u16 = 8998;
    prefill.bootstrap_port.unwrap_or(VLLMS_DEFAULT)
}

/// Each rank's engine id, from the answer to `GET /query`. Ranks appear there as they start.
pub(crate) fn read_bootstrap(answer: &[u8]) -> Option<Vec<Option<Arc<str>>>> {
    #[derive(Deserialize)]
    struct Rank {
        engine_id: String,
    }
    let mut ranks: BTreeMap<u16, Rank> = serde_json::from_slice(answer).ok()?;
    ranks.retain(|&rank, engine| rank < MAX_PARALLEL_SIZE && engine.engine_id.len() <= 256);
    let count = ranks.last_key_value().map_or(0, |(last, _)| last + 1);
    let engine_of = |rank| Some(ranks.remove(&rank)?.engine_id.into());
    Some((0..count).map(engine_of).collect())
}

impl Connector for Mooncake {
    fn delivery(&self, _: &Slot) -> Delivery {
        Delivery::Mooncake
    }

    fn prefill_params(&self, pair: &Pair) -> String {
        json!({"do_remote_decode": true, "do_remote_prefill": false, "transfer_id": pair.id.transfer_id()}).to_string()
    }

    /// Prefill returns no params even when it holds the blocks.
    fn read_answer(&self, _: &Pair, answer: &[u8]) -> Result<Option<PrefillParams>, Fault> {
        Ok(Some(PrefillParams::find(answer)?.unwrap_or_default()))
    }

    fn any_partner_can_fetch(&self, _: &Pair, _: &PrefillParams) -> bool {
        true
    }

    fn decode_params(&self, pair: &Pair, _: Option<&PrefillParams>) -> Option<String> {
        let spec = &pair.prefill.worker().spec;
        let bootstrap = Endpoint::new(spec.endpoint.host.clone(), bootstrap_port(spec), false);
        let params = json!({
            "do_remote_decode": false, "do_remote_prefill": true, "transfer_id": pair.id.transfer_id(),
            "remote_bootstrap_addr": bootstrap.url(), "remote_engine_id": pair.prefill.engine()?,
            "remote_prefill_cached_tokens": 0,
        });
        Some(params.to_string())
    }
}
