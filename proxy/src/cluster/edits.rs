//! Changes the shared settings, and passes the edits to and from other processes.

use tracing::warn;

use super::settings::{GroupWeights, Setting, SettingEdit};
use crate::{
    fleet::{Fleet, Worker},
    observe::series,
    util::lock,
};

impl Fleet {
    /// Changes a setting for every daemon. Returns whether that made a difference.
    pub fn change_setting(&self, setting: Setting) -> Result<bool, &'static str> {
        let has_changed = self.store_setting(setting)?;
        if has_changed {
            self.publish();
        }
        Ok(has_changed)
    }

    /// vLLM has no call in production that empties its prefix cache. So if that may hold wrong KV, the
    /// worker's legs get a new salt from every daemon, and never find those blocks.
    pub fn abandon_cache(&self, worker: &Worker, cause: &'static str) {
        metrics::counter!(series::CACHES_ABANDONED, "cause" => cause).increment(1);
        worker.forget_prefixes();
        let (worker, epoch) = (worker.name.clone(), u64::from(rand::random::<u32>()));
        if let Err(problem) = self.change_setting(Setting::CacheEpoch { worker, epoch }) {
            warn!("a cache that may hold wrong KV stays in use: {problem}");
        }
    }

    pub fn store_setting(&self, setting: Setting) -> Result<bool, &'static str> {
        let has_changed = lock(&self.settings).set(setting)?;
        if has_changed {
            self.own_edits.send_modify(|count| *count += 1);
        }
        Ok(has_changed)
    }

    /// Takes in the edits that another process knows.
    pub fn merge_edits(&self, edits: impl IntoIterator<Item = SettingEdit>) {
        let has_changed = lock(&self.settings).merge(edits);
        if has_changed {
            self.publish();
        }
    }

    pub fn group_weights(&self) -> GroupWeights {
        lock(&self.settings).group_weights()
    }

    pub fn all_edits(&self) -> Vec<SettingEdit> {
        lock(&self.settings).all_edits()
    }

    /// The groups' weights, and the latest edits that were made here or are about our own workers.
    pub fn edits_to_repeat(&self) -> Vec<SettingEdit> {
        let table = lock(&self.table);
        let is_ours = |name: &str| {
            table
                .workers
                .get(name)
                .is_some_and(|worker| !worker.is_remote())
        };
        lock(&self.settings).edits_to_repeat(is_ours)
    }
}
