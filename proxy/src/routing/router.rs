//! Passes each choice to the policy that the flags name for the slots' role.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arc_swap::ArcSwap;
use tokio::{sync::mpsc, time::Instant};

use super::{
    Placement, PlacementRequest, RoutingChange, SessionUse,
    changes::ChangeQueue,
    estimates::Estimates,
    policies::{
        Candidates, backlog,
        cache_aware::{self, Missing},
        consistent_hash, least_loaded, listed_slots, lockstep, power_of_two, random,
        rendezvous_hash, round_robin,
    },
    prefix_index::{Matches, PrefixIndex, Prefixes, RecordedPrompt, capacity_of, rounded_clock},
    sessions::Sessions,
};
use crate::{
    config::{PolicyName, Routing},
    fleet::{PrefixCache, Slot, SlotSet, Worker, WorkerId},
    role::Role,
    util::hash,
};

/// The policies and their state. All shards share one router.
pub(crate) struct Router {
    pub(super) flags: ArcSwap<Routing>,
    /// For those that no reload changes, as this is quicker to read.
    pub(super) fixed: Routing,
    pub(super) index: PrefixIndex,
    pub(super) sessions: Sessions,
    pub(super) changes: ChangeQueue,
    pub estimates: Estimates,
    /// Whether the proxy keeps track of decode's caches, although decode's policy is not `cache_aware`.
    tracks_decode: AtomicBool,
}

impl Router {
    pub fn new(flags: &Routing) -> Self {
        Self {
            index: PrefixIndex::new(flags.prefix_index_bytes as usize),
            sessions: Sessions::new(flags.session_idle),
            tracks_decode: (flags.min_prefill_tokens > 0).into(),
            changes: ChangeQueue::default(),
            estimates: Estimates::default(),
            flags: ArcSwap::from_pointee(flags.clone()),
            fixed: flags.clone(),
        }
    }

    /// From now on, the result gets each change that peers should make too.
    pub fn subscribe(&self) -> mpsc::Receiver<RoutingChange> {
        self.changes.subscribe()
    }

    /// Chooses a slot from the set. Workers in `avoid` are chosen only if there is no other.
    pub fn place(
        &self,
        set: &SlotSet,
        request: &PlacementRequest<'_>,
        avoid: &[WorkerId],
    ) -> Option<Placement> {
        let role = set.slots.first()?.worker().spec.role;
        let candidates = Candidates::new(set, avoid);
        let flags = &self.fixed;
        let is_tracked = self.is_tracked_decode(role);
        let spill = |chosen: &Placement| {
            let limit = flags
                .max_prefill_backlog_tokens
                .filter(|_| role != Role::Decode)?;
            backlog::spill(chosen, candidates, limit.into())
        };
        let by_cache = |missing| {
            let matches = self.matches(request);
            cache_aware::choose(
                &self.flags.load(),
                candidates,
                &matches,
                request.prompt.tokens,
                missing,
            )
        };
        // Adds what the slot has cached to another policy's choice.
        let assess = |placement: Placement| {
            let cached = self.matches(request).cached(&placement.slot.load);
            placement.with_cached(cached)
        };
        let placement = match flags.policy(role) {
            PolicyName::CacheAware => {
                let chosen = by_cache(Missing::Compute)?;
                let mut placement = spill(&chosen).map_or(chosen, assess);
                // Recording it before its leg is sent makes the next request with this prefix follow.
                self.record(&mut placement, request);
                return Some(placement);
            }
            PolicyName::LeastLoaded
                if role == Role::Decode && flags.has_default_decode_policy() =>
            {
                let is_in_lockstep = set.has_several_ranks && !flags.place_at_once;
                let with_prefix = is_tracked.then(|| by_cache(Missing::Fetch)).flatten();
                match with_prefix {
                    Some(placement) if placement.cached > 0 || !is_in_lockstep => {
                        return Some(placement);
                    }
                    _ if is_in_lockstep => lockstep::choose(candidates, request.prompt.tokens),
                    _ => least_loaded::choose(candidates),
                }
            }
            PolicyName::LeastLoaded => least_loaded::choose(candidates),
            PolicyName::RoundRobin => round_robin::choose(candidates),
            PolicyName::Random => random::choose(candidates),
            PolicyName::PowerOfTwo => power_of_two::choose(candidates),
            PolicyName::ConsistentHash => consistent_hash::choose(candidates, request.hash_key()),
            PolicyName::RendezvousHash => rendezvous_hash::choose(candidates, request.hash_key()),
            PolicyName::StickyLeastLoaded => {
                self.sessions
                    .choose(candidates, request, role, &self.changes)
            }
        }?;
        Some(if is_tracked {
            assess(placement)
        } else {
            spill(&placement).unwrap_or(placement)
        })
    }

    fn is_tracked_decode(&self, role: Role) -> bool {
        role == Role::Decode
            && self.tracks_decode.load(Relaxed)
            && self.fixed.policy(role) != PolicyName::CacheAware
    }

