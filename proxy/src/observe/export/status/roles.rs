//! Counts each role's workers, and says for each model which role is short.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    condition::is_set_aside,
    document::{Condition, GoneWorker, Level, RoleStatus, RoleUtilization},
};
use crate::{
    config::Config,
    fleet::{Snapshot, WorkerView},
    observe::export::utilization::Utilization,
    role::Role,
};

/// A role that is this busy is short.
const NEARLY_FULL: f64 = 0.9;

pub(super) fn count(views: &[Arc<WorkerView>], gone: &[GoneWorker]) -> Vec<RoleStatus> {
    let count = |role: Role| {
        let present = views.iter().filter(|view| view.role() == role);
        let missed = gone
            .iter()
            .filter(|worker| worker.role == role.name() && worker.is_missed());
        RoleStatus {
            role: role.name().to_owned(),
            serving: present.clone().filter(|view| view.serving).count(),
            drained: present.clone().filter(|view| is_set_aside(view)).count(),
            total: present.count() + missed.count(),
        }
    };
    let roles = Role::ALL.map(count);
    roles.into_iter().filter(|role| role.total > 0).collect()
}

/// The models of the workers that are in use or are missed.
pub(super) fn models<'a>(snapshot: &'a Snapshot, gone: &'a [GoneWorker]) -> BTreeSet<&'a str> {
    let present = snapshot.views().iter().filter(|view| !is_set_aside(view));
    let missed = gone.iter().filter(|worker| worker.is_missed());
    let names = present.map(|view| &view.info.model);
    let names = names.chain(missed.map(|worker| &worker.model));
    names.filter_map(Option::as_deref).collect()
}

/// One row for each role of each model, whether or not it has a worker.
pub(super) fn describe(
    snapshot: &Snapshot,
    gone: &[GoneWorker],
    utilization: &Utilization,
    config: &Config,
) -> Vec<RoleUtilization> {
    let mut serving = BTreeMap::<_, u32>::new();
    for view in snapshot.views().iter().filter(|view| view.serving) {
        let key = (view.info.model.as_deref(), view.role().name());
        *serving.entry(key).or_default() += 1;
    }
    let loads = utilization.iter();
    let loads: BTreeMap<_, _> = loads
        .map(|(model, role, load)| ((model, role), load))
        .collect();
    let roles: &[Role] = if config.workers.disaggregated {
        &[Role::Prefill, Role::Decode]
    } else {
        &[Role::Regular]
    };
    let mut models = models(snapshot, gone);
    if models.is_empty() {
        models.insert("");
    }
    let mut rows = Vec::new();
    for model in models {
        for &role in roles {
            // A worker whose model is unknown gets requests for every model.
            let kinds = [Some(model), None].map(|model| serving.get(&(model, role.name())));
            let mut row = RoleUtilization {
                model: model.to_owned(),
                role: role.name().to_owned(),
                workers: kinds.into_iter().flatten().sum(),
                ..RoleUtilization::default()
            };
            if let Some(load) = loads.get(&(model, role.name())).filter(|_| row.workers > 0) {
                let waiting = load.waiting.iter();
                let waiting = waiting.map(|&(reason, count)| (reason.label().to_owned(), count));
                row.waiting = waiting.collect();
                (row.requests, row.ratio) = (load.requests, load.ratio);
                row.working_set = load.working_set.map(|[tokens, _]| tokens);
                row.cache_size = load.working_set.map(|[_, size]| size);
            }
            row.condition = judge(&row, role, config);
            rows.push(row);
        }
    }
    rows
}

/// Whether the role's load, which is a mean, leaves it little room.
pub(super) fn is_nearly_full(row: &RoleUtilization) -> bool {
    row.ratio >= Some(NEARLY_FULL)
}

fn judge(row: &RoleUtilization, role: Role, config: &Config) -> Condition {
    if row.workers == 0 {
        let level = match role {
            // A sidecar knows no prefill worker until a request names one.
            Role::Prefill if config.sidecar.is_some() => Level::Expected,
            Role::Prefill if config.routing.decode_fallback => Level::Warn,
            _ => Level::Bad,
        };
        Condition::new(level, "no worker", "")
    } else if is_nearly_full(row) {
        Condition::new(Level::Warn, "short", "")
    } else if row.waiting.values().any(|&count| count > 0) {
        Condition::new(Level::Warn, "short", ": requests wait")
    } else if row.ratio.is_some() {
        Condition::new(Level::Good, "has room", "")
    } else {
        Condition::new(Level::Good, "serves", ", with no report of its load")
    }
}
