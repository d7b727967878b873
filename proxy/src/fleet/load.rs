//! How much work each slot has. The unit is the time that prefill takes for one token.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{PrefixCache, Worker};

/// What any leg costs, however short.
const LEG: u64 = 64;
/// Tokens of a live sequence's context that weigh as much as one token to prefill.
const CONTEXT_PER_UNIT: u64 = 16;
/// A slot's legs are taken to be of this size until it has had a few.
const TYPICAL_LEG: u64 = 1024;
const PRIOR_LEGS: u64 = 4;
/// From this share of its KV blocks on, an engine is close to queueing or preempting.
const KV_PRESSURE_FROM: f64 = 0.9;
/// An engine with no free block counts as this many legs behind.
const LEGS_WHEN_FULL: f64 = 32.0;

/// What a leg adds to its slot's work.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cost {
    /// Tokens that the slot must prefill before the first output.
    pub uncached: u64,
    /// Tokens that it holds while it decodes.
    pub context: u64,
}

/// What an engine says of itself at `/metrics`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct LoadReport {
    /// Running and waiting.
    pub requests: u32,
    /// The share of its KV blocks in use.
    pub kv_usage: f64,
    pub kv_tokens: Option<u32>,
    pub lacks_prefix_cache: bool,
}

/// One slot's counters, shared by every thread. What a choice reads is on the first cache line.
#[repr(C, align(64))]
pub(crate) struct Load {
    /// A hash of the worker's address and the rank.
    pub hash: u64,
    own: AtomicU64,
    /// Work that the engine reports beyond ours.
    foreign: AtomicU64,
    /// Work that a new worker is only said to have, so that it is not flooded.
    handicap: AtomicU64,
    legs: AtomicU32,
    foreign_requests: AtomicU32,
    pub cache: PrefixCache,
    pub sessions: AtomicU32,
    legs_begun: AtomicU64,
    work_begun: AtomicU64,
    /// A moving average, in microseconds.
    first_output: AtomicU64,
}

/// A slot's own legs when its engine was asked for a report.
#[derive(Clone, Copy)]
pub(crate) struct LegCounts {
    legs: u32,
    legs_begun: u64,
}

impl Load {
    pub(super) fn new(hash: u64) -> Self {
        Self {
            hash,
            own: 0.into(),
            foreign: 0.into(),
            handicap: 0.into(),
            legs: 0.into(),
            foreign_requests: 0.into(),
            cache: PrefixCache::new(),
            sessions: 0.into(),
            legs_begun: 0.into(),
            work_begun: 0.into(),
            first_output: 0.into(),
        }
    }

    #[inline]
    pub fn work(&self) -> u64 {
        self.own.load(Relaxed) + self.foreign.load(Relaxed) + self.handicap.load(Relaxed)
    }

    /// This process's, reserved or running.
    pub fn legs(&self) -> u32 {
        self.legs.load(Relaxed)
    }

    /// From anyone.
    #[inline]
    pub fn requests(&self) -> u32 {
        self.legs()
            .saturating_add(self.foreign_requests.load(Relaxed))
    }

    pub fn legs_begun(&self) -> u64 {
        self.legs_begun.load(Relaxed)
    }

    /// How long its recent legs waited for their first output.
    pub fn first_output(&self) -> Option<Duration> {
        Some(self.first_output.load(Relaxed))
            .filter(|&micros| micros > 0)
            .map(Duration::from_micros)
    }

    pub fn record_first_output(&self, waited: Duration) {
        let (mean, micros) = (
            self.first_output.load(Relaxed),
            (waited.as_micros() as u64).max(1),
        );
        self.first_output.store(
            if mean == 0 {
                micros
            } else {
                (7 * mean + micros) / 8
            },
            Relaxed,
        );
    }

    #[inline]
    pub fn is_warming_up(&self) -> bool {
        self.handicap.load(Relaxed) > 0
    }

    pub(super) fn set_handicap(&self, work: u64) {
        self.handicap.store(work, Relaxed);
    }

    pub fn mark(&self) -> LegCounts {
        LegCounts {
            legs_begun: self.legs_begun(),
            legs: self.legs(),
        }
    }

