//! Finds out which engine a worker runs.

use std::sync::Arc;

use tracing::{info, warn};

use super::Prober;
use crate::{
    config::EngineName,
    engine::{self, Identity},
    fleet::{AdminState, Worker, registry::membership},
};

/// Returns false if the worker is to be asked again. One that is not what it was taken for leaves the fleet,
/// and joins it again as what it is. One that no engine knows stays as it was named.
pub(super) async fn learn(prober: &Prober, worker: &Arc<Worker>) -> bool {
    let (fleet, spec) = (&prober.fleet, &worker.spec);
    let others = EngineName::ALL
        .into_iter()
        .filter(|&name| name != spec.engine);
    for name in [spec.engine].into_iter().chain(others) {
        let (ranks, is_complete) = match engine::named(name).identify(prober, worker).await {
            Identity::Unanswered => return false,
            Identity::OtherEngine => continue,
            Identity::ThisEngine { ranks, is_complete } => (ranks, is_complete),
        };
        let ranks = ranks.unwrap_or_else(|| match name == spec.engine {
            true => spec.dp_size,
            false => fleet.config().workers.ranks_per_node(spec.role),
        });
        if (name, ranks) == (spec.engine, spec.dp_size) {
            return is_complete;
        }
        let (role, address) = (spec.role, &worker.name);
        match membership::redescribe(fleet, worker, spec.described_as(name, ranks)) {
            Ok(()) => info!("{role} worker {address} runs {name} with DP {ranks}"),
            Err(refusal) => {
                warn!("{role} worker {address} runs {name}, and is removed: {refusal}");
                let _ = fleet.registry.set_admin_state(address, AdminState::Leaving);
            }
        }
        return false;
    }
    true
}
