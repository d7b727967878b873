//! Describes the fleet to the process that takes over, and starts a fleet from such a record.
//! `takeover/message.rs` says how the format may change between releases.

use std::{
    collections::HashSet,
    mem::{replace, take},
    sync::Arc,
};

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use tracing::warn;

use super::settings::{GroupWeights, SettingEdit};
use crate::{
    fleet::{
        AdminState, Fleet, Health, HealthStatus, Known, Origin, PodGroup, Worker, WorkerInfo,
        WorkerSpec, snapshot::publisher,
    },
    util::lock,
};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct FleetRecord {
    pub workers: Vec<WorkerRecord<InTakeover>>,
    /// The name of each worker that flags name and an operator has removed.
    removed: Vec<String>,
    /// The latest start at each address, including those of workers that have left.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    starts: Vec<(String, Known)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(deserialize_with = "known_edits")]
    settings: Vec<SettingEdit>,
    /// The hashes of the aliases whose workers are kept apart by their roots.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    strict_models: Vec<u64>,
    /// Those in force, even if `--config` states them. They only tell the successor which names are not new.
    #[serde(default, skip_serializing_if = "GroupWeights::is_empty")]
    pub group_weights: GroupWeights,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pod_groups: Vec<PodGroup>,
}

/// Leaves out the edits that are invalid, or of a kind that a later release has added.
pub(super) fn known_edits<'a, D: Deserializer<'a>>(from: D) -> Result<Vec<SettingEdit>, D::Error> {
    let edits = Vec::<Value>::deserialize(from)?;
    Ok(edits.iter().filter_map(SettingEdit::read).collect())
}

/// A worker as one process describes it to another. `S` is how it stands, which differs by the occasion.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct WorkerRecord<S> {
    #[serde(flatten)]
    pub spec: WorkerSpec,
    #[serde(flatten)]
    pub info: WorkerInfo,
    #[serde(flatten)]
    pub status: S,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct InTakeover {
    origin: Origin,
    #[serde(rename = "duty")]
    admin_state: AdminState,
    #[serde(
        rename = "said_to_be_drained",
        default,
        skip_serializing_if = "std::ops::Not::not"
    )]
    reported_as_drained: bool,
    #[serde(rename = "condition")]
    health: HealthStatus,
}

impl FleetRecord {
    pub fn of(fleet: &Fleet) -> Self {
        let starts = lock(&fleet.starts).all();
        let strict_models = lock(&fleet.snapshots.groups).strict_models();
        let pod_groups = lock(&fleet.registry.table).pod_groups.clone();
        Self {
            starts,
            pod_groups,
            group_weights: fleet.settings.group_weights(),
            settings: fleet.settings.all_edits(),
            strict_models,
            ..Self::of_workers(fleet)
        }
    }

    /// Has only what [`Self::follow`] reads.
    pub fn of_workers(fleet: &Fleet) -> Self {
        let table = lock(&fleet.registry.table);
        let workers = table.workers.values().map(|worker| {
            let state = worker.state();
            let status = InTakeover {
                origin: worker.origin,
                admin_state: state.admin_state,
                reported_as_drained: state.reported_as_drained,
                health: state.health.status,
            };
            WorkerRecord {
                spec: worker.spec.clone(),
                info: state.info.clone(),
                status,
            }
        });
        Self {
            workers: workers.collect(),
            removed: table.removed.iter().cloned().collect(),
            ..Self::default()
        }
    }

    /// Adds the workers that this process's flags name, and those that the previous process found
    /// in other ways. Each keeps its inherited health, so that it can serve at once.
    pub fn populate(mut self, fleet: &Fleet, mut flagged: Vec<WorkerSpec>) {
        for (key, known) in self.starts {
            *lock(&fleet.starts).at(key) = known;
        }
        for alias in self.strict_models {
            lock(&fleet.snapshots.groups).note_strict(alias);
        }
        fleet.settings.merge(self.settings);
        let registry = &fleet.registry;
        let mut table = lock(&registry.table);
        if fleet.config().kubernetes.service_discovery {
            table.pod_groups = self.pod_groups;
        }
        self.removed.extend(take(&mut table.removed));
        for gone in flagged.extract_if(.., |spec| self.removed.contains(&spec.endpoint.to_string()))
        {
            table.removed.insert(gone.endpoint.to_string());
        }
        self.workers
            .retain(|record| record.status.admin_state != AdminState::Leaving);
        for named in &mut flagged {
            let mut specs = self.workers.iter().map(|record| &record.spec);
            if let Some(described) = specs.find(|spec| spec.is_named_as(named)) {
                *named = described.clone();
            }
        }
        let is_kept = |status: &InTakeover| match status.origin {
            Origin::Flag | Origin::Header => false,
            Origin::Pod => fleet.config().kubernetes.service_discovery,
            // An adopted worker that is still unconfirmed is adopted again, with the same checks.
            Origin::Lease if status.health == HealthStatus::Starting => false,
            Origin::Lease => fleet.config().kubernetes.fleet.is_some(),
            Origin::Heartbeat { .. } | Origin::Api => true,
        };
        let others = self.workers.iter().filter(|record| is_kept(&record.status));
        let others = others.map(|record| (record.spec.clone(), record.status.origin));
        for (spec, origin) in others.chain(flagged.into_iter().map(|spec| (spec, Origin::Flag))) {
            let name = spec.endpoint.to_string();
            if let Err(refusal) = registry.insert_worker(&mut table, spec, origin) {
                warn!("worker {name} is left out: {refusal}");
            }
        }
        for record in self.workers {
            if let Some(worker) = table.workers.get(&record.name()) {
                record.apply_to(worker);
            }
        }
        drop(table);
        publisher::rebuild(fleet);
    }

