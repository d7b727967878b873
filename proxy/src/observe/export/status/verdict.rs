//! Writes the headline. A fleet that is ready may still fail its requests, or lack one of its models.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Status,
    document::{Condition, Level},
    roles,
    trends::Ends,
};
use crate::{error::Outcome, fleet::Snapshot, observe::SharedMetrics};

/// A list in the headline names this many things, and counts the rest.
const MAX_NAMED: usize = 3;

type Problem = (Level, String);

pub(super) fn of(
    status: &Status,
    snapshot: &Snapshot,
    ends: Ends,
    shards: &[SharedMetrics],
) -> Condition {
    if let Some(reason) = &status.unready {
        return Condition::new(Level::Bad, "not ready", &format!(": {reason}"));
    }
    let mut problems = unserved_models(status, snapshot);
    problems.extend(failed_requests(ends, shards));
    problems.extend(troubled_workers(status));
    problems.extend(short_roles(status));
    let level = problems.iter().map(|&(level, _)| level).max();
    let texts = list(problems.into_iter().map(|(_, text)| text), "; ");
    let mut roles = status.roles.iter();
    let is_whole = roles.all(|role| role.serving + role.drained == role.total);
    match level {
        Some(Level::Bad) => Condition::new(Level::Bad, "failing", &format!(": {texts}")),
        Some(_) => Condition::new(Level::Warn, "ready", &format!(", but {texts}")),
        None if is_whole => Condition::new(Level::Good, "ready", ""),
        None => Condition::new(Level::Warn, "ready", ""),
    }
}

fn list(mut items: impl ExactSizeIterator<Item = String>, separator: &str) -> String {
    let mut named: Vec<_> = items.by_ref().take(MAX_NAMED).collect();
    if items.len() > 0 {
        named.push(format!("and {} more", items.len()));
    }
    named.join(separator)
}

fn unserved_models(status: &Status, snapshot: &Snapshot) -> Vec<Problem> {
    let problem = |model| {
        let reason = if snapshot.is_listed(model) {
            snapshot.why_unready(snapshot.eligible_for(Some(model)))?
        } else {
            "its last worker is gone".to_owned()
        };
        Some((Level::Bad, format!("{model} cannot be served ({reason})")))
    };
    let models = roles::models(snapshot, &status.gone);
    models.into_iter().filter_map(problem).collect()
}

/// One request in a hundred is worth a mention, and one in two means that the fleet is failing.
fn failed_requests(ends: Ends, shards: &[SharedMetrics]) -> Option<Problem> {
    let Ends { since, all, failed } = ends;
    if failed == 0 || failed * 100 < all {
        return None;
    }
    let kinds = shards.iter().flat_map(|shard| shard.failures.since(since));
    let kinds: Vec<_> = kinds.collect();
    // Such refusals come from the operator's own limits.
    let are_refusals = kinds.iter().all(|kind| kind.outcome == Outcome::Overloaded);
    let level = if failed * 2 >= all && !are_refusals {
        Level::Bad
    } else {
        Level::Warn
    };
    let causes = kinds.iter().map(|kind| {
        let outcome = kind.outcome.label().replace('_', " ");
        match &kind.model {
            Some(model) => format!("{outcome} for {model}"),
            None => outcome,
        }
    });
    let causes = list(causes.collect::<BTreeSet<_>>().into_iter(), ", ");
    Some((
        level,
        format!("{failed} of {all} recent requests failed ({causes})"),
    ))
}

/// The counts of serving workers already show those whose probes fail.
fn troubled_workers(status: &Status) -> Vec<Problem> {
    let mut counts = BTreeMap::<_, usize>::new();
    for worker in &status.workers {
        let Condition { level, state, .. } = &worker.condition;
        if *level >= Level::Warn && !matches!(state.as_str(), "starting" | "down") {
            *counts.entry((&worker.role, state)).or_default() += 1;
        }
    }
    let problems = counts.into_iter().map(|((role, state), count)| {
        let subject = if count == 1 {
            "worker is"
        } else {
            "workers are"
        };
        (Level::Warn, format!("{count} {role} {subject} {state}"))
    });
    problems.collect()
}

fn short_roles(status: &Status) -> impl Iterator<Item = Problem> {
    status.utilization.iter().filter_map(|row| {
        let what = if roles::is_nearly_full(row) {
            "is short"
        } else if row.workers == 0 && row.condition.level == Level::Warn {
            "has no worker"
        } else {
            return None;
        };
        let model = Some(&*row.model).filter(|name| !name.is_empty());
        let model = model.unwrap_or("any model");
        Some((Level::Warn, format!("{} {what} for {model}", row.role)))
    })
}
