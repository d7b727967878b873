//! Serves `/groups`, which lists the groups of workers and sets their weights.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use tracing::info;

use crate::{
    cluster::settings::{GroupWeights, Setting},
    fleet::{Fleet, pairing::groups},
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

pub(super) fn weigh(
    fleet: &Fleet,
    NewWeights { weights }: NewWeights,
    query: &str,
) -> Result<String, String> {
    let refuse = |problem: &str| format!("The weights cannot be set: {problem}");
    let setting = Setting::GroupWeights(weights.clone());
    setting
        .check()
        .and(fleet.settings.check_is_not_stated(&setting))
        .map_err(refuse)?;
    let unknown = groups::unknown_in(&weights, &fleet.settings.group_weights(), &fleet.snapshot())
        .join(" or ");
    let is_forced = form_urlencoded::parse(query.as_bytes())
        .any(|(key, value)| key == "force" && value == "true");
    // A misspelt name would leave its share to the other groups.
    if !unknown.is_empty() && !is_forced {
        return Err(refuse(&format!(
            "no worker is in {unknown}: if one will be, add ?force=true, or --force to the command"
        )));
    }
    if fleet.settings.change(setting).map_err(refuse)? {
        info!("the groups' weights are now {weights:?}");
    }
    Ok(match unknown.as_str() {
        "" => "The weights are set".to_owned(),
        names => format!("The weights are set, but no worker is in {names} yet"),
    })
}
