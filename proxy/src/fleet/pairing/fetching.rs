//! Decides which slots can fetch a prefix from each other. NIXL's pull takes each worker's side from the leg,
//! so that is an ordinary transfer between workers of any role.

use std::sync::atomic::Ordering::Relaxed;

use super::rule;
use crate::{
    config::{Config, ConnectorName},
    engine::capabilities,
    fleet::{Slot, WorkerView},
};

pub(crate) fn is_fit(view: &WorkerView, config: &Config) -> bool {
    let (info, spec) = (&view.info, &view.worker.spec);
    let is_wanted = capabilities::connector(spec.engine, &config.workers) == ConnectorName::Nixl
        && config.sidecar.is_none()
        && !config.routing.no_prefix_fetch;
    is_wanted
        && (info.cache.as_ref()).is_some_and(|cache| cache.is_consumer && !cache.is_hybrid)
        && view.capabilities.takes_prompt_ids
        && !view.has_rust_frontend()
        && spec.p2p_address.is_none()
        && !info.returns_routed_experts
}

pub(crate) fn can_fetch(source: &Slot, to: &Slot) -> bool {
    let (one, other) = (&source.view, &to.view);
    // Most workers are alike, and comparing their fingerprints would take far longer.
    let kind = |view: &WorkerView| (view.family, view.format_hash, view.group.key);
    [one, other]
        .iter()
        .all(|view| view.fetches && !view.is_on_trial)
        && source.load.hash != to.load.hash
        && source.load.cache.capacity() > 0
        && one.worker.uses_pulls.load(Relaxed)
        && to.engine().is_none()
        && (kind(one) == kind(other) || rule::obstacle(one, source.rank, other).is_none())
}
