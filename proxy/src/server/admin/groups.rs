//! Serves `/groups`, which lists the groups of workers and sets their weights.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use tracing::info;

use crate::{
    cluster::settings::{GroupWeights, Setting},
    fleet::Fleet,
    role::Role,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct NewWeights {
    weights: GroupWeights,
}

/// Each group that has a worker or a weight, with the number of its workers that serve.
pub(super) fn list(fleet: &Fleet) -> Value {
    let snapshot = fleet.snapshot();
    let weights = fleet.settings.group_weights();
    let mut groups: BTreeMap<&str, Vec<Role>> =
        weights.keys().map(|name| (&**name, Vec::new())).collect();
    for view in snapshot.views() {
        if let Some(name) = &view.group.name {
            let serving = view.serving.then_some(view.role());
            groups.entry(name).or_default().extend(serving);
        }
    }
    let groups = groups.into_iter().map(|(name, roles)| {
        let mut group = json!({"name": name, "weight": weights.get(name).copied().map(number)});
        for role in [Role::Prefill, Role::Decode, Role::Regular] {
            group[role.name()] = roles.iter().filter(|&&other| other == role).count().into();
        }
        group
    });
    json!({"groups": groups.collect::<Value>()})
}

/// A weight with the digits that were given. Plain widening would turn 0.1 into 0.10000000149.
pub(super) fn number(weight: f32) -> f64 {
    weight.to_string().parse().unwrap_or_default()
}

pub(super) fn weigh(fleet: &Fleet, NewWeights { weights }: NewWeights) -> Result<String, String> {
    let mut empty: Vec<_> = weights.keys().cloned().collect();
    for view in fleet.snapshot().views() {
        empty.retain(|name| view.group.name.as_deref() != Some(name));
    }
    let described = format!("{weights:?}");
    let has_changed = fleet.settings.change(Setting::GroupWeights(weights));
    if has_changed.map_err(|problem| format!("The weights cannot be set: {problem}"))? {
        info!("the groups' weights are now {described}");
    }
    Ok(match empty.join(" or ").as_str() {
        "" => "The weights are set".to_owned(),
        names => format!("The weights are set, but no worker is in {names} yet"),
    })
}
