//! Counts the work that each slot has, for the policies to compare. One unit of work is the time
//! that prefill takes for one token.

use std::{
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU32, AtomicU64,
            Ordering::{AcqRel, Relaxed},
        },
    },
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{progress::Progress, room::Limits};
use crate::fleet::{Now, PrefixCache};

/// This many tokens of a running sequence's context weigh as much as one token to prefill.
pub(crate) const CONTEXT_PER_UNIT: u64 = 16;
/// What any leg costs, however short.
pub(crate) const WORK_PER_LEG: u64 = 64;
/// A slot's legs are taken to be of this size until it has had a few.
const TYPICAL_LEG: u64 = 1024;
const TYPICAL_SLOWNESS: u32 = 64;
const PRIOR_LEGS: u64 = 4;
/// From this share of its KV blocks on, an engine is close to queueing or preempting.
const KV_PRESSURE_FROM: f64 = 0.9;
/// An engine with no free block counts as this many legs behind.
const LEGS_WHEN_FULL: f64 = 32.0;

/// What an engine reports at `/metrics`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct LoadReport {
    /// Requests that are running or waiting.
    pub requests: u32,
    /// The share of its KV blocks in use.
    pub kv_usage: f64,
    pub kv_tokens: Option<u32>,
    pub lacks_prefix_cache: bool,
    /// Its `--max-num-seqs`, once the daemon that reads its metrics has found that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_sequences: Option<u32>,
}

/// One slot's counters, shared by all threads. Those that policies read for every slot come first,
/// so that they share a cache line.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Load {
    /// A hash of the worker's address and the rank.
    pub hash: u64,
    own_work: AtomicU64,
    /// Work that other daemons' hints report.
    peer_work: AtomicU64,
    /// Work that the engine reports beyond this process's legs and its peers'.
    external_work: AtomicU64,
    /// Work that is added to a new worker's slots, so that they are not flooded.
    pub(super) warm_up_work: AtomicU64,
    legs: AtomicU32,
    peer_legs: AtomicU32,
    external_requests: AtomicU32,
    /// How long the slot takes over a unit of work. A typical slot has `TYPICAL_SLOWNESS`.
    slowness: AtomicU32,
    /// The number of sessions that `sticky_least_loaded` has assigned to the slot.
    pub sessions: AtomicU32,
    pub cache: PrefixCache,
    progress: Progress,
    /// The prompt tokens that this process's legs have yet to compute. They are part of `own_work`.
    pub(super) own_backlog: AtomicU64,
    peer_backlog: AtomicU64,
    legs_begun: AtomicU64,
    peer_legs_begun: AtomicU64,
    work_begun: AtomicU64,
    /// A moving average of the time to first output, in microseconds.
    first_output: AtomicU64,
    /// Whether peers have yet to be told of a change in this process's legs.
    has_changed: AtomicBool,
    /// `external_requests` before it was divided among the routers.
    unexplained_requests: AtomicU32,
    /// The legs of the other processes on this node's ports, as during a takeover.
    pub sibling_legs: AtomicU32,
    pub(super) limits: Limits,
}

/// What one peer has on a slot. It counts towards the slot's load until it is dropped.
pub(crate) struct PeerLoad {
    slot: Arc<Load>,
    work: u32,
    legs: u16,
    backlog: u32,
}

impl PeerLoad {
    pub fn new(slot: Arc<Load>) -> Self {
        Self {
            slot,
            work: 0,
            legs: 0,
            backlog: 0,
        }
    }

    pub fn slot(&self) -> &Arc<Load> {
        &self.slot
    }

    pub fn forget_backlog(&mut self) {
        self.set(self.work, self.legs, 0);
    }

    pub fn set(&mut self, work: u32, legs: u16, backlog: u32) {
        // Adding a wrapped difference changes each sum in one step, whichever way it goes.
        let (slot, was_idle) = (&self.slot, self.slot.known_work() == 0);
        slot.peer_work
            .fetch_add(u64::from(work).wrapping_sub(self.work.into()), Relaxed);
        if was_idle || work < self.work {
            slot.restart_progress();
        }
        slot.peer_legs
            .fetch_add(u32::from(legs).wrapping_sub(self.legs.into()), Relaxed);
        slot.peer_legs_begun
            .fetch_add(legs.saturating_sub(self.legs).into(), Relaxed);
        slot.peer_backlog.fetch_add(
            u64::from(backlog).wrapping_sub(self.backlog.into()),
            Relaxed,
        );
        (self.work, self.legs, self.backlog) = (work, legs, backlog);
    }
}

