//! Sorts the workers of each model by their fingerprints.
//!
//! A trainer changes weights while workers run, and a template may print the date. So a worker whose
//! fingerprint differs from another's is asked again, in case its own is merely old.

use std::hash::BuildHasher;

use foldhash::{HashMap, HashSet, fast::FixedState};

use super::{Member, Weights};

/// Gives fingerprints that agree one value, so that their workers share one set of partners. Then
/// completes what follows from each member's format.
pub(super) fn mark(members: &mut [Member]) {
    let hasher = FixedState::default();
    let mut known = Vec::<Weights>::new();
    let mut by_model = HashMap::<_, HashSet<u64>>::default();
    for member in members.iter_mut() {
        for weights in member.format.weights.iter_mut().flatten() {
            let is_alike =
                |other: &&Weights| weights.agrees_with(other) && weights.has_precision_of(other);
            match known.iter().find(is_alike) {
                Some(alike) => *weights = alike.clone(),
                None => known.push(weights.clone()),
            }
        }
        member.format_hash = hasher.hash_one(&member.format);
        let fingerprint = (&member.format.weights[0], member.info.rendering);
        if member.health.passes_probes() && fingerprint != (&None, None) {
            let fingerprints = by_model.entry(model_of(member)).or_default();
            fingerprints.insert(hasher.hash_one(fingerprint));
        }
    }
    for member in members {
        let rivals = by_model.get(&model_of(member)).filter(|all| all.len() > 1);
        member.rivals = rivals.map(|all| all.iter().fold(0, |sum, hash| sum ^ hash));
    }
}

/// Workers that their groups keep apart are expected to differ.
fn model_of(member: &Member) -> (u64, Option<u64>) {
    let group = member.group.key;
    (member.family, group.is_strict().then_some(group.hash))
}
