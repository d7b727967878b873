//! Describes the prefix index and the sessions to the process that takes over, and adds such a
//! record to a router. `cluster::takeover` says how the format may change between releases.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{
    Router, SessionUse,
    estimates::Estimate,
    prefix_index::{capacity_of, rounded_clock},
};
use crate::fleet::{PeriodRecords, PrefixCache, SlotsByHash};

/// With these bounds, a record fits into one message of a takeover.
const MAX_PREFIXES: usize = 1_000_000;
const MAX_PERIODS: usize = 1 << 15;
const MAX_SESSION_USES: usize = 1 << 18;

#[derive(Serialize, Deserialize)]
pub(crate) struct RouterRecord {
    caches: Vec<CacheRecord>,
    /// Each is a session, a model, a slot, the session's moves and its idle milliseconds.
    sessions: Vec<(u64, u64, u64, u32, u32)>,
    /// By family.
    #[serde(default)]
    estimates: Vec<(u64, Estimate)>,
}

#[derive(Serialize, Deserialize)]
struct CacheRecord {
    slot: u64,
    /// Each is a prefix's hash, and the tokens that have entered the cache since its last use.
    prefixes: Vec<(u64, u32)>,
    #[serde(default)]
    periods: PeriodRecords,
    max_sequences: Option<u32>,
}

impl Router {
    pub fn to_record(&self, slots: &SlotsByHash) -> RouterRecord {
        let uses = self.sessions.latest(usize::MAX);
        let latest = &uses[uses.len().saturating_sub(MAX_SESSION_USES)..];
        let sessions = latest.iter().map(|used| {
            (
                used.session,
                used.model,
                used.slot,
                used.moves,
                used.idle_ms,
            )
        });
        RouterRecord {
            caches: self.cache_records(slots),
            sessions: sessions.collect(),
            estimates: self.estimates.to_record(),
        }
    }

    fn cache_records(&self, slots: &SlotsByHash) -> Vec<CacheRecord> {
        let (mut caches, now) = (HashMap::new(), Instant::now());
        let periods = MAX_PERIODS / slots.iter().count().max(1);
        for load in slots.iter().map(|slot| &slot.load) {
            let record = CacheRecord {
                slot: load.hash,
                prefixes: self.reported_prefixes(&load.cache),
                periods: load
                    .cache
                    .recency()
                    .to_record(periods, rounded_clock(&load.cache), now),
                max_sequences: load.max_sequences(),
            };
            caches.insert(load.cache.id(), (&load.cache, record));
        }
        for (prefix, entry) in self.index.entries() {
            if let Some((cache, record)) = caches.get_mut(&entry.cache())
                && let age = entry.age(cache)
                && age < capacity_of(cache, &self.flags.load())
            {
                record.prefixes.push((prefix, age as u32));
            }
        }
        let mut records: Vec<_> = caches.into_values().map(|(_, record)| record).collect();
        // A prompt matches by the longest of its prefixes that is listed. So leaving some out
        // shortens each match a little, where leaving out a whole slot would lose its matches.
        let total: usize = records.iter().map(|record| record.prefixes.len()).sum();
        let step = total.div_ceil(MAX_PREFIXES).max(1);
        for record in &mut records {
            record.prefixes = record.prefixes.iter().copied().step_by(step).collect();
        }
        records
    }

    /// The successor needs these if the worker can no longer replay their events. Events give no
    /// ages, so each gets the mean age of what the cache holds.
    fn reported_prefixes(&self, cache: &PrefixCache) -> Vec<(u64, u32)> {
        let age = (capacity_of(cache, &self.flags.load()).min(cache.clock()) / 2) as u32;
        let prefixes = cache.read_reported(|reported| {
            let whole = reported.prefixes.iter().filter(|(_, held)| held.is_whole);
            whole.map(|(&prefix, _)| (prefix, age)).collect()
        });
        prefixes.unwrap_or_default()
    }

    /// Whatever concerns a slot that this process does not have is left out.
    pub fn add_record(&self, record: RouterRecord, slots: &SlotsByHash) {
        self.estimates.add_record(record.estimates);
        for CacheRecord {
            slot,
            prefixes,
            periods,
            max_sequences,
        } in record.caches
        {
            let Some(slot) = slots.get(slot) else {
                continue;
            };
            let (load, clock) = (&slot.load, rounded_clock(&slot.load.cache));
            load.set_max_sequences(load.max_sequences().or(max_sequences));
            load.cache
                .change_recency(|recency, _| recency.add_record(periods, clock, Instant::now()));
            for (prefix, age) in prefixes {
                self.index.restore(prefix, &slot.load.cache, age.into());
            }
        }
        for (session, model, slot, moves, idle_ms) in record.sessions {
            let used = SessionUse {
                session,
                model,
                slot,
                moves,
                idle_ms,
            };
            self.sessions.merge(used, slots);
        }
    }
}
