//! The parts of the fleet, each of which has a lock of its own.

use std::sync::{Arc, Mutex};

use arc_swap::{ArcSwap, Guard};

use super::{
    PendingChanges, Registry, Snapshot, Worker, WorkerInfo, health::Starts, snapshot::Snapshots,
};
use crate::{
    cluster::{daemons::Daemons, shared_settings::SharedSettings},
    config::Config,
    kernel::Traffic,
};

pub(crate) struct Fleet {
    config: ArcSwap<Config>,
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
            settings: SharedSettings::new(config.stated(), changes.clone()),
            snapshots: Snapshots::new(&config, changes),
            daemons: Daemons::default(),
            starts: Mutex::default(),
            config: config.into(),
        }
    }

    /// A reload may replace it, so ask again rather than keep it.
    pub fn config(&self) -> Arc<Config> {
        self.config.load_full()
    }

    pub fn reconfigure(&self, config: &Arc<Config>) {
        self.config.store(config.clone());
        self.settings.stated.store(config.stated().clone().into());
        self.publish();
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
