//! The parts of the fleet, each of which has a lock of its own.

use std::sync::{Arc, Mutex};

use arc_swap::Guard;

use super::{
    PendingChanges, Registry, Snapshot, Worker, WorkerInfo, health::Starts, snapshot::Snapshots,
};
use crate::{
    cluster::{daemons::Daemons, shared_settings::SharedSettings},
    config::Config,
    kernel::Traffic,
};

pub(crate) struct Fleet {
    pub config: Arc<Config>,
    pub registry: Registry,
    pub settings: SharedSettings,
    pub snapshots: Snapshots,
    pub daemons: Daemons,
    pub starts: Mutex<Starts>,
}

impl Fleet {
    /// Call this on the control thread.
    pub fn new(config: Arc<Config>, traffic: Option<Arc<Traffic>>) -> Self {
        let changes = Arc::new(PendingChanges::new());
        Self {
            registry: Registry::new(config.clone(), traffic, changes.clone()),
            settings: SharedSettings::new(changes.clone()),
            snapshots: Snapshots::new(&config, changes),
            daemons: Daemons::default(),
            starts: Mutex::default(),
            config,
        }
    }

    /// Do not hold the result across an `await`. Clone the `Arc` for that.
    pub fn snapshot(&self) -> Guard<Arc<Snapshot>> {
        self.snapshots.current.load()
    }

    /// Has the snapshot brought up to date.
    pub fn publish(&self) {
        self.snapshots.pending.note();
    }

    /// Records what a worker has reported about itself, such as its version, models or engines.
    pub fn learn(&self, worker: &Worker, change: impl FnOnce(&mut WorkerInfo)) {
        let mut state = worker.state();
        let before = state.info.clone();
        change(&mut state.info);
        let has_changed = state.info != before;
        drop(state);
        if has_changed {
            self.publish();
        }
    }
}
