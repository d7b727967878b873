//! Describes the changes to a rank's prefix cache as vLLM's KV events.

use std::ops::Range;

use hyper::HeaderMap;
use serde::Serialize;
use serde_json::Value;

use crate::sim::{
    SimConfig,
    cache::{CacheChange, Chain, TOKENS_PER_BLOCK},
};

const BLOCK: usize = TOKENS_PER_BLOCK as usize;
/// vLLM gives this name to an engine's own cache, whatever the device.
const MEDIUM: &str = "GPU";

#[derive(Serialize)]
#[serde(tag = "type")]
pub(crate) enum Event {
    BlockStored {
        block_hashes: Vec<u64>,
        parent_block_hash: Option<u64>,
        token_ids: Vec<u32>,
        block_size: usize,
        lora_id: Option<u32>,
        medium: &'static str,
        lora_name: Option<String>,
        extra_keys: Vec<Option<Vec<String>>>,
        group_idx: u32,
        kv_cache_spec_kind: &'static str,
        #[serde(skip_serializing_if = "Option::is_none")]
        session_id: Option<String>,
    },
    BlockRemoved {
        block_hashes: [u64; 1],
        medium: &'static str,
        group_idx: u32,
    },
    AllBlocksCleared,
}

/// The events of one engine step, which make one message.
pub(crate) struct Step {
    /// How many of the prompt's tokens are still to be computed after this step.
    pub tokens_left: u64,
    pub events: Vec<Event>,
}

/// What events say about a request, apart from its blocks' hashes.
pub(crate) struct EventFields {
    tokens: Vec<u32>,
    session_id: Option<String>,
    adapter: Option<String>,
    salt: Option<String>,
    reports_hits: bool,
}

impl EventFields {
    pub fn new(config: &SimConfig, headers: &HeaderMap, body: &Value, tokens: Vec<u32>) -> Self {
        let text = |value: &Value| value.as_str().map(str::to_owned);
        // Python reads a header's bytes as Latin-1.
        let header = || {
            let bytes = headers.get("x-session-id")?.as_bytes();
            Some(bytes.iter().copied().map(char::from).collect())
        };
        let session_id = text(&body["session_id"])
            .or_else(header)
            .or_else(|| text(&body["vllm_xargs"]["session_id"]));
        Self {
            tokens,
            session_id: session_id.filter(|_| !config.is_before(30)),
            adapter: text(&body["model"]).filter(|model| *model != config.model),
            salt: text(&body["cache_salt"]),
            reports_hits: body["vllm_xargs"]["kv_cache_report_mode"] == "full",
        }
    }

    /// Splits a change into steps that each store at most `chunk_tokens`. A step may be empty.
    pub fn steps(
        &self,
        chain: &Chain,
        change: &CacheChange,
        chunk_tokens: Option<u64>,
    ) -> Vec<Step> {
        let (hits, blocks) = (change.cached_tokens as usize / BLOCK, chain.blocks.len());
        let chunk = chunk_tokens.map_or(blocks, |tokens| tokens as usize / BLOCK);
        // A prompt that is longer than the whole cache evicts its own end, which comes last.
        let (evicted, overflow) = change
            .evicted
            .split_at(change.evicted.len() - change.overflow);
        let mut evicted = evicted.iter();
        let mut events = Vec::new();
        if self.reports_hits && hits > 0 {
            events.push(self.stored(chain, 0..hits));
        }
        let mut steps = Vec::new();
        for start in (hits..blocks).step_by(chunk.max(1)) {
            let end = blocks.min(start + chunk.max(1));
            events.extend(evicted.by_ref().take(end - start).map(removed));
            events.push(self.stored(chain, start..end));
            if end < blocks {
                steps.push(Step {
                    tokens_left: chain.tokens - (end * BLOCK) as u64,
                    events: std::mem::take(&mut events),
                });
            }
        }
        events.extend(overflow.iter().map(removed));
        steps.push(Step {
            tokens_left: 0,
            events,
        });
        steps
    }

    fn stored(&self, chain: &Chain, blocks: Range<usize>) -> Event {
        let extra_keys = blocks.clone().map(|block| {
            let salt = self.salt.iter().filter(|_| block == 0);
            let keys: Vec<_> = self.adapter.iter().chain(salt).cloned().collect();
            (!keys.is_empty()).then_some(keys)
        });
        Event::BlockStored {
            parent_block_hash: chain.blocks[..blocks.start].last().copied(),
            token_ids: self.tokens[blocks.start * BLOCK..blocks.end * BLOCK].to_vec(),
            block_hashes: chain.blocks[blocks].to_vec(),
            block_size: BLOCK,
            lora_id: self.adapter.as_ref().map(|_| 1),
            medium: MEDIUM,
            lora_name: self.adapter.clone(),
            extra_keys: extra_keys.collect(),
            group_idx: 0,
            kv_cache_spec_kind: "full_attention",
            session_id: self.session_id.clone(),
        }
    }
}

/// vLLM reports each evicted block in an event of its own.
fn removed(&hash: &u64) -> Event {
    Event::BlockRemoved {
        block_hashes: [hash],
        medium: MEDIUM,
        group_idx: 0,
    }
}
