//! Passes each choice to the policy that the flags name for the slots' role.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tokio::sync::mpsc;

use super::{
    changes::{ChangeQueue, RoutingChange, SessionUse},
    placement::{Placement, Reason},
    request::PlacementRequest,
    sessions::Sessions,
};
use crate::{
    config::{PolicyName, Routing},
    fleet::{Load, PrefixCache, Slot, SlotSet, Worker, WorkerId},
    role::Role,
    routing::{
        policies::{
            CacheAware, Candidates, Missing, backlog, consistent_hash, least_loaded, power_of_two,
            random, rendezvous_hash, round_robin,
        },
        prefix_index::{PrefixIndex, Prefixes, RecordedPrompt, matches},
    },
    util::hash,
};

/// The policies and their state. All shards share one router.
pub(crate) struct Router {
    pub(super) flags: Routing,
    cache_aware: CacheAware,
    pub(super) sessions: Sessions,
    pub(super) changes: ChangeQueue,
    /// Whether the proxy keeps track of decode's caches, although decode's policy is not `cache_aware`.
    tracks_decode: AtomicBool,
}

impl Router {
    pub fn new(flags: &Routing) -> Self {
        Self {
            cache_aware: CacheAware::new(flags),
            sessions: Sessions::new(flags.session_idle),
            tracks_decode: (flags.min_prefill_tokens > 0).into(),
            changes: ChangeQueue::default(),
            flags: flags.clone(),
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
        let (flags, cache_aware) = (&self.flags, &self.cache_aware);
        let is_tracked = self.is_tracked_decode(role);
        let spill = |chosen: &Placement| {
            let limit = flags
                .max_prefill_backlog_tokens
                .filter(|_| role != Role::Decode)?;
            Some(Placement::new(
                backlog::spill(chosen, candidates, limit.into())?,
                Reason::Backlog,
            ))
        };
        let placement = match flags.policy(role) {
            PolicyName::CacheAware => {
                let mut placement =
                    cache_aware.choose(flags, candidates, request, Missing::Compute)?;
                if let Some(other) = spill(&placement) {
                    placement = cache_aware.assess(flags, other, request);
                }
                // Recording it before its leg is sent makes the next request with this prefix follow.
                self.record(&mut placement, request);
                return Some(placement);
            }
            PolicyName::LeastLoaded if is_tracked && flags.has_default_decode_policy() => {
                return cache_aware.choose(flags, candidates, request, Missing::Fetch);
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
            cache_aware.assess(flags, placement, request)
        } else {
            spill(&placement).unwrap_or(placement)
        })
    }

    fn is_tracked_decode(&self, role: Role) -> bool {
        role == Role::Decode
            && self.tracks_decode.load(Relaxed)
            && self.flags.policy(role) != PolicyName::CacheAware
    }

    /// Call this when a decode slot has shown that it has the prompt. Recording that any sooner would
    /// let a second request skip its transfer, and then find nothing there.
    pub fn note_decoding(&self, placement: &mut Placement, request: &PlacementRequest<'_>) {
        if self.is_tracked_decode(placement.slot.worker().spec.role) {
            self.record(placement, request);
        }
    }

    /// Notes in the index that the slot is given the prompt, and tells the peers.
    fn record(&self, placement: &mut Placement, request: &PlacementRequest<'_>) {
        let (load, new_tokens) = (
            &placement.slot.load,
            request.prompt.tokens - placement.cached,
        );
        let mut recorded = self.record_prefixes(request.prefixes(), &load.cache, new_tokens);
        self.changes.push(|| recorded.placed_on(load.hash));
        placement.recorded = Some(recorded);
    }

    pub(super) fn record_prefixes(
        &self,
        prefixes: &Prefixes,
        cache: &PrefixCache,
        new_tokens: u64,
    ) -> RecordedPrompt {
        let capacity = matches::capacity_of(cache, &self.flags);
        self.index().record(prefixes, cache, new_tokens, capacity)
    }

    pub(super) fn index(&self) -> &PrefixIndex {
        &self.cache_aware.index
    }

    /// The most of the prompt that any of these slots is known to have.
    pub fn most_cached(&self, set: &SlotSet, request: &PlacementRequest<'_>) -> u64 {
        self.cache_aware.most_cached(&self.flags, set, request)
    }

    /// The few slots that have the most of the prompt. It is empty if one slot is as good as another.
    pub fn homes_of(&self, set: &SlotSet, request: &PlacementRequest<'_>) -> Vec<Arc<Load>> {
        let role = set.slots.first().map(|slot| slot.worker().spec.role);
        match role.map(|role| self.flags.policy(role)) {
            Some(PolicyName::CacheAware) => self.cache_aware.homes_of(&self.flags, set, request),
            _ => Vec::new(),
        }
    }

    /// Call this when a worker of this role turns out to publish KV events.
    pub fn note_events_from(&self, role: Role) {
        self.tracks_decode.fetch_or(role == Role::Decode, Relaxed);
    }

    /// Makes a cache a candidate for prompts with a prefix that its events have reported.
    pub fn list_reported(&self, prefix: u64, cache: &PrefixCache, events_since: Option<u64>) {
        self.index().list_reported(prefix, cache, events_since);
    }

    /// Undoes what a placement told the prefix index, because its slot refused the prompt or was
    /// never reached. Call this at most once for a placement, however much later.
    pub fn retract(&self, placement: &Placement) {
        if let Some(recorded) = &placement.recorded {
            self.index().retract(recorded, &placement.slot.load.cache);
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
                    self.flags.policy(role),
                    ConsistentHash | RendezvousHash | StickyLeastLoaded
                )
            })
    }

    pub fn group_of_session(&self, request: &PlacementRequest<'_>) -> Option<u64> {
        self.sessions.group_of(request)
    }

    /// Keeps the request's session, if it has one, in this slot's group.
    pub fn note_group_of_session(&self, request: &PlacementRequest<'_>, slot: &Slot) {
        self.sessions
            .keep_in_group(request, slot.view.group.key.hash, &self.changes);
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
