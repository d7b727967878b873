//! Tells the scheduler where a prompt could go, without placing it, and learns from prompts as they pass.

use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::Instant;

use super::{
    Placement, PlacementRequest, Reason, Router, RoutingChange,
    changes::MAX_REPEATED,
    estimates::{PrefillSample, Timing},
    policies::{
        Candidates,
        cache_aware::{self, Missing},
        listed_slots,
    },
};
use crate::{
    config::PolicyName,
    fleet::{Slot, SlotSet},
    util::saturate,
};

const MAX_HOMES: usize = 16;

/// What the proxy makes of a prompt as it arrives.
pub(crate) struct Outlook {
    /// The slot that `cache_aware` would choose now. Other policies are asked only when the leg is planned.
    pub choice: Option<Placement>,
    pub timing: Timing,
    pub is_reuse_common: bool,
}

/// How much of a prompt each slot of a set has.
#[derive(Clone, Default)]
pub(crate) struct Homes {
    /// The hashes of the slots that have the most, with their tokens, from the highest.
    pub listed: SmallVec<[(u64, u64); MAX_HOMES]>,
    /// What every other slot is taken to have.
    pub elsewhere: u64,
    /// Breaks ties between slots.
    pub key: u64,
}

impl Homes {
    pub fn cached_on(&self, slot: &Slot) -> u64 {
        let listed = self.listed.iter().find(|(hash, _)| *hash == slot.load.hash);
        listed.map_or(self.elsewhere, |&(_, cached)| cached)
    }

    pub fn most(&self) -> u64 {
        (self.listed.first()).map_or(self.elsewhere, |&(_, cached)| cached)
    }
}

impl Router {
    pub fn is_cache_aware(&self, set: &SlotSet) -> bool {
        let role = set.slots.first().map(|slot| slot.view.role());
        role.is_some_and(|role| self.fixed.policy(role) == PolicyName::CacheAware)
    }

    /// Call this once for each prompt, because it also learns how soon prefixes come back.
    pub fn outlook(
        &self,
        set: &SlotSet,
        family: u64,
        request: &PlacementRequest<'_>,
        now: Instant,
    ) -> Outlook {
        let (mut choice, mut repeated) = (None, SmallVec::new());
        if self.is_cache_aware(set) {
            let (matches, candidates) = (self.matches(request), Candidates::new(set, &[]));
            let tokens = request.prompt.tokens;
            choice = cache_aware::choose(
                &self.flags.load(),
                candidates,
                &matches,
                tokens,
                Missing::Compute,
            );
            repeated = matches.repeated_parts(set, now);
        }
        self.changes.push(|| {
            let part =
                |&(tokens, gap): &(u64, Duration)| (saturate(tokens), saturate(gap.as_millis()));
            let repeated = repeated.iter().take(MAX_REPEATED).map(part).collect();
            RoutingChange::Arrived {
                family,
                tokens: saturate(request.prompt.tokens),
                repeated,
            }
        });
        self.estimates.with(family, |estimate| {
            estimate.reuse.note_prompt(request.prompt.tokens, &repeated);
            Outlook {
                choice,
                timing: estimate.timing,
                is_reuse_common: estimate.reuse.is_common(),
            }
        })
    }

    /// Learns from a leg that prefill has answered, and has the peers learn from it too.
    pub fn note_prefill(&self, slot: &Slot, sample: PrefillSample) {
        self.estimates.note_prefill(slot, sample);
        self.changes.push(|| RoutingChange::Prefilled {
            slot: slot.load.hash,
            sample,
        });
    }

    /// A prefix that is shorter than `--cache-threshold` counts for nothing.
    pub fn homes_of(&self, set: &SlotSet, request: &PlacementRequest<'_>) -> Homes {
        let matches = self.matches(request);
        let least = (request.prompt.tokens as f64 * self.flags.load().cache_threshold) as u64;
        let counted = |tokens: u64| if tokens >= least { tokens } else { 0 };
        let on = |slot: &Slot| (slot.load.hash, counted(matches.cached(&slot.load).worth));
        // The index cannot list every holder of a widespread prefix, and many that it lists have evicted it.
        let sampled = matches.widespread.map_or(0, |_| MAX_HOMES);
        let mut listed: SmallVec<[_; MAX_HOMES]> = set
            .slots_from_hash(matches.first_new_block)
            .take(sampled)
            .map(on)
            .collect();
        let elsewhere = listed.iter().map(|&(_, cached)| cached).min().unwrap_or(0);
        listed.extend(listed_slots(set, &matches).map(on));
        listed.retain(|&mut (_, cached)| cached > elsewhere);
        listed.sort_unstable_by_key(|&(hash, cached)| (u64::MAX - cached, hash));
        listed.dedup();
        listed.truncate(MAX_HOMES);
        Homes {
            listed,
            elsewhere,
            key: matches.first_new_block,
        }
    }

    /// How many of the prompt's tokens the slot has, as its engine counts them.
    pub fn tokens_on(&self, slot: &Slot, request: &PlacementRequest<'_>, timing: &Timing) -> u64 {
        match self.matches(request).cached(&slot.load) {
            cached if cached.is_reported => cached.predicted,
            cached => (cached.worth as f64 * timing.tokens_per_estimate()) as u64,
        }
    }

    /// Describes the scheduler's choice of a slot, as `cache_aware` would its own.
    pub fn assess(&self, slot: &Slot, homes: &Homes, request: &PlacementRequest<'_>) -> Placement {
        let reason = match homes.most() {
            0 => Reason::NewPrefix,
            most if homes.cached_on(slot) < most => Reason::Spill,
            _ => Reason::CachedPrefix,
        };
        Placement::new(slot, reason).with_cached(self.matches(request).cached(&slot.load))
    }
}
