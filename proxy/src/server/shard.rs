//! The state of one shard. A shard is a thread with its own runtime, listener and connections to
//! workers, so relaying a token takes no lock and wakes no other thread.

use std::{cell::RefCell, rc::Rc, sync::Arc};

use tokio_util::task::task_tracker::TaskTrackerToken;

use super::Server;
use crate::{
    generation::{Mode, RouterMode},
    kernel::ShardLoad,
    observe::{ShardMetrics, SharedMetrics},
    request::ShardContext,
};

pub(crate) struct Shard {
    pub server: Arc<Server>,
    context: RefCell<Rc<ShardContext>>,
    pub(super) router_mode: Rc<dyn Mode>,
    /// The count of connections by which the kernel chooses a shard, if eBPF is on.
    load: Option<ShardLoad>,
}

impl Shard {
    pub fn new(server: Arc<Server>, metrics: SharedMetrics, load: Option<ShardLoad>) -> Rc<Self> {
        let context = Rc::new(ShardContext::new(
            server.config(),
            server.fleet.clone(),
            server.shared.clone(),
            server.upstream(),
            ShardMetrics::new(metrics).into(),
            Rc::default(),
        ));
        Rc::new(Self {
            server,
            context: context.into(),
            router_mode: Rc::new(RouterMode),
            load,
        })
    }

    pub fn context(&self) -> Rc<ShardContext> {
        self.context.borrow().clone()
    }

    pub(super) fn reconfigure(&self) {
        self.context.replace_with(|old| old.reconfigured().into());
    }

    /// Call this once a second.
    pub fn tick(&self) {
        self.context().tick();
        self.load.iter().for_each(ShardLoad::reconcile);
    }
}

/// Until it is dropped, a connection counts towards the shard's load and holds up a takeover's drain.
pub(super) struct OpenConnection {
    pub shard: Rc<Shard>,
    _counted: TaskTrackerToken,
}

impl OpenConnection {
    pub fn new(shard: Rc<Shard>) -> Self {
        shard.load.iter().for_each(ShardLoad::accepted);
        Self {
            _counted: shard.server.connections.token(),
            shard,
        }
    }
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        self.shard.load.iter().for_each(ShardLoad::closed);
    }
}