    /// Has a process that was replaced follow its successor's workers, so that its streams can go on there.
    /// Pods and Leases it watches itself.
    pub fn follow(mut self, fleet: &Fleet) {
        self.workers
            .retain(|record| !matches!(record.status.origin, Origin::Pod | Origin::Lease));
        let names: HashSet<_> = self.workers.iter().map(WorkerRecord::name).collect();
        let registry = &fleet.registry;
        let mut table = lock(&registry.table);
        // A worker that only our own flags name stays, in case the ports come back.
        let has_left = |name: &String, worker: &mut Arc<Worker>| match worker.origin {
            Origin::Heartbeat { .. } | Origin::Api => {
                !names.contains(name) && worker.open_legs() == 0
            }
            _ => self.removed.contains(name) && worker.open_legs() == 0,
        };
        let gone = table.workers.extract_if(.., has_left);
        let mut has_changed = gone.map(|(_, worker)| worker.depart()).count() > 0;
        for record in self.workers {
            let InTakeover {
                origin,
                admin_state,
                health,
                ..
            } = record.status;
            let known = table.workers.get(&record.name());
            if let Some(known) = known
                && (known.spec == record.spec || origin == Origin::Flag)
            {
                has_changed |= replace(&mut known.state().admin_state, admin_state) != admin_state;
            } else if (health, admin_state) == (HealthStatus::Healthy, AdminState::Active)
                && let Ok(worker) = registry.insert_worker(&mut table, record.spec.clone(), origin)
            {
                record.apply_to(&worker);
                if origin == Origin::Flag {
                    table.borrowed.push(worker);
                }
                has_changed = true;
            }
        }
        if has_changed {
            fleet.publish();
        }
    }
}

impl<S> WorkerRecord<S> {
    /// The worker's key in the fleet's table.
    pub fn name(&self) -> String {
        self.spec.endpoint.to_string()
    }
}

impl WorkerRecord<InTakeover> {
    fn apply_to(self, worker: &Worker) {
        let mut state = worker.state();
        state.reported_as_drained = self.status.reported_as_drained;
        state.admin_state = self.status.admin_state;
        state.health = Health::inherited(self.status.health);
        state.info = self.info;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// What version 1 of the takeover protocol holds. Every later release must read this.
    #[test]
    fn a_version_1_record_is_read_whole() {
        let stored = json!({"removed": ["10.0.0.9:8000"], "workers": [
            {
                "role": "decode", "url": "http://10.0.0.2:8200", "dp_size": 8, "bootstrap_port": null, "p2p_address": null,
                "moriio": {
                    "mode": "write", "host": "10.0.0.1", "handshake_port": 6301, "notify_port": 61005, "tp_size": 1,
                    "dp_size": 16, "first_rank": 8, "span": {"ranks_per_node": 8, "hosts": ["10.0.0.1", "10.0.0.2"]},
                    "old_form": false,
                },
                "origin": {"heartbeat": {"lifetime_ms": 10500}}, "duty": "drained", "condition": "ejected",
                "version": "0.35.0", "model": "m", "engines": [],
            },
            {
                "role": "prefill", "url": "https://vllm_p:443", "dp_size": 2, "bootstrap_port": 8998,
                "p2p_address": "10.0.0.3:14579", "moriio": null, "origin": "api", "duty": "active",
                "condition": "healthy", "version": "0.36.0.dev", "model": null, "engines": ["e0", null],
            },
        ]});
        let record: FleetRecord = serde_json::from_value(stored.clone()).unwrap();
        assert_eq!(serde_json::to_value(record).unwrap(), stored);

        let mut with_optional = stored.clone();
        let start = json!({"at": 1_800_000_000_000_u64, "first_used": null, "port_reused_at": 1_800_000_000_000_u64});
        let known = json!({"start": start, "prompt_tokens": 9, "last_read": 1_800_000_005_000_u64, "was_refused": true});
        with_optional["starts"] = json!([["decode 10.0.0.1:6301@8", known]]);
        with_optional["settings"] =
            json!([{"version": 5, "setting": {"group_weights": {"v2": 5.0}}}]);
        with_optional["strict_models"] = json!([7]);
        let worker = &mut with_optional["workers"][0];
        (worker["start"], worker["root"], worker["group"]) =
            (start, "/weights/2".into(), "v2".into());
        let record: FleetRecord = serde_json::from_value(with_optional.clone()).unwrap();
        assert_eq!(json!(record), with_optional);
    }
}
