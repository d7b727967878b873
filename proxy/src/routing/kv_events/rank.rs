//! Applies one rank's events, and publishes the result to the policies.

use std::{cell::Cell, collections::HashMap};

use anyhow::{Context, Result, ensure};

use super::{blocks::Blocks, message};
use crate::{
    fleet::{PrefixCache, Reported},
    routing::prefix_index::PrefixIndex,
};

/// What is known of one rank. Dropping it returns the slot to the estimate.
pub(crate) struct Rank<'a> {
    cache: &'a PrefixCache,
    index: &'a PrefixIndex,
    /// What all ranks together have left of `--kv-events-bytes`.
    free_bytes: &'a Cell<usize>,
    taken_bytes: usize,
    blocks: Blocks,
    cache_id: u32,
    clock_at_first_event: Option<u64>,
}

impl<'a> Rank<'a> {
    pub fn new(
        cache: &'a PrefixCache,
        index: &'a PrefixIndex,
        free_bytes: &'a Cell<usize>,
    ) -> Self {
        Self {
            cache,
            index,
            free_bytes,
            taken_bytes: 0,
            blocks: Blocks::default(),
            cache_id: cache.id(),
            clock_at_first_event: None,
        }
    }

    /// Forgets every block, because some events are lost and may have removed any of them.
    pub fn start_again(&mut self) {
        self.clock_at_first_event = Some(self.cache.clock());
        // The estimate takes over for earlier prompts, and must not vouch for these.
        if let Some(reported) = self.unpublish()
            && reported.cache_id == self.cache.id()
        {
            for &prefix in reported.prefixes.keys() {
                self.list(prefix);
            }
        }
        self.blocks = Blocks::default();
        self.cache_id = self.cache.id();
    }

    pub fn apply(&mut self, payload: &[u8]) -> Result<()> {
        // The worker was flushed through the proxy or has been down.
        if self.cache_id != self.cache.id() {
            self.start_again();
        }
        message::for_each_event(payload, |event| self.blocks.apply(event))
            .context("it sent events in an unknown form")?;
        self.take_memory()?;
        if self.blocks.has_seen_tags {
            self.publish();
        }
        Ok(())
    }

    fn take_memory(&mut self) -> Result<()> {
        let available = self.free_bytes.get() + self.taken_bytes;
        let needed = self.blocks.bytes();
        ensure!(
            needed <= available,
            "its blocks do not fit into --kv-events-bytes"
        );
        self.free_bytes.set(available - needed);
        self.taken_bytes = needed;
        Ok(())
    }

    /// Shards fall back on the estimate while this holds the lock, so it does little else.
    fn publish(&mut self) {
        let changes = self.blocks.take_changes();
        let mut guard = self.cache.write_reported();
        let reported = guard.get_or_insert_with(|| {
            Box::new(Reported {
                prefixes: HashMap::new(),
                cache_id: self.cache_id,
                clock_at_last_event: 0,
                clock_at_first_event: self.clock_at_first_event,
            })
        });
        reported.clock_at_last_event = self.cache.clock();
        for &(prefix, held) in &changes {
            match held {
                Some(held) => reported.prefixes.insert(prefix, held),
                None => reported.prefixes.remove(&prefix),
            };
        }
        drop(guard);
        for (prefix, held) in changes {
            if held.is_some_and(|held| held.is_whole) {
                self.list(prefix);
            }
        }
    }

    /// Makes the cache a candidate for prompts with this prefix.
    fn list(&self, prefix: u64) {
        self.index
            .list_reported(prefix, self.cache, self.clock_at_first_event);
    }

    /// The caller frees the table, after the lock has been released.
    fn unpublish(&self) -> Option<Box<Reported>> {
        self.cache.write_reported().take()
    }
}

impl Drop for Rank<'_> {
    fn drop(&mut self) {
        self.unpublish();
        self.free_bytes.update(|free| free + self.taken_bytes);
    }
}
