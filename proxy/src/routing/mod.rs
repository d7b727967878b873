//! Decides where a request goes. `planner/` chooses its legs, and [`Router`] has one of the `policies/`
//! choose each leg's slot.

mod changes;
pub(crate) mod kv_events;
mod peer_changes;
#[cfg(test)]
mod peer_tests;
mod placement;
pub(crate) mod planner;
mod policies;
mod prefix_index;
mod record;
pub(crate) mod request;
pub(crate) mod router;
mod sessions;

pub(crate) use self::{
    changes::{RoutingChange, SessionUse},
    peer_changes::PeerChanges,
    placement::{Placement, Reason},
    prefix_index::{MAX_BLOCKS, Tag},
    record::RouterRecord,
    request::{PlacementRequest, SessionHeaders},
    router::{Router, in_turn},
};
