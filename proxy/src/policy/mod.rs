//! Which slot serves a leg.

mod bounded;
mod cache_aware;
mod candidates;
mod consistent_hash;
mod least_loaded;
mod power_of_two;
mod prefix_index;
mod prefixes;
mod random;
mod rendezvous_hash;
mod request;
mod round_robin;
mod sticky;
#[cfg(test)]
mod tests;

pub(crate) use self::request::{PlacementRequest, session_in_headers};
use self::{cache_aware::CacheAware, candidates::Candidates, sticky::Sessions};
use crate::{
    config::{PolicyName, Routing},
    fleet::{Slot, SlotSet, WorkerId},
    role::Role,
};

/// Why a slot was chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    Turn,
    Random,
    LeastWork,
    BetterOfTwo,
    Hash,
    /// The slot that the hash names has too much to do.
    HashOverflow,
    Session,
    NewSession,
    CachedPrefix,
    NewPrefix,
    /// Waiting for the slot that has the prefix would take longer than computing it again.
    Spill,
    Imbalance,
    /// It stores the response that the request is about.
    StoredState,
}

impl Reason {
    pub fn label(self) -> &'static str {
        match self {
            Self::Turn => "turn",
            Self::Random => "random",
            Self::LeastWork => "least_work",
            Self::BetterOfTwo => "better_of_two",
            Self::Hash => "hash",
            Self::HashOverflow => "hash_overflow",
            Self::Session => "session",
            Self::NewSession => "new_session",
            Self::CachedPrefix => "cached_prefix",
            Self::NewPrefix => "new_prefix",
            Self::Spill => "spill",
            Self::Imbalance => "imbalance",
            Self::StoredState => "stored_state",
        }
    }
}

#[derive(Clone)]
pub(crate) struct Placement {
    pub slot: Slot,
    pub reason: Reason,
    /// Prompt tokens that the slot is expected to have already.
    pub cached: u64,
    /// Tokens that were counted as entering its prefix cache.
    admitted: u64,
}

impl Placement {
    pub fn new(slot: &Slot, reason: Reason) -> Self {
        Self {
            slot: slot.clone(),
            reason,
            cached: 0,
            admitted: 0,
        }
    }

    /// For a prompt that the worker refused, which has pushed nothing out of its cache.
    pub fn retract(&self) {
        self.slot.load.cache.retract(self.admitted);
    }
}

/// The policies' memory, which all shards share.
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

    /// Chooses by the policy of the slots' role, keeping off the workers in `avoid` unless there
    /// is no other.
    pub fn place(
        &self,
        set: &SlotSet,
        ask: &PlacementRequest<'_>,
        avoid: &[WorkerId],
    ) -> Option<Placement> {
        let role = set.slots.first()?.worker().spec.role;
        let candidates = Candidates::new(set, avoid);
        match self.flags.policy(role) {
            PolicyName::CacheAware | PolicyName::KvAware => {
                self.cache_aware.choose(&self.flags, candidates, ask)
            }
            PolicyName::LeastLoaded => least_loaded::choose(candidates),
            PolicyName::RoundRobin => round_robin::choose(candidates),
            PolicyName::Random => random::choose(candidates),
            PolicyName::PowerOfTwo => power_of_two::choose(candidates),
            PolicyName::ConsistentHash => consistent_hash::choose(candidates, ask.hash_key()),
            PolicyName::RendezvousHash => rendezvous_hash::choose(candidates, ask.hash_key()),
            PolicyName::StickyLeastLoaded => self.sessions.choose(candidates, ask, role),
        }
    }

    /// Whether any policy in use goes by sessions.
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

/// For requests that no engine works on.
pub(crate) fn in_turn(set: &SlotSet, avoid: &[WorkerId]) -> Option<Placement> {
    round_robin::choose(Candidates::new(set, avoid))
}
