//! A worker as one process describes it to its successor. See `control::takeover` for how this may
//! change.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Condition, Endpoint, Identity, Mode, MoriioSpec, Worker, WorkerSpec};
use crate::role::Role;

#[derive(Serialize, Deserialize)]
pub(crate) struct WorkerRecord {
    role: Role,
    url: String,
    dp_size: u16,
    moriio: MoriioRecord,
    lifetime_ms: u64,
    pub(super) condition: Condition,
    version: Option<String>,
    model: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct MoriioRecord {
    mode: Mode,
    host: String,
    handshake_port: u16,
    notify_port: u16,
    tp_size: u16,
    old_form: bool,
}

impl WorkerRecord {
    pub(super) fn of(worker: &Worker) -> Self {
        let (spec, state) = (&worker.spec, worker.state());
        let MoriioSpec {
            mode,
            ref host,
            handshake_port,
            notify_port,
            tp_size,
            old_form,
        } = spec.moriio;
        Self {
            role: spec.role,
            url: spec.endpoint.url(),
            dp_size: spec.dp_size,
            moriio: MoriioRecord {
                mode,
                host: host.to_string(),
                handshake_port,
                notify_port,
                tp_size,
                old_form,
            },
            lifetime_ms: worker.lifetime.as_millis() as u64,
            condition: state.health.condition,
            version: state.identity.version.map(|version| version.to_string()),
            model: state.identity.model.clone(),
        }
    }

    pub(super) fn spec(&self) -> Result<WorkerSpec, &'static str> {
        let MoriioRecord {
            mode,
            ref host,
            handshake_port,
            notify_port,
            tp_size,
            old_form,
        } = self.moriio;
        if self.dp_size == 0 || tp_size == 0 {
            return Err("has no ranks");
        }
        Ok(WorkerSpec {
            role: self.role,
            endpoint: Endpoint::parse(&self.url, false)?,
            dp_size: self.dp_size,
            moriio: MoriioSpec {
                mode,
                host: host.parse()?,
                handshake_port,
                notify_port,
                tp_size,
                old_form,
            },
        })
    }

    pub(super) fn lifetime(&self) -> Duration {
        Duration::from_millis(self.lifetime_ms)
    }

    pub(super) fn identity(&self) -> Identity {
        Identity {
            version: self.version.as_ref().and_then(|text| text.parse().ok()),
            model: self.model.clone(),
        }
    }
}
