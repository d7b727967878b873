//! Weighs fetching a prefix from the slot that has it against computing it again.

use std::time::Duration;

use tokio::time::Instant;

use super::working_set::{SLOTS_MEASURED, evicted_hits};
use crate::{
    fleet::{Now, Slot, SlotSet, Snapshot, pairing::fetching},
    role::Role,
    routing::{
        estimates::{Estimate, PromptSize},
        planner::{FetchAdvice, Suited},
    },
};

/// A fetch is given up once it has taken as long as it would save. From decode, which may be computing the prefix
/// while its streams wait, it is given up after this many times the usual, but no sooner than a quarter of that.
const PATIENCE: u64 = 8;
/// Decode has room to spare if a prompt would evict less than one part in this many of its length in hits.
const SPARE_PART: u64 = 8;

/// The prefill and the decode slot that have the most of a prompt, by their hashes, and how much.
pub(super) type Holders = [Option<(u64, u64)>; 2];

/// A slot that has the start of a prompt, and could hand it over now.
#[derive(Clone)]
pub(super) struct Source {
    slot: Slot,
    cached: u64,
    /// Its leg waits in its engine's queue like any other.
    wait: u64,
    /// The delays to a decode worker's streams, added up.
    harm: u64,
}

/// What a fetch to one slot would take, in units of work.
pub(super) struct Fetch<'a> {
    pub source: &'a Source,
    pub time: u64,
    /// What the slot must still compute.
    pub rest: u64,
    pub harm: u64,
}

impl Source {
    /// The prefill slot and the decode slot that have the most of a request's prompt.
    pub fn all_for(
        holders: Holders,
        suited: &Suited<'_>,
        gap: Option<Duration>,
        snapshot: &Snapshot,
        estimate: &Estimate,
        now: Now,
    ) -> [Option<Self>; 2] {
        let sets = [suited.slots(snapshot), suited.standalone(snapshot)];
        [0, 1].map(|role| {
            let (hash, cached) = holders[role]?;
            Self::of(sets[role].slot(hash)?, cached, gap, estimate, now)
        })
    }

    fn of(
        slot: &Slot,
        cached: u64,
        gap: Option<Duration>,
        estimate: &Estimate,
        now: Now,
    ) -> Option<Self> {
        let mut source = Self {
            slot: slot.clone(),
            cached,
            wait: slot.load.work_left(now),
            harm: 0,
        };
        if slot.view.role() == Role::Prefill {
            return Some(source);
        }
        // All ranks take each step together, so all of their sequences wait for what one computes.
        let (ranks, timing) = (&slot.worker().loads, &estimate.timing);
        let work = timing.work(PromptSize {
            tokens: cached + estimate.fetches.tokens_on_decode(),
            cached,
        });
        source.harm = work
            * ranks
                .iter()
                .map(|load| u64::from(load.requests()))
                .sum::<u64>();
        source.wait = slot.load.backlog();
        let has_sequence =
            (slot.load.max_sequences()).is_none_or(|most| slot.load.known_legs() < most);
        let keeps_promise = source.harm == 0 || gap.is_none_or(|gap| timing.time_for(work) < gap);
        (has_sequence && keeps_promise && !slot.load.is_overfull()).then_some(source)
    }

    /// `size` is the prompt as `slot` has it. `None` unless a fetch is possible, and costs less than it saves.
    fn fetch_to(&self, slot: &Slot, size: PromptSize, estimate: &Estimate) -> Option<Fetch<'_>> {
        let fetch = Fetch {
            source: self,
            time: self.wait
                + estimate.fetches.work(
                    self.cached.checked_sub(size.cached)?,
                    size.tokens,
                    &estimate.timing,
                ),
            rest: estimate.timing.work(PromptSize {
                cached: self.cached,
                ..size
            }),
            harm: self.harm,
        };
        (fetch.time + fetch.rest + fetch.harm < estimate.timing.work(size)
            && fetching::can_fetch(&self.slot, slot))
        .then_some(fetch)
    }

    /// `tokens_on` gives the length of a slot's prefix in its engine's tokens.
    pub fn advise(
        &self,
        slot: &Slot,
        size: PromptSize,
        estimate: &Estimate,
        tokens_on: impl FnOnce(&Slot) -> u64,
    ) -> Option<FetchAdvice> {
        let (fetch, timing) = (self.fetch_to(slot, size, estimate)?, &estimate.timing);
        let saves = timing.work(size) - fetch.rest;
        let patience = match self.slot.view.role() {
            Role::Decode if estimate.fetches.is_measured() => {
                (PATIENCE * fetch.time).clamp(saves / 4, saves)
            }
            _ => saves,
        };
        Some(FetchAdvice {
            source: self.slot.clone(),
            to: slot.load.hash,
            cached: self.cached,
            tokens: tokens_on(&self.slot),
            wait: timing.time_for(self.wait),
            saves: timing.time_for(saves),
            limit: timing.time_for(patience),
        })
    }
}

pub(super) fn cheapest<'a>(
    sources: &'a [Option<Source>; 2],
    slot: &Slot,
    size: PromptSize,
    estimate: &Estimate,
) -> Option<Fetch<'a>> {
    let fetches = sources
        .iter()
        .flatten()
        .filter_map(|source| source.fetch_to(slot, size, estimate));
    fetches.min_by_key(|fetch| fetch.time + fetch.rest + fetch.harm)
}

/// The hits that a fetched copy would push out of `slot`. If decode keeps prefixes for longer, they can be fetched back.
pub(super) fn hits_lost(
    sources: &[Option<Source>; 2],
    slot: &Slot,
    size: PromptSize,
    estimate: &Estimate,
    now: Instant,
) -> u64 {
    let lost = |slot| evicted_hits(slot, size, estimate, now);
    let [_, decode] = sources;
    lost(slot).min(
        decode
            .as_ref()
            .map_or(u64::MAX, |source| lost(&source.slot)),
    )
}

/// Whether decode keeps what is in use. Then a prompt that is fetched from it need not be held as a cold one is.
pub(super) fn has_room_to_spare(
    decode: &Slot,
    size: PromptSize,
    estimate: &Estimate,
    now: Instant,
) -> bool {
    evicted_hits(decode, size, estimate, now) < size.uncached() / SPARE_PART
}

/// Whether what a cold prompt would evict from `slot` stays on `decode`, and could be fetched back for little.
pub(super) fn loses_nothing(
    slot: &Slot,
    decode: &SlotSet,
    size: PromptSize,
    estimate: &Estimate,
    now: Instant,
) -> bool {
    let whole = PromptSize { cached: 0, ..size };
    let is_cheap = || {
        estimate
            .fetches
            .work(size.tokens, size.tokens, &estimate.timing)
            < estimate.timing.work(whole) / SPARE_PART
    };
    let keeps = |source: &Slot| {
        fetching::can_fetch(source, slot) && has_room_to_spare(source, size, estimate, now)
    };
    slot.view.fetches
        && estimate.fetches.is_measured()
        && is_cheap()
        && decode.slots_from_hash(0).take(SLOTS_MEASURED).all(keeps)
}

/// Whether fetching up to `cached` tokens from an idle source would be quicker than computing them.
pub(super) fn would_gain(size: PromptSize, cached: u64, estimate: &Estimate) -> bool {
    let Estimate {
        timing, fetches, ..
    } = estimate;
    let fetch = fetches.work(cached.saturating_sub(size.cached), size.tokens, timing);
    timing.pace().is_some()
        && fetch + timing.work(PromptSize { cached, ..size }) < timing.work(size)
}
