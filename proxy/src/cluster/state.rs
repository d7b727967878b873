//! What `--state-file` holds. Every later release must read it, so add only members that have a default.

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::Instant;
use tracing::warn;

use super::settings::SettingEdit;
use crate::{
    fleet::{AdminState, Fleet, Known, Origin, WorkerSpec},
    util::lock,
};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct State {
    settings: Vec<SettingEdit>,
    /// The workers that were added through the API. Any other is found again as it is now.
    added: Vec<WorkerSpec>,
    /// Those that flags name and an operator has removed, and those that are drained only here.
    removed: Vec<String>,
    drained: Vec<String>,
    starts: Vec<(String, Known)>,
    /// The hashes of the aliases whose workers are kept apart by their roots.
    strict_models: Vec<u64>,
    /// Tenants' totals, only after a clean exit. Older ones would look to Prometheus like a reset, and be billed again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub totals: Option<Value>,
}

impl State {
    pub fn of(fleet: &Fleet) -> Self {
        let mut state = Self {
            settings: fleet.settings.all_edits(),
            ..Self::default()
        };
        state.starts = lock(&fleet.starts).all();
        state.strict_models = lock(&fleet.snapshots.groups).strict_models();
        let table = lock(&fleet.registry.table);
        state.removed.extend(table.removed.iter().cloned());
        state.drained.extend(table.awaited_drains.keys().cloned());
        for (name, worker) in &table.workers {
            let admin_state = worker.state().admin_state;
            if worker.origin == Origin::Api && admin_state != AdminState::Leaving {
                state.added.push(worker.spec.clone());
            }
            if admin_state == AdminState::Drained && !worker.state().reported_as_drained {
                state.drained.push(name.clone());
            }
        }
        state
    }

    pub(super) fn checked(self) -> Result<Self> {
        let checked = self.settings.iter().try_for_each(SettingEdit::check);
        checked.map(|()| self).map_err(|problem| anyhow!(problem))
    }

    /// Equal for two states that differ only in how much work the workers have done.
    pub(super) fn without_counters(&self) -> impl Serialize {
        let mut starts: Vec<_> = self
            .starts
            .iter()
            .map(|(key, known)| (key, known.start))
            .collect();
        starts.sort_unstable_by_key(|&(key, _)| key);
        let mut strict_models = self.strict_models.clone();
        strict_models.sort_unstable();
        (
            &self.settings,
            &self.added,
            &self.removed,
            &self.drained,
            &self.totals,
            starts,
            strict_models,
        )
    }

    /// Call this before the fleet has any worker.
    pub fn restore(self, fleet: &Fleet) {
        for (key, known) in self.starts {
            *lock(&fleet.starts).at(key) = known;
        }
        for alias in self.strict_models {
            lock(&fleet.snapshots.groups).note_strict(alias);
        }
        fleet.settings.merge(self.settings);
        let mut table = lock(&fleet.registry.table);
        table.removed.extend(self.removed);
        table
            .awaited_drains
            .extend(self.drained.into_iter().map(|name| (name, Instant::now())));
        for spec in self.added {
            let name = spec.endpoint.to_string();
            if let Err(refusal) = fleet.registry.insert_worker(&mut table, spec, Origin::Api) {
                warn!("worker {name} is left out: {refusal}");
            }
        }
    }
}
