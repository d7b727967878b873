//! Describes the fleet to the process that takes over, and starts a fleet from such a record.
//! `control::takeover` says how the format may change between releases.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tracing::warn;

use super::settings::SettingEdit;
use crate::{
    fleet::{AdminState, Fleet, Health, HealthStatus, Known, Origin, WorkerInfo, WorkerSpec},
    util::lock,
};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct FleetRecord {
    pub workers: Vec<WorkerRecord>,
    /// The name of each worker that flags name and an operator has removed.
    removed: Vec<String>,
    /// The latest start at each address, including those of workers that have left.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    starts: Vec<(String, Known)>,
    /// Each is an [`SettingEdit`], unless a later release wrote it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    settings: Vec<Value>,
    /// The hashes of the aliases whose workers are kept apart by their roots.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    strict_models: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct WorkerRecord {
    #[serde(flatten)]
    spec: WorkerSpec,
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
    #[serde(flatten)]
    info: WorkerInfo,
}

impl Fleet {
    pub fn record(&self) -> FleetRecord {
        let starts = lock(&self.starts).all();
        let strict_models = lock(&self.groups).strict_models();
        let settings = self.all_edits().iter().map(|edit| json!(edit)).collect();
        let table = lock(&self.table);
        let workers = table.workers.values().map(|worker| {
            let state = worker.state();
            let (admin_state, health, info) =
                (state.admin_state, state.health.status, state.info.clone());
            WorkerRecord {
                spec: worker.spec.clone(),
                origin: worker.origin,
                admin_state,
                reported_as_drained: state.reported_as_drained,
                health,
                info,
            }
        });
        FleetRecord {
            workers: workers.collect(),
            removed: table.removed.iter().cloned().collect(),
            starts,
            settings,
            strict_models,
        }
    }

    /// Adds the workers that this process's flags name, and those that the previous process found
    /// in other ways. Each keeps its inherited health, so that it can serve at once.
    pub fn populate(&self, mut flagged: Vec<WorkerSpec>, inherited: FleetRecord) {
        for (key, known) in inherited.starts {
            *lock(&self.starts).at(key) = known;
        }
        for alias in inherited.strict_models {
            lock(&self.groups).note_strict(alias);
        }
        self.merge_edits(inherited.settings.iter().filter_map(SettingEdit::read));
        let mut table = lock(&self.table);
        for gone in flagged.extract_if(.., |spec| {
            inherited.removed.contains(&spec.endpoint.to_string())
        }) {
            table.removed.insert(gone.endpoint.to_string());
        }
        let others = inherited
            .workers
            .iter()
            .filter(|record| record.admin_state != AdminState::Leaving)
            .filter(|record| match record.origin {
                Origin::Flag | Origin::Header => false,
                Origin::Pod => self.config.kubernetes.service_discovery,
                // An adopted worker that is still unconfirmed is adopted again, with the same checks.
                Origin::Lease if record.health == HealthStatus::Starting => false,
                Origin::Lease => self.config.kubernetes.fleet.is_some(),
                Origin::Heartbeat { .. } | Origin::Api => true,
            });
        let others = others.map(|record| (record.spec.clone(), record.origin));
        for (spec, origin) in others.chain(flagged.into_iter().map(|spec| (spec, Origin::Flag))) {
            let name = spec.endpoint.to_string();
            if let Err(refusal) = self.insert_worker(&mut table, spec, origin) {
                warn!("worker {name} is left out: {refusal}");
            }
        }
        for record in inherited
            .workers
            .into_iter()
            .filter(|record| record.admin_state != AdminState::Leaving)
        {
            if let Some(worker) = table.workers.get(&record.spec.endpoint.to_string()) {
                let mut state = worker.state();
                state.reported_as_drained = record.reported_as_drained;
                (state.health, state.info, state.admin_state) = (
                    Health::inherited(record.health),
                    record.info,
                    record.admin_state,
                );
            }
        }
        drop(table);
        self.publish();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What version 1 of the takeover protocol holds. Every later release must read this.
    #[test]
    fn a_version_1_record_is_read_whole() {
        let stored = serde_json::json!({"removed": ["10.0.0.9:8000"], "workers": [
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
