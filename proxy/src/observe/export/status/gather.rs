//! Gathers the status from the fleet, the shards and the tenants.

use std::{collections::BTreeMap, env, sync::Arc};

use super::{
    Status, WorkerStatus,
    departures::Departures,
    document::{
        DaemonStatus, GoneWorker, GroupStatus, RankStatus, RoleStatus, RoleUtilization,
        TenantStatus,
    },
    trends::Trends,
};
use crate::{
    error::Outcome,
    fleet::{Fleet, WorkerView},
    observe::{Awaiting, SharedMetrics, export::utilization::Utilization},
    role::Role,
    scheduler::Scheduler,
    server::Server,
    util::lock,
};

/// What the status shows of the past.
#[derive(Default)]
pub(crate) struct StatusHistory {
    pub trends: Trends,
    pub departures: Departures,
    pub utilization: Utilization,
}

impl Status {
    pub fn new(server: &Server, shards: &[SharedMetrics], history: &mut StatusHistory) -> Self {
        let fleet = &server.fleet;
        let wait_ms = |awaiting| longest_wait_ms(shards, awaiting, None);
        let snapshot = fleet.snapshot();
        history.departures.follow(&snapshot);
        let gone: Vec<_> = history.departures.gone().cloned().collect();
        let views = snapshot.views().iter();
        let worker_warnings = views.clone().flat_map(|view| {
            let warnings = view.warnings.iter();
            warnings.map(|text| format!("{}: {text}", view.worker.name))
        });
        let obstacle = (snapshot.all_models.unpaired().iter())
            .map(|(view, obstacle)| format!("{} has no partner: {obstacle}", view.worker.name));
        let refused = fleet.registry.refused_registration().map(|host| {
            format!(
                "{host} may not register: add its network to --discovery-allow if it is a worker"
            )
        });
        let loads = history.utilization.iter();
        let utilization = loads.map(|(model, role, load)| RoleUtilization {
            model: model.to_owned(),
            role: role.to_owned(),
            requests: load.requests,
            ratio: load.ratio,
            waiting: load
                .waiting
                .iter()
                .map(|&(reason, count)| (reason.label().to_owned(), count))
                .collect(),
            working_set: load.working_set.map(|[tokens, _]| tokens),
            cache_size: load.working_set.map(|[_, size]| size),
        });
        Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            unready: server.unready_reason(),
            daemons: fleet.daemons.count(),
            oldest_wait_ms: wait_ms(Awaiting::Turn).max(wait_ms(Awaiting::FirstToken)),
            warnings: obstacle.chain(refused).chain(worker_warnings).collect(),
            trends: history.trends.samples.iter().copied().collect(),
            workers: views
                .map(|view| describe(view, shards, &history.trends))
                .collect(),
            roles: count_roles(snapshot.views(), &gone),
            gone,
            utilization: utilization.collect(),
            other_daemons: other_daemons(fleet),
            groups: groups(snapshot.views()),
            tenants: tenants(&server.shared.scheduler),
        }
    }
}

fn longest_wait_ms(shards: &[SharedMetrics], awaiting: Awaiting, worker: Option<u64>) -> u64 {
    SharedMetrics::longest_wait(shards, awaiting, worker).as_millis() as u64
}

fn count_roles(views: &[Arc<WorkerView>], gone: &[GoneWorker]) -> Vec<RoleStatus> {
    let count = |role: Role| {
        let present = views.iter().filter(|view| view.worker.spec.role == role);
        let lost = gone
            .iter()
            .filter(|worker| worker.role == role.name() && !worker.was_expected);
        RoleStatus {
            role: role.name().to_owned(),
            serving: present.clone().filter(|view| view.serving).count(),
            total: present.count() + lost.count(),
        }
    };
    let roles = Role::ALL.map(count);
    roles.into_iter().filter(|role| role.total > 0).collect()
}

fn other_daemons(fleet: &Fleet) -> Vec<DaemonStatus> {
    let daemon = |name, known_by: &str, is_up| DaemonStatus {
        name,
        known_by: known_by.to_owned(),
        is_up,
    };
    let mut daemons = Vec::new();
    for (name, is_up) in lock(&fleet.daemons.leases).iter() {
        daemons.push(daemon(name.to_string(), "lease", *is_up));
    }
    for (address, is_up) in lock(&fleet.daemons.peer_links).iter() {
        daemons.push(daemon(address.to_string(), "hints", *is_up));
    }
    daemons
}

/// A model whose workers are all in one group is left out.
fn groups(views: &[Arc<WorkerView>]) -> Vec<GroupStatus> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for view in views.iter().filter(|view| view.group.is_one_of_several) {
        let key = (&view.info.model, &view.group.name);
        groups.entry(key).or_default().push(view.clone());
    }
    let describe = |views: Vec<Arc<WorkerView>>| {
        let WorkerView { group, info, .. } = &*views[0];
        GroupStatus {
            name: group.name.as_deref().unwrap_or("unknown").to_owned(),
            model: info.model.clone(),
            weight: group.weight,
            roles: count_roles(&views, &[]),
        }
    };
    groups.into_values().map(describe).collect()
}

fn tenants(scheduler: &Scheduler) -> Vec<TenantStatus> {
    let Some(tenants) = &scheduler.tenants else {
        return Vec::new();
    };
    let directory = tenants.current();
    let queues = scheduler.by_tenant();
    let tenants = directory.all().map(|tenant| {
        let (queued, waited) = queues.get(&tenant.hash).copied().unwrap_or_default();
        let account = tenant.account();
        let refused = account.outcomes.get(Outcome::Overloaded.label());
        let tokens = account.tokens.iter().map(|(.., tokens)| tokens.total());
        TenantStatus {
            name: tenant.name.to_string(),
            priority: tenant.settings.priority,
            weight: tenant.settings.weight(),
            open: account.requests,
            queued,
            oldest_wait_ms: waited.as_millis() as u64,
            refused: refused.copied().unwrap_or(0),
            tokens: tokens.fold(0, u64::saturating_add),
        }
    });
    tenants.collect()
}

fn describe(view: &WorkerView, shards: &[SharedMetrics], trends: &Trends) -> WorkerStatus {
    let (worker, reports) = (&view.worker, view.worker.reports());
    let traffic = worker
        .traffic
        .as_ref()
        .filter(|counter| counter.watches_senders())
        .and_then(|counter| counter.read());
    let loads = worker.loads.iter().enumerate();
    let ranks = loads.map(|(rank, load)| RankStatus {
        legs: load.legs(),
        work: load.work(),
        kv_usage: reports.get(rank).map(|report| report.kv_usage),
        first_output_ms: load.first_output().map(|waited| waited.as_secs_f64() * 1e3),
    });
    let wait_ms = |awaiting| longest_wait_ms(shards, awaiting, Some(worker.id.number()));
    WorkerStatus {
        name: worker.name.clone(),
        role: worker.spec.role.name().to_owned(),
        model: view.info.model.clone(),
        state: view.state().to_owned(),
        cause: worker.cause().map(str::to_owned),
        daemon: worker.daemon().map(|name| name.to_string()),
        rtt_ms: traffic
            .filter(|traffic| traffic.rtt_micros > 0)
            .map(|traffic| traffic.rtt_micros as f64 / 1e3),
        retransmits: traffic.map(|traffic| traffic.retransmits),
        trend: trends.legs_of(worker),
        recent_failures: trends.recent_failures_of(worker),
        first_token_wait_ms: wait_ms(Awaiting::FirstToken),
        answer_wait_ms: wait_ms(Awaiting::Answer),
        ranks: ranks.collect(),
    }
}
