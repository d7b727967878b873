//! Passes each choice to the policy that the flags name for the slots' role.

use super::{
    Placement, PlacementRequest, cache_aware::CacheAware, candidates::Candidates, consistent_hash,
    least_loaded, power_of_two, random, rendezvous_hash, round_robin, sticky::Sessions,
};
use crate::{
    config::{PolicyName, Routing},
    fleet::{SlotSet, WorkerId},
    role::Role,
};

/// The policies and their state. All shards share one router.
pub(crate) struct Router {
    flags: Routing,
    cache_aware: CacheAware,
    sessions: Sessions,
}

impl Router {
    pub fn new(flags: &Routing) -> Self {
        Self {
            cache_aware: CacheAware::new(flags),
            sessions: Sessions::new(flags.session_idle),
            flags: flags.clone(),
        }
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
        match self.flags.policy(role) {
            PolicyName::CacheAware | PolicyName::KvAware => {
                self.cache_aware.choose(&self.flags, candidates, request)
            }
            PolicyName::LeastLoaded => least_loaded::choose(candidates),
            PolicyName::RoundRobin => round_robin::choose(candidates),
            PolicyName::Random => random::choose(candidates),
            PolicyName::PowerOfTwo => power_of_two::choose(candidates),
            PolicyName::ConsistentHash => consistent_hash::choose(candidates, request.hash_key()),
            PolicyName::RendezvousHash => rendezvous_hash::choose(candidates, request.hash_key()),
            PolicyName::StickyLeastLoaded => self.sessions.choose(candidates, request, role),
        }
    }

    /// Undoes what a placement told the prefix index, because its slot refused the prompt or was
    /// never reached. Call this at most once for a placement, however much later.
    pub fn retract(&self, placement: &Placement) {
        self.cache_aware.retract(placement);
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

    pub fn finish_session(&self, name: &str) {
        self.sessions.finish(name);
    }
}

/// Chooses by round robin whatever the policy, for requests that put no load on an engine.
pub(crate) fn in_turn(set: &SlotSet, avoid: &[WorkerId]) -> Option<Placement> {
    round_robin::choose(Candidates::new(set, avoid))
}
