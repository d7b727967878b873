//! Keeps the sessions that fit into prefill's caches there, when more of them are open than fit.
//!
//! Otherwise each turn evicts the prefix that the next one needs, and no turn hits. A cold prompt therefore
//! waits while evictions cost much, and each time that their cost has faded, the next one is let in.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    fleet::{Slot, SlotSet},
    routing::estimates::{Estimate, PromptSize},
};

/// The share of prefill's time that may go into computing again what was evicted while in use.
const MAX_WASTE: f64 = 0.125;
/// From this share on, cold prompts gather on the slots where they hold up the fewest follow-up turns.
const GATHER_FROM: f64 = MAX_WASTE / 2.0;
/// The shares are measured over this many of the mean gaps between a prefix's uses.
const GAPS_MEASURED: u32 = 3;
/// In a larger fleet, every daemon measures the same sample.
pub(super) const SLOTS_MEASURED: usize = 32;

/// What has lately happened in one set's caches.
pub(super) struct Pressure<'a> {
    estimate: &'a Estimate,
    now: Instant,
    /// As shares of the slots' time: computing what was evicted in use, what they did compute, and what
    /// they would have had to with no cache.
    wasted: f64,
    busy: f64,
    served: f64,
}

/// What placing a cold prompt on one slot would do.
pub(super) struct Harm {
    /// The work that it would cause others, and the waits.
    pub work: u64,
    pub must_wait: bool,
}

impl<'a> Pressure<'a> {
    pub fn measure(set: &SlotSet, estimate: &'a Estimate, now: Instant) -> Self {
        let Estimate { timing, reuse, .. } = estimate;
        let window = GAPS_MEASURED * reuse.mean_gap();
        let (mut slots, mut wasted, mut evicted, mut placed) = (0, 0, 0, 0);
        for slot in set.slots_from_hash(0).take(SLOTS_MEASURED) {
            let recency = slot.load.cache.recency();
            for (usage, _) in recency.usage(now).take_while(|&(_, age)| age <= window) {
                let idle = Duration::from_millis(usage.evicted_idle_ms.into());
                wasted += reuse.expected_hits([(usage.evicted, idle)].into_iter());
                (evicted, placed) = (evicted + usage.evicted, placed + usage.placed);
            }
            slots += 1;
        }
        let whole = PromptSize {
            tokens: timing.mean_tokens().max(1),
            cached: 0,
        };
        let work_per_token = timing.work(whole) as f64 / whole.tokens as f64;
        let capacity = (slots * timing.work_in(window)).max(1) as f64;
        let [wasted, busy, served] =
            [wasted, evicted, placed].map(|tokens| tokens as f64 * work_per_token / capacity);
        Self {
            estimate,
            now,
            wasted,
            busy,
            served,
        }
    }

    /// `leeway` scales the waste that may be reached before the prompt must wait.
    pub fn harm(&self, slot: &Slot, size: PromptSize, leeway: f64) -> Harm {
        let (cache, Estimate { timing, reuse, .. }) = (&slot.load.cache, self.estimate);
        let lost = evicted_hits(slot, size, self.estimate, self.now);
        let recency = cache.recency();
        let gap = reuse.mean_gap();
        let lately = recency.usage(self.now).take_while(|&(_, age)| age <= gap);
        let follow_ups = lately.map(|(usage, _)| u64::from(usage.follow_ups));
        let held_up = if self.wasted > GATHER_FROM {
            follow_ups.sum()
        } else {
            0
        };

        // Workers that could compute nearly all that they serve have little to lose with their caches.
        let needs_caches = self.busy * self.served * self.served > 1.0;
        let work = timing.work(size);
        Harm {
            work: work * held_up
                + (work as f64 * lost as f64 / size.uncached().max(1) as f64) as u64,
            must_wait: lost > size.uncached() / 2
                && self.wasted > MAX_WASTE * leeway
                && needs_caches,
        }
    }
}

/// How many of the tokens that a prompt would evict from a slot would have been used again.
pub(super) fn evicted_hits(
    slot: &Slot,
    size: PromptSize,
    estimate: &Estimate,
    now: Instant,
) -> u64 {
    let (recency, capacity) = (
        slot.load.cache.recency(),
        slot.load.cache.estimated_capacity(),
    );
    let evicted = recency.between(capacity.saturating_sub(size.uncached()), capacity, now);
    estimate.reuse.expected_hits(evicted)
}

/// The tokens that were sent to a slot and are more likely than not to be sent again.
pub(crate) fn working_set_of(slot: &Slot, estimate: &Estimate, now: Instant) -> u64 {
    let recency = slot.load.cache.recency();
    let likely =
        (recency.usage(now)).take_while(|&(_, age)| estimate.reuse.chance_after(age) > 0.5);
    likely.map(|(usage, _)| usage.remaining).sum()
}
