//! Chooses the slot that serves each leg. Every policy has a file of its own, and [`Router`] calls
//! the one that the flags name.

mod backlog;
mod bounded;
mod cache_aware;
mod candidates;
mod changes;
mod consistent_hash;
mod index_entry;
mod least_loaded;
mod matches;
mod peer_changes;
#[cfg(test)]
mod peer_tests;
mod placement;
mod power_of_two;
mod prefix_index;
mod prefixes;
mod random;
mod record;
mod rendezvous_hash;
mod request;
mod round_robin;
mod router;
mod sample;
mod sticky;
mod tag;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    changes::{Change, SessionUse},
    peer_changes::PeerChanges,
    placement::{Placement, Reason},
    prefixes::MAX_BLOCKS,
    record::RouterRecord,
    rendezvous_hash::weighted_score,
    request::{PlacementRequest, SessionHeaders},
    router::{Router, in_turn},
    tag::Tag,
};