    /// Takes in the part of a report that our own legs cannot explain. Ours are counted as they
    /// come and go, which no report can keep up with. Every daemon sees the same gaps between slots,
    /// so each heeds only its share: otherwise together they would fill a gap many times over.
    pub(super) fn absorb(
        &self,
        report: &LoadReport,
        asked: LegCounts,
        decodes: bool,
        daemons: u32,
    ) {
        let begun = self.legs_begun.load(Relaxed);
        let ours = u64::from(asked.legs) + (begun - asked.legs_begun);
        let requests = u64::from(report.requests).saturating_sub(ours);
        let mean_leg =
            (self.work_begun.load(Relaxed) + PRIOR_LEGS * TYPICAL_LEG) / (begun + PRIOR_LEGS);

        let kv_tokens = report.kv_tokens.filter(|_| decodes).unwrap_or(0);
        let context = (report.kv_usage * f64::from(kv_tokens)) as u64 / CONTEXT_PER_UNIT;
        let by_memory = context.saturating_sub(self.own.load(Relaxed));
        let pressure = (report.kv_usage - KV_PRESSURE_FROM).max(0.0) / (1.0 - KV_PRESSURE_FROM);
        let delay = (pressure * LEGS_WHEN_FULL * mean_leg as f64) as u64;

        self.foreign.store(
            (requests * mean_leg).max(by_memory) / u64::from(daemons) + delay,
            Relaxed,
        );
        self.foreign_requests
            .store(requests as u32 / daemons, Relaxed);
        self.cache.set_capacity(if report.lacks_prefix_cache {
            Some(0)
        } else {
            report.kv_tokens
        });
    }

    /// For an engine that has stopped reporting.
    pub(super) fn forget_report(&self) {
        self.foreign.store(0, Relaxed);
        self.foreign_requests.store(0, Relaxed);
    }
}

/// A leg's share of its slot's load, until dropped.
pub(crate) struct Reservation {
    pub worker: Arc<Worker>,
    rank: u16,
    uncached: u64,
    held: u64,
}

impl Reservation {
    pub(super) fn new(worker: Arc<Worker>, rank: u16, cost: Cost) -> Self {
        let (uncached, held) = (cost.uncached, LEG + cost.context / CONTEXT_PER_UNIT);
        let reservation = Self {
            worker,
            rank,
            uncached,
            held,
        };
        let load = reservation.load();
        load.legs.fetch_add(1, Relaxed);
        load.legs_begun.fetch_add(1, Relaxed);
        load.own.fetch_add(uncached + held, Relaxed);
        load.work_begun.fetch_add(uncached + held, Relaxed);
        reservation
    }

    fn load(&self) -> &Load {
        &self.worker.loads[usize::from(self.rank)]
    }

    /// The leg has its first output, so its prompt waits no longer.
    pub fn prefilled(&mut self) {
        let uncached = std::mem::take(&mut self.uncached);
        self.load().own.fetch_sub(uncached, Relaxed);
    }

    pub fn grow(&mut self, tokens: u64) {
        self.held += tokens / CONTEXT_PER_UNIT;
        self.load()
            .own
            .fetch_add(tokens / CONTEXT_PER_UNIT, Relaxed);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.load()
            .own
            .fetch_sub(self.uncached + self.held, Relaxed);
        self.load().legs.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::{Origin, WorkerSpec};

    fn worker() -> Arc<Worker> {
        Arc::new(Worker::new(
            WorkerSpec::for_test("10.0.0.1:8100", 1, 1, 0),
            Origin::Flag,
            None,
        ))
    }

    #[test]
    fn a_leg_weighs_its_prompt_until_its_first_output_and_then_its_growing_context() {
        let worker = worker();
        let mut leg = Reservation::new(
            worker.clone(),
            0,
            Cost {
                uncached: 1000,
                context: 1600,
            },
        );
        assert_eq!(worker.loads[0].work(), 1164);
        leg.prefilled();
        leg.grow(320);
        assert_eq!(worker.loads[0].work(), 184);
        drop(leg);
        assert_eq!((worker.loads[0].work(), worker.loads[0].legs()), (0, 0));
    }

    #[test]
    fn a_report_adds_only_what_our_own_legs_cannot_explain() {
        let worker = worker();
        let (load, leg) = (&worker.loads[0], || {
            Reservation::new(
                worker.clone(),
                0,
                Cost {
                    uncached: 960,
                    context: 0,
                },
            )
        });
        let before = leg();
        let asked = load.mark();
        drop((before, leg()));
        let work = |requests, kv_usage, decodes| {
            load.absorb(
                &LoadReport {
                    requests,
                    kv_usage,
                    kv_tokens: Some(160_000),
                    ..LoadReport::default()
                },
                asked,
                decodes,
                1,
            );
            load.work()
        };
        assert_eq!(work(2, 0.5, false), 0);
        assert_eq!(work(5, 0.5, false), 3 * 1024);
        assert_eq!(work(2, 0.5, true), 5000);
        assert_eq!(work(2, 1.0, false), 32 * 1024);
    }
}
