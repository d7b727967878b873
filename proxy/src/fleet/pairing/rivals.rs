//! Sorts the workers of each model by their fingerprints.
//!
//! A trainer changes weights while workers run, and a template may print the date. So a worker whose
//! fingerprint differs from another's is asked again, in case its own is merely old.

use std::hash::BuildHasher;

use foldhash::{HashMap, HashSet, fast::FixedState};

use crate::fleet::{Weights, WorkerView};

/// Gives fingerprints that agree one value, so that their workers share one set of partners. Then
/// completes what follows from each worker's format.
pub(crate) fn mark(views: &mut [WorkerView]) {
    let hasher = FixedState::default();
    let mut known = Vec::<Weights>::new();
    let mut by_model = HashMap::<_, HashSet<u64>>::default();
    for view in views.iter_mut() {
        for weights in view.format.weights.iter_mut().flatten() {
            let is_alike =
                |other: &&Weights| weights.agrees_with(other) && weights.has_precision_of(other);
            match known.iter().find(is_alike) {
                Some(alike) => *weights = alike.clone(),
                None => known.push(weights.clone()),
            }
        }
        view.format_hash = hasher.hash_one(&view.format);
        let fingerprint = (&view.format.weights[0], view.info.rendering);
        if view.health.passes_probes() && fingerprint != (&None, None) {
            let fingerprints = by_model.entry(model_of(view)).or_default();
            fingerprints.insert(hasher.hash_one(fingerprint));
        }
    }
    for view in views {
        let rivals = by_model.get(&model_of(view)).filter(|all| all.len() > 1);
        view.rivals = rivals.map(|all| all.iter().fold(0, |sum, hash| sum ^ hash));
    }
}

/// Workers that their groups keep apart are expected to differ.
fn model_of(view: &WorkerView) -> (u64, Option<u64>) {
    let group = view.group.key;
    (view.family, group.is_strict().then_some(group.hash))
}