impl Drop for PeerLoad {
    fn drop(&mut self) {
        self.set(0, 0, 0);
    }
}

/// The legs of this process and its peers on a slot, at the time when a load report was requested.
#[derive(Clone, Copy)]
pub(crate) struct LegCounts {
    legs: u32,
    legs_begun: u64,
}

impl Load {
    pub fn new(hash: u64) -> Self {
        Self {
            hash,
            slowness: TYPICAL_SLOWNESS.into(),
            cache: PrefixCache::new(hash),
            ..Self::default()
        }
    }

    #[inline]
    pub fn work(&self) -> u64 {
        self.known_work() + self.external_work.load(Relaxed) + self.warm_up_work.load(Relaxed)
    }

    /// The work, less what a prefill slot has probably done of it.
    #[inline]
    pub fn work_left(&self, now: Now) -> u64 {
        self.work().saturating_sub(self.work_done(now))
    }

    /// The same for the legs of this process and its peers alone.
    pub fn known_work_left(&self, now: Now) -> u64 {
        self.known_work().saturating_sub(self.work_done(now))
    }

    /// Its legs may be waiting for something other than the engine.
    pub fn is_long_overdue(&self, now: Now) -> bool {
        self.progress.is_long_overdue(now)
    }

    #[inline]
    fn work_done(&self, now: Now) -> u64 {
        match self.known_work() {
            0 => 0,
            known => self.progress.work_done(now).min(known),
        }
    }

    fn restart_progress(&self) {
        self.progress.restart(self.known_work(), Now::read);
    }

    /// The work of this process's legs.
    pub fn own_work(&self) -> u64 {
        self.own_work.load(Relaxed)
    }

    /// The work of the legs that this process and its peers have placed.
    #[inline]
    pub fn known_work(&self) -> u64 {
        self.own_work.load(Relaxed) + self.peer_work.load(Relaxed)
    }

    pub fn own_backlog(&self) -> u64 {
        self.own_backlog.load(Relaxed)
    }

    /// The prompt tokens that the legs of this process and its peers have yet to compute.
    pub fn backlog(&self) -> u64 {
        self.own_backlog() + self.peer_backlog.load(Relaxed)
    }

    /// The backlog, less what a prefill slot has probably done of it.
    pub fn backlog_left(&self, now: Now) -> u64 {
        self.backlog().saturating_sub(self.progress.work_done(now))
    }

    /// The legs of this process and its peers.
    pub fn known_legs(&self) -> u32 {
        self.legs().saturating_add(self.peer_legs.load(Relaxed))
    }

    /// The tokens that those legs will keep in the KV cache while they decode.
    pub fn known_context(&self) -> u64 {
        let other_work = self.backlog() + WORK_PER_LEG * u64::from(self.known_legs());
        self.known_work().saturating_sub(other_work) * CONTEXT_PER_UNIT
    }

    /// Returns whether the slot was unmarked until now.
    pub(super) fn mark_changed(&self) -> bool {
        !self.has_changed.swap(true, AcqRel)
    }

    /// Call this before reading the figures for peers, so that no later change goes unreported.
    pub fn clear_changed(&self) {
        self.has_changed.swap(false, AcqRel);
    }

    /// How long the slot would take over this much work, in the units of a typical slot.
    #[inline]
    pub fn time_for(&self, work: u64) -> u64 {
        work * u64::from(self.slowness.load(Relaxed)) / u64::from(TYPICAL_SLOWNESS)
    }

    /// How much longer the slot takes than a typical one.
    pub fn slowness(&self) -> f64 {
        f64::from(self.slowness.load(Relaxed)) / f64::from(TYPICAL_SLOWNESS)
    }

    /// How long the slot's present work will take.
    #[inline]
    pub fn wait(&self) -> u64 {
        self.time_for(self.work())
    }

    /// `slowness` is how much longer the slot takes than a typical one.
    pub(super) fn set_pace(&self, micros_per_unit: Option<f64>, slowness: f64) {
        self.progress.set_pace(micros_per_unit);
        let slowness = slowness * f64::from(TYPICAL_SLOWNESS);
        self.slowness.store(slowness as u32, Relaxed);
    }

    pub(super) fn begin_leg(&self, work: u64) {
        self.legs.fetch_add(1, Relaxed);
        self.legs_begun.fetch_add(1, Relaxed);
        self.work_begun.fetch_add(work, Relaxed);
        let was_idle = self.known_work() == 0;
        self.add_work(work);
        if was_idle {
            self.restart_progress();
        }
    }

