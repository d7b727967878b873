//! Knows a vLLM worker by its answer to `/version`.

use std::sync::Arc;

use tracing::warn;

use crate::{
    engine::{Identity, Prober},
    fleet::Worker,
};

const MAX_RELEASE: usize = 128;

pub(super) async fn identify(prober: &Prober, worker: &Arc<Worker>) -> Identity {
    let Prober { fleet, upstream } = prober;
    let Some(answer) = upstream
        .get_json(worker, "/version", &prober.checks())
        .await
    else {
        return Identity::Unanswered;
    };
    let release = answer["version"].as_str();
    let version = release.and_then(|text| text.parse().ok());
    fleet.learn(worker, |info| {
        info.version = version;
        info.release = release
            .filter(|text| text.len() <= MAX_RELEASE)
            .map(Into::into);
        info.takes_global_ranks = answer["rust_frontend_version"].is_string();
    });
    if version.is_none()
        && worker.spec.moriio.is_some()
        && fleet.config().workers.assume_vllm_version.is_none()
    {
        warn!(
            "worker {} names no release at /version, so it is treated as an old one: see --assume-vllm-version",
            worker.name
        );
    }
    // No other engine registers itself.
    if release.is_some() || worker.spec.moriio.is_some() {
        Identity::ThisEngine {
            ranks: None,
            is_complete: true,
        }
    } else {
        Identity::OtherEngine
    }
}
