//! Reads the `kv_transfer_params` in a prefill worker's answer, which tell decode where the KV is.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::error::Fault;

/// Values are kept as the worker wrote them.
#[derive(Default, Deserialize)]
pub(crate) struct PrefillParams(pub(super) BTreeMap<String, Box<RawValue>>);

impl PrefillParams {
    pub(super) fn find(answer: &[u8]) -> Result<Option<Self>, Fault> {
        #[derive(Deserialize)]
        struct Answer {
            kv_transfer_params: Option<PrefillParams>,
        }
        let answer: Answer = serde_json::from_slice(answer)
            .map_err(|_| Fault::Unusable("an answer that is not the expected JSON"))?;
        Ok(answer
            .kv_transfer_params
            .filter(|params| !params.0.is_empty()))
    }

    /// A member's raw value, unless it is absent or null.
    pub(super) fn get(&self, key: &str) -> Option<&str> {
        self.0
            .get(key)
            .map(|value| value.get())
            .filter(|&value| value != "null")
    }

    /// How many of the prompt's tokens prefill found in its cache. Releases before 0.31 do not say.
    pub fn cached_tokens(&self) -> Option<u64> {
        self.get("remote_prefill_cached_tokens")?.parse().ok()
    }

    /// If the params name no blocks, decode reads nothing but still takes the prompt as computed.
    pub(super) fn names_blocks(&self) -> bool {
        let has_block = |list: &str| list.contains(|c: char| c.is_ascii_digit());
        self.get("remote_engine_id").is_some()
            && self.get("remote_block_ids").is_some_and(has_block)
    }
}

pub(super) fn to_json(params: &impl serde::Serialize) -> String {
    serde_json::to_string(params).expect("params have only string keys")
}
