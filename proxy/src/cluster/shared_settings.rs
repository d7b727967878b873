//! Changes the settings that all daemons share, and passes the edits to and from other processes.
//!
//! What `--config` states stands above any edit. It is not passed on, since every daemon has the file.

use std::sync::{Arc, Mutex};

use arc_swap::ArcSwap;
use tokio::sync::watch;
use tracing::warn;

use super::settings::{DrainEnd, GroupWeights, Setting, SettingEdit, SettingTable, WorkerSettings};
use crate::{
    config::Stated,
    fleet::{PendingChanges, Registry, Worker},
    observe::series,
    util::lock,
};

const IS_STATED: &str = "--config states that, so change it there";

pub(crate) struct SharedSettings {
    pub stated: ArcSwap<Stated>,
    /// Lock this last.
    pub table: Mutex<SettingTable>,
    /// Counts the settings that were changed at this daemon.
    pub own_edits: watch::Sender<u64>,
    changes: Arc<PendingChanges>,
}

impl SharedSettings {
    pub fn new(stated: &Stated, changes: Arc<PendingChanges>) -> Self {
        Self {
            stated: ArcSwap::from_pointee(stated.clone()),
            table: Mutex::default(),
            own_edits: watch::Sender::default(),
            changes,
        }
    }

    pub fn of_worker(&self, name: &str) -> WorkerSettings {
        let edited = lock(&self.table).of_worker(name);
        let Some(stated) = self.stated.load().workers.get(name).cloned() else {
            return edited;
        };
        WorkerSettings {
            group: stated.group.or(edited.group),
            weight: stated.weight.or(edited.weight),
            drain: edited
                .drain
                .max(stated.is_drained.then_some(DrainEnd::Undrain)),
            moves_streams: edited.moves_streams || stated.moves_streams,
            ..edited
        }
    }

    /// Fails if an operator's edit would have no effect.
    pub fn check_is_not_stated(&self, setting: &Setting) -> Result<(), &'static str> {
        let stated = self.stated.load();
        let of = |worker: &str| stated.workers.get(worker).cloned().unwrap_or_default();
        let is_stated = match setting {
            Setting::GroupWeights(_) => !stated.groups.is_empty(),
            Setting::Group { worker, .. } => of(worker).group.is_some(),
            Setting::Weight { worker, .. } => of(worker).weight.is_some(),
            Setting::Drain { worker, until, .. } => until.is_none() && of(worker).is_drained,
            Setting::Nodes { .. } | Setting::CacheEpoch { .. } => false,
        };
        if is_stated { Err(IS_STATED) } else { Ok(()) }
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
        let stated = &self.stated.load().groups;
        if stated.is_empty() {
            return lock(&self.table).group_weights();
        }
        stated
            .iter()
            .map(|(name, group)| (name.clone(), group.weight))
            .collect()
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
        let known = lock(&self.table).of_worker(name);
        self.change(Setting::Drain {
            worker: name.to_owned(),
            until: known.drain.max(Some(until)),
            moves: moves || known.moves_streams,
        })
    }

    pub fn undrain_everywhere(&self, name: &str) -> Result<bool, &'static str> {
        self.change(Setting::undrain(name))
    }

    pub fn end_drain_until_restart(&self, name: &str) {
        let known = lock(&self.table).of_worker(name);
        if known.drain == Some(DrainEnd::Restart) {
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
