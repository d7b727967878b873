//! Holds what operators set for the whole fleet: the groups' weights, and a worker's group, weight,
//! drain and nodes. A worker's cache epoch travels in the same way.
//!
//! Any daemon takes a change, and passes it on in its Lease, its hints and a takeover. Of two edits
//! of one setting the later one stands, so all daemons agree whatever the order of arrival.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::config::{
    Nodes,
    values::{check_group_name, check_weight},
};

const MAX_SETTINGS: usize = 16_384;
const MAX_WORKER_NAME: usize = 1024;

/// Any edit fits into this many bytes of JSON.
pub(crate) const MAX_EDIT: usize = 8 << 10;
/// The most edits of workers that one daemon repeats to the others.
const MAX_REPEATED: usize = 256;
/// A setting that was cleared, or whose worker has left, is kept for this long. That outlasts the
/// Lease of a dead daemon, which could otherwise bring an older value back.
const KEPT_FOR: Duration = Duration::from_secs(2 * 3600);

pub(crate) type GroupWeights = BTreeMap<String, f32>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Setting {
    GroupWeights(GroupWeights),
    Group {
        worker: String,
        name: Option<Arc<str>>,
    },
    Weight {
        worker: String,
        weight: Option<f32>,
    },
    Drain {
        worker: String,
        until: Option<DrainEnd>,
        /// Whether its streams are moved to other workers.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        moves: bool,
    },
    /// Those of the MoRI-IO instance whose first API server this is.
    Nodes {
        worker: String,
        nodes: Option<Nodes>,
    },
    /// See `SharedSettings::abandon_cache`.
    CacheEpoch {
        worker: String,
        epoch: u64,
    },
}

/// The shorter drain comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum DrainEnd {
    /// The worker restarts or leaves the fleet.
    Restart,
    Undrain,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SettingEdit {
    /// Microseconds since 1970, or one more than the version that it replaces.
    version: u64,
    setting: Setting,
}

#[derive(Default)]
pub(crate) struct WorkerSettings {
    pub group: Option<Arc<str>>,
    pub weight: Option<f32>,
    pub drain: Option<DrainEnd>,
    pub moves_streams: bool,
    pub nodes: Option<Nodes>,
    pub cache_epoch: Option<u64>,
}

struct Entry {
    edit: SettingEdit,
    /// Whether it was made at this daemon.
    is_own: bool,
    last_needed: Instant,
}

/// Entries by their worker's name. The groups' weights are under the empty name.
#[derive(Default)]
pub(crate) struct SettingTable(BTreeMap<String, Vec<Entry>>);

impl Setting {
    pub fn undrain(worker: &str) -> Self {
        Self::Drain {
            worker: worker.to_owned(),
            until: None,
            moves: false,
        }
    }

    fn worker(&self) -> &str {
        match self {
            Self::GroupWeights(_) => "",
            Self::Group { worker, .. }
            | Self::Weight { worker, .. }
            | Self::Drain { worker, .. }
            | Self::Nodes { worker, .. }
            | Self::CacheEpoch { worker, .. } => worker,
        }
    }

    fn is_cleared(&self) -> bool {
        matches!(
            self,
            Self::Group { name: None, .. }
                | Self::Weight { weight: None, .. }
                | Self::Drain { until: None, .. }
                | Self::Nodes { nodes: None, .. }
        )
    }

    pub fn check(&self) -> Result<(), &'static str> {
        let fits = || serde_json::to_vec(self).is_ok_and(|json| json.len() < MAX_EDIT - 80);
        match self {
            Self::GroupWeights(weights) => {
                for name in weights.keys() {
                    check_group_name(name)?;
                }
                weights.values().copied().try_for_each(check_weight)?;
                fits()
                    .then_some(())
                    .ok_or("the groups' names and weights take more than 8,000 bytes")
            }
            _ if !(1..=MAX_WORKER_NAME).contains(&self.worker().len()) => Err("it names no worker"),
            Self::Group { name, .. } => name.as_deref().map_or(Ok(()), check_group_name),
            Self::Weight { weight, .. } => weight.map_or(Ok(()), check_weight),
            Self::Nodes { .. } => fits()
                .then_some(())
                .ok_or("its nodes take more than 8,000 bytes"),
            Self::Drain { .. } | Self::CacheEpoch { .. } => Ok(()),
        }
    }
}

impl SettingEdit {
    /// Returns `None` for an edit that is invalid, or of a kind that a later release has added.
    pub fn read<'a>(from: impl serde::Deserializer<'a>) -> Option<Self> {
        let edit = Self::deserialize(from).ok()?;
        edit.check().is_ok().then_some(edit)
    }

    pub fn check(&self) -> Result<(), &'static str> {
        self.setting.check()
    }
}

impl SettingTable {
    fn entries_of(&self, worker: &str) -> impl Iterator<Item = &Entry> {
        self.0.get(worker).into_iter().flatten()
    }

    fn edit_like(&self, setting: &Setting) -> Option<&SettingEdit> {
        let mut edits = self.entries_of(setting.worker()).map(|entry| &entry.edit);
        edits.find(|edit| is_same_kind(&edit.setting, setting))
    }

