//! Changes the settings that all daemons share, and passes the edits to and from other processes.

use std::sync::{Arc, Mutex};

use tokio::sync::watch;
use tracing::warn;

use super::settings::{DrainEnd, GroupWeights, Setting, SettingEdit, SettingTable, WorkerSettings};
use crate::{
    fleet::{PendingChanges, Registry, Worker},
    observe::series,
    util::lock,
};

pub(crate) struct SharedSettings {
    /// Lock this last.
    pub table: Mutex<SettingTable>,
    /// Counts the settings that were changed at this daemon.
    pub own_edits: watch::Sender<u64>,
    changes: Arc<PendingChanges>,
}

impl SharedSettings {
    pub fn new(changes: Arc<PendingChanges>) -> Self {
        Self {
            table: Mutex::default(),
            own_edits: watch::Sender::default(),
            changes,
        }
    }

    pub fn of_worker(&self, name: &str) -> WorkerSettings {
        lock(&self.table).of_worker(name)
    }

    /// Changes a setting for every daemon. Returns whether that made a difference.
    pub fn change(&self, setting: Setting) -> Result<bool, &'static str> {
        let has_changed = lock(&self.table).set(setting)?;
        if has_changed {
            self.own_edits.send_modify(|count| *count += 1);
            self.changes.note();
        }
        Ok(has_changed)
    }

    /// vLLM has no call in production that empties its prefix cache. So if that may hold wrong KV, the
    /// worker's legs get a new salt from every daemon, and never find those blocks.
    pub fn abandon_cache(&self, worker: &Worker, cause: &'static str) {
        metrics::counter!(series::CACHES_ABANDONED, "cause" => cause).increment(1);
        worker.forget_prefixes();
        let (worker, epoch) = (worker.name.clone(), u64::from(rand::random::<u32>()));
        if let Err(problem) = self.change(Setting::CacheEpoch { worker, epoch }) {
            warn!("a cache that may hold wrong KV stays in use: {problem}");
        }
    }

    /// Takes in the edits that another process knows.
    pub fn merge(&self, edits: impl IntoIterator<Item = SettingEdit>) {
        let has_changed = lock(&self.table).merge(edits);
        if has_changed {
            self.changes.note();
        }
    }

    pub fn group_weights(&self) -> GroupWeights {
        lock(&self.table).group_weights()
    }

    pub fn all_edits(&self) -> Vec<SettingEdit> {
        lock(&self.table).all_edits()
    }

    /// Returns whether that changed anything. A `preStop` hook must not undo what an operator has
    /// asked for, so a drain is never shortened and an evacuation never stopped.
    pub fn drain_everywhere(
        &self,
        name: &str,
        until: DrainEnd,
        moves: bool,
    ) -> Result<bool, &'static str> {
        let known = self.of_worker(name);
        self.change(Setting::Drain {
            worker: name.to_owned(),
            until: known.drain.max(Some(until)),
            moves: moves || known.moves_streams,
        })
    }

    pub fn undrain_everywhere(&self, name: &str) -> Result<bool, &'static str> {
        self.change(Setting::Drain {
            worker: name.to_owned(),
            until: None,
            moves: false,
        })
    }

    pub fn end_drain_until_restart(&self, name: &str) {
        if self.of_worker(name).drain == Some(DrainEnd::Restart) {
            let _ = self.undrain_everywhere(name);
        }
    }

    /// The groups' weights, and the latest edits that were made here or are about our own workers.
    pub fn edits_to_repeat(&self, registry: &Registry) -> Vec<SettingEdit> {
        let table = lock(&registry.table);
        let is_ours = |name: &str| table.workers.get(name).is_some_and(|own| !own.is_remote());
        lock(&self.table).edits_to_repeat(is_ours)
    }
}
