//! What the tasks of the peers' thread share.

use std::{
    cell::{Ref, RefCell},
    collections::BTreeSet,
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use tokio::sync::{broadcast, watch};

use super::{format::Batch, signature::PeerKey};
use crate::{
    cluster::PROCESS_ID,
    fleet::{Fleet, SlotsByHash},
    request,
    routing::Router,
};

/// How often a daemon repeats its loads, which also shows that it is alive.
pub(super) const REPEAT_EVERY: Duration = Duration::from_millis(250);
/// A peer that has been silent for this long may have stopped, so no request waits behind its prompts.
pub(super) const DOUBT_AFTER: Duration = Duration::from_millis(1250);
/// A connection that has been silent or stuck for this long is closed, and a load that has not been
/// repeated for this long is forgotten.
pub(super) const EXPIRE_AFTER: Duration = Duration::from_secs(5);
/// Both ends are DEALERs, because each greets the other.
pub(super) const SOCKET_TYPE: &str = "DEALER";
/// A peer that falls further behind misses the oldest batches. All peers share one copy of each, so
/// the batches take at most 16 MiB.
const MAX_BACKLOG: usize = 256;

pub(super) struct HintState {
    pub address: SocketAddr,
    /// Tells this process from every other, including one that has the same address in a takeover.
    pub process: u64,
    pub key: Option<PeerKey>,
    pub fleet: Arc<Fleet>,
    /// The daemons to exchange hints with.
    pub peers: watch::Sender<BTreeSet<SocketAddr>>,
    /// Each batch comes with the number of hints before it, so that a gap can be measured.
    pub batches: broadcast::Sender<(u64, Batch)>,
    pub shared: Arc<request::Shared>,
    slots: RefCell<SlotsByHash>,
}

impl HintState {
    pub fn new(
        address: SocketAddr,
        key: Option<PeerKey>,
        fleet: Arc<Fleet>,
        shared: Arc<request::Shared>,
    ) -> Self {
        Self {
            address,
            key,
            process: *PROCESS_ID,
            peers: watch::Sender::default(),
            batches: broadcast::Sender::new(MAX_BACKLOG),
            slots: SlotsByHash::of(&fleet).into(),
            shared,
            fleet,
        }
    }

    pub fn router(&self) -> &Router {
        &self.shared.planner.router
    }

    /// Drop the result before calling this again, and before any `await`.
    pub fn slots(&self) -> Ref<'_, SlotsByHash> {
        self.slots.borrow_mut().update(&self.fleet);
        self.slots.borrow()
    }
}