    pub(super) fn end_leg(&self, work: u64) {
        self.remove_work(work);
        self.legs.fetch_sub(1, Relaxed);
    }

    pub(super) fn add_work(&self, work: u64) {
        self.own_work.fetch_add(work, Relaxed);
    }

    pub(super) fn remove_work(&self, work: u64) {
        self.own_work.fetch_sub(work, Relaxed);
        self.restart_progress();
    }

    /// The number of legs that this process has reserved or is running.
    pub fn legs(&self) -> u32 {
        self.legs.load(Relaxed)
    }

    /// The number of requests from this process and from elsewhere.
    #[inline]
    pub fn requests(&self) -> u32 {
        self.known_legs()
            .saturating_add(self.external_requests.load(Relaxed))
    }

    /// Like [`Self::requests`], but with all that the engine reports, and with our siblings' legs.
    /// Those legs may be in the hints or the report too, so they only set a lower limit.
    pub fn all_requests(&self) -> u32 {
        let unexplained = self.unexplained_requests.load(Relaxed);
        let elsewhere = self.peer_legs.load(Relaxed).saturating_add(unexplained);
        let siblings = self.sibling_legs.load(Relaxed);
        self.legs().saturating_add(elsewhere.max(siblings))
    }

    pub fn legs_begun(&self) -> u64 {
        self.legs_begun.load(Relaxed)
    }

    /// How long the slot's recent legs waited for their first output.
    pub fn first_output(&self) -> Option<Duration> {
        let micros = self.first_output.load(Relaxed);
        (micros > 0).then(|| Duration::from_micros(micros))
    }

    pub fn record_first_output(&self, waited: Duration) {
        let micros = (waited.as_micros() as u64).max(1);
        let mean = match self.first_output.load(Relaxed) {
            0 => micros,
            mean => (7 * mean + micros) / 8,
        };
        self.first_output.store(mean, Relaxed);
    }

    pub fn forget_first_output(&self) {
        self.first_output.store(0, Relaxed);
    }

    #[inline]
    pub fn is_warming_up(&self) -> bool {
        self.warm_up_work.load(Relaxed) > 0
    }

    pub fn leg_counts(&self) -> LegCounts {
        LegCounts {
            legs_begun: self.legs_begun() + self.peer_legs_begun.load(Relaxed),
            legs: self.known_legs(),
        }
    }

    /// Records the part of a report that the legs of this process and its peers do not explain.
    /// Those legs are counted as they start and end, which is more current than any report. The
    /// rest is divided among the `routers` that do not hear each other: if all counted it in full,
    /// they would pick the same idle slot at once.
    pub fn apply_report(
        &self,
        report: &LoadReport,
        counts: LegCounts,
        decodes: bool,
        routers: u32,
    ) {
        let begun = self.legs_begun.load(Relaxed);
        let known = u64::from(counts.legs) + (self.leg_counts().legs_begun - counts.legs_begun);
        let requests = u64::from(report.requests).saturating_sub(known);
        let mean_leg =
            (self.work_begun.load(Relaxed) + PRIOR_LEGS * TYPICAL_LEG) / (begun + PRIOR_LEGS);

        let kv_tokens = report.kv_tokens.filter(|_| decodes).unwrap_or(0);
        let context = (report.kv_usage * f64::from(kv_tokens)) as u64 / CONTEXT_PER_UNIT;
        let by_memory = context.saturating_sub(self.known_work());
        let pressure = (report.kv_usage - KV_PRESSURE_FROM).max(0.0) / (1.0 - KV_PRESSURE_FROM);
        let delay = (pressure * LEGS_WHEN_FULL * mean_leg as f64) as u64;

        let work = (requests * mean_leg).max(by_memory) / u64::from(routers) + delay;
        self.external_work.store(work, Relaxed);
        self.external_requests
            .store(requests as u32 / routers, Relaxed);
        self.unexplained_requests.store(requests as u32, Relaxed);
        self.apply_limits(report);
        self.set_max_sequences(report.max_sequences.or(self.max_sequences()));
        self.cache.set_capacity(if report.lacks_prefix_cache {
            Some(0)
        } else {
            report.kv_tokens
        });
    }

    /// Call this when the engine has stopped reporting.
    pub fn forget_report(&self) {
        self.apply_limits(&LoadReport::default());
        self.external_work.store(0, Relaxed);
        self.external_requests.store(0, Relaxed);
        self.unexplained_requests.store(0, Relaxed);
    }
}
