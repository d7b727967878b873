//! Decides where a request goes. `planner/` chooses its legs, and [`Router`] has one of the `policies/`
//! choose each leg's slot.

mod changes;
pub(crate) mod estimates;
pub(crate) mod kv_events;
mod outlook;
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
    outlook::{Homes, Outlook},
    peer_changes::PeerChanges,
    placement::{Placement, Reason},
    policies::{cache_aware::new_work_weight, tie_break},
    prefix_index::{MAX_BLOCKS, Tag},
    record::RouterRecord,
    request::{PlacementRequest, SessionHeaders},
    router::{Router, in_turn},
};