    /// Returns whether the edit was taken.
    fn apply(&mut self, edit: SettingEdit, is_own: bool) -> bool {
        let is_taken = match self.edit_like(&edit.setting) {
            Some(known) => known.version < edit.version,
            None => self.0.len() < MAX_SETTINGS || edit.setting.worker().is_empty(),
        };
        if is_taken {
            let entries = self.0.entry(edit.setting.worker().to_owned()).or_default();
            entries.retain(|entry| !is_same_kind(&entry.edit.setting, &edit.setting));
            entries.push(Entry {
                edit,
                is_own,
                last_needed: Instant::now(),
            });
        }
        is_taken
    }

    pub fn of_worker(&self, name: &str) -> WorkerSettings {
        let mut settings = WorkerSettings::default();
        for entry in self.entries_of(name) {
            match &entry.edit.setting {
                Setting::Group { name, .. } => settings.group.clone_from(name),
                Setting::Weight { weight, .. } => settings.weight = *weight,
                Setting::Drain { until, moves, .. } => {
                    (settings.drain, settings.moves_streams) = (*until, *moves)
                }
                Setting::CacheEpoch { epoch, .. } => settings.cache_epoch = Some(*epoch),
                Setting::Nodes { nodes, .. } => settings.nodes.clone_from(nodes),
                Setting::GroupWeights(_) => {}
            }
        }
        settings
    }

    pub fn group_weights(&self) -> GroupWeights {
        match self.entries_of("").next().map(|entry| &entry.edit.setting) {
            Some(Setting::GroupWeights(weights)) => weights.clone(),
            _ => GroupWeights::new(),
        }
    }

    /// Makes an edit of our own. Returns whether that changed anything.
    pub fn set(&mut self, setting: Setting) -> Result<bool, &'static str> {
        setting.check()?;
        let known = self.edit_like(&setting);
        if known.map_or(setting.is_cleared(), |known| known.setting == setting) {
            return Ok(false);
        }
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let version = known.map_or(now, |known| now.max(known.version.saturating_add(1)));
        if !self.apply(SettingEdit { version, setting }, true) {
            return Err("there is no room for another setting");
        }
        Ok(true)
    }

    /// Returns whether any of the edits was news.
    pub fn merge(&mut self, edits: impl IntoIterator<Item = SettingEdit>) -> bool {
        let edits = edits.into_iter();
        edits.fold(false, |has_changed, edit| {
            self.apply(edit, false) | has_changed
        })
    }

    pub fn all_edits(&self) -> Vec<SettingEdit> {
        let entries = self.0.values().flatten();
        entries.map(|entry| entry.edit.clone()).collect()
    }

    pub fn edits_to_repeat(&self, is_own_worker: impl Fn(&str) -> bool) -> Vec<SettingEdit> {
        let mut entries: Vec<_> = self.0.values().flatten().collect();
        entries.retain(|entry| {
            let name = entry.edit.setting.worker();
            !name.is_empty() && (entry.is_own || is_own_worker(name))
        });
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.edit.version));
        entries.truncate(MAX_REPEATED);
        let entries = self.entries_of("").chain(entries);
        entries.map(|entry| entry.edit.clone()).collect()
    }

    /// Forgets old settings. Returns the workers that were drained here and have left the fleet.
    pub fn forget_old(&mut self, is_in_fleet: impl Fn(&str) -> bool) -> Vec<String> {
        let (now, mut departed) = (Instant::now(), Vec::new());
        self.0.retain(|name, entries| {
            let is_present = name.is_empty() || is_in_fleet(name);
            entries.retain_mut(|entry| {
                let setting = &entry.edit.setting;
                if is_present && !setting.is_cleared() {
                    entry.last_needed = now;
                }
                let is_drain = matches!(setting, Setting::Drain { until: Some(_), .. });
                if is_drain && entry.is_own && !is_present {
                    departed.push(name.clone());
                }
                now < entry.last_needed + KEPT_FOR
            });
            !entries.is_empty()
        });
        departed
    }
}

fn is_same_kind(one: &Setting, other: &Setting) -> bool {
    std::mem::discriminant(one) == std::mem::discriminant(other)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Every later release must read this.
    #[test]
    fn stored_edits_are_read_and_written_alike_and_the_later_one_stands() {
        let stored = json!([
            {"version": 5, "setting": {"group_weights": {"v1": 95.0, "v2": 5.0}}},
            {"version": 7, "setting": {"drain": {"worker": "10.0.0.1:8000", "until": "undrain"}}},
            {"version": 6, "setting": {"group": {"worker": "10.0.0.1:8000", "name": "v2"}}},
            {"version": 6, "setting": {"weight": {"worker": "10.0.0.1:8000", "weight": 2.5}}},
            {"version": 8, "setting": {"drain": {"worker": "10.0.0.2:8000", "until": "restart", "moves": true}}},
            {"version": 9, "setting": {"cache_epoch": {"worker": "10.0.0.3:8000", "epoch": 7}}},
        ]);
        let read = |edits: &serde_json::Value| -> Vec<_> {
            let edits = edits.as_array().unwrap().iter();
            edits.filter_map(SettingEdit::read).collect()
        };
        let others = read(&json!([
            {"version": 6, "setting": {"drain": {"worker": "10.0.0.1:8000", "until": "restart"}}},
            {"version": 9, "setting": {"weight": {"worker": "10.0.0.1:8000", "weight": -1}}},
            {"version": 9, "setting": {"added_later": {}}},
        ]));
        for edits in [[read(&stored), others.clone()], [others, read(&stored)]] {
            let mut settings = SettingTable::default();
            assert!(settings.merge(edits.concat()));
            assert_eq!(json!(settings.all_edits()), stored);
        }
    }
}