    /// Call this when a decode slot has shown that it has the prompt. Recording that any sooner would
    /// let a second request skip its transfer, and then find nothing there.
    pub fn note_decoding(&self, placement: &mut Placement, request: &PlacementRequest<'_>) {
        if self.is_tracked_decode(placement.slot.worker().spec.role) {
            self.record(placement, request);
        }
    }

    /// Notes in the index that the slot is given the prompt, and tells the peers.
    pub(super) fn record(&self, placement: &mut Placement, request: &PlacementRequest<'_>) {
        let load = &placement.slot.load;
        let new_tokens = request.prompt.tokens - placement.cached;
        let mut recorded = self.record_prefixes(request.prefixes(), &placement.slot, new_tokens);
        self.changes.push(|| recorded.placed_on(load.hash));
        placement.recorded = Some(recorded);
    }

    pub(super) fn record_prefixes(
        &self,
        prefixes: &Prefixes,
        slot: &Slot,
        new_tokens: u64,
    ) -> RecordedPrompt {
        let cache = &slot.load.cache;
        let recorded = self.index.record(
            prefixes,
            cache,
            new_tokens,
            capacity_of(cache, &self.flags.load()),
        );
        let is_scheduled = !self.fixed.place_at_once && slot.view.role() != Role::Regular;
        if is_scheduled
            && cache.has_known_capacity()
            && let Some(used) = recorded.as_use_of(cache)
        {
            cache.change_recency(|recency, capacity| recency.add(&used, capacity, Instant::now()));
        }
        recorded
    }

    pub(super) fn retract_prefixes(&self, recorded: &RecordedPrompt, cache: &PrefixCache) {
        let used = recorded.as_use_of(cache);
        self.index.retract(recorded, cache);
        if let Some(used) = used {
            cache.change_recency(|recency, _| recency.retract(&used, rounded_clock(cache)));
        }
    }

    pub(super) fn matches<'a>(&'a self, request: &'a PlacementRequest<'_>) -> Matches<'a> {
        Matches::find(&self.index, self.flags.load(), request.prefixes())
    }

    /// The most of the prompt that any of these slots is known to have.
    pub fn most_cached(&self, set: &SlotSet, request: &PlacementRequest<'_>) -> u64 {
        cache_aware::most_cached(set, &self.matches(request))
    }

    /// The hash of the decode slot that surely has the most of a prompt, and how much. Decode's caches are
    /// followed from the first call on.
    pub fn home_on_decode(
        &self,
        set: &SlotSet,
        request: &PlacementRequest<'_>,
    ) -> Option<(u64, u64)> {
        self.tracks_decode
            .fetch_or(self.fixed.has_default_decode_policy(), Relaxed);
        let matches = self.matches(request);
        let is_sure =
            |slot: &&Slot| slot.load.cache.has_known_capacity() && !slot.view.has_recurrent_state();
        let homes = listed_slots(set, &matches).filter(is_sure);
        let homes = homes.map(|slot| (slot.load.hash, matches.cached(&slot.load).worth));
        homes.max_by_key(|&(_, cached)| cached)
    }

    /// Call this when a worker of this role turns out to publish KV events.
    pub fn note_events_from(&self, role: Role) {
        self.tracks_decode.fetch_or(role == Role::Decode, Relaxed);
    }

    /// Undoes what a placement told the prefix index, because its slot refused the prompt or was
    /// never reached. Call this at most once for a placement, however much later.
    pub fn retract(&self, placement: &Placement) {
        if let Some(recorded) = &placement.recorded {
            self.retract_prefixes(recorded, &placement.slot.load.cache);
            self.changes.push(|| recorded.retracted());
        }
    }

    /// Call this when a worker has emptied its caches at this daemon's request.
    pub fn forget_prefixes(&self, worker: &Worker) {
        worker.forget_prefixes();
        for load in &worker.loads {
            self.changes
                .push(|| RoutingChange::Cleared { slot: load.hash });
        }
    }

    /// Whether any configured policy routes by session.
    pub fn uses_sessions(&self) -> bool {
        use PolicyName::{ConsistentHash, RendezvousHash, StickyLeastLoaded};
        [Role::Prefill, Role::Decode, Role::Regular]
            .into_iter()
            .any(|role| {
                matches!(
                    self.fixed.policy(role),
                    ConsistentHash | RendezvousHash | StickyLeastLoaded
                )
            })
    }

    pub fn finish_session(&self, name: &str) {
        let session = hash::of(name.as_bytes());
        self.sessions.finish(session);
        self.changes
            .push(|| RoutingChange::SessionFinished { session });
    }

    /// The slots of the `count` sessions that were used last, with the latest at the end.
    pub fn latest_sessions(&self, count: usize) -> Vec<SessionUse> {
        self.sessions.latest(count)
    }
}

/// Chooses by round robin whatever the policy, for requests that put no load on an engine.
pub(crate) fn in_turn(set: &SlotSet, avoid: &[WorkerId]) -> Option<Placement> {
    round_robin::choose(Candidates::new(set, avoid))
}
