//! One rank's prefix cache, and its queue of prompts to compute.

use std::{
    collections::{BTreeMap, HashMap},
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use serde_json::Value;
use tokio::time::Instant;

use crate::sim::{SimConfig, tokenizer};

pub(crate) const TOKENS_PER_BLOCK: u64 = 16;

/// A prompt as a cache sees it.
#[derive(Default)]
pub struct Chain {
    pub tokens: u64,
    /// Each whole block's hash covers all before it.
    pub(crate) blocks: Vec<u64>,
}

impl Chain {
    pub fn of(body: &Value) -> Self {
        Self::with_tokens(body, &tokenizer::render(body))
    }

    pub(crate) fn with_tokens(body: &Value, tokens: &[u32]) -> Self {
        let mut hasher = DefaultHasher::new();
        (&body["model"], &body["cache_salt"]).hash(&mut hasher);
        let blocks = tokens.chunks_exact(TOKENS_PER_BLOCK as usize).map(|block| {
            block.hash(&mut hasher);
            hasher.finish()
        });
        Self {
            tokens: tokens.len() as u64,
            blocks: blocks.collect(),
        }
    }
}

/// What storing a prompt did to a cache.
pub(crate) struct CacheChange {
    pub cached_tokens: u64,
    pub evicted: Vec<u64>,
    /// How many of the evicted blocks, at the end, are the prompt's own.
    pub overflow: usize,
}

/// Prompts are computed one at a time in order of arrival, so each one's hit is known as it comes.
#[derive(Default)]
pub struct RankCache {
    last_use: HashMap<u64, u64>,
    by_last_use: BTreeMap<u64, u64>,
    uses: u64,
    busy_until: Option<Instant>,
}

impl RankCache {
    pub fn cached_tokens(&self, chain: &Chain) -> u64 {
        chain
            .blocks
            .iter()
            .take_while(|block| self.last_use.contains_key(block))
            .count() as u64
            * TOKENS_PER_BLOCK
    }

    pub fn backlog(&self) -> Duration {
        self.busy_until
            .map_or(Duration::ZERO, |until| until - Instant::now())
    }

    /// Queues tokens to be computed, and returns when they will be done.
    pub(crate) fn enqueue(&mut self, tokens: u64, config: &SimConfig) -> Instant {
        let done = Instant::now() + self.backlog() + config.token_time * tokens as u32;
        self.busy_until = Some(done);
        done
    }

    pub(crate) fn store(&mut self, chain: &Chain, config: &SimConfig) -> CacheChange {
        let cached_tokens = self.cached_tokens(chain);
        // As in vLLM, a prompt's end is evicted before its beginning.
        for &block in chain.blocks.iter().rev() {
            self.uses += 1;
            if let Some(previous) = self.last_use.insert(block, self.uses) {
                self.by_last_use.remove(&previous);
            }
            self.by_last_use.insert(self.uses, block);
        }
        let capacity = (config.cache_tokens / TOKENS_PER_BLOCK) as usize;
        let mut evicted = Vec::new();
        while self.last_use.len() > capacity
            && let Some((_, block)) = self.by_last_use.pop_first()
        {
            self.last_use.remove(&block);
            evicted.push(block);
        }
        CacheChange {
            cached_tokens,
            evicted,
            overflow: chain.blocks.len().saturating_sub(capacity),
        }
    }
}
