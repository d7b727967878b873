//! Gathers the status from the fleet, the shards and the tenants.

use std::{
    collections::{BTreeMap, HashSet},
    env,
    sync::Arc,
};

use super::{
    Status, WorkerStatus, condition,
    departures::Departures,
    document::{Condition, DaemonStatus, GroupStatus, RankStatus, TenantStatus},
    roles,
    trends::{self, Trends},
    verdict,
    worker_history::{WorkerHistories, WorkerHistory},
};
use crate::{
    error::Outcome,
    fleet::{Fleet, Snapshot, WorkerView},
    observe::{Awaiting, SharedMetrics, export::utilization::Utilization},
    scheduler::Scheduler,
    server::Server,
    util::lock,
};

/// What the status shows of the past.
#[derive(Default)]
pub(crate) struct StatusHistory {
    pub trends: Trends,
    pub workers: WorkerHistories,
    pub utilization: Utilization,
    departures: Departures,
}

impl StatusHistory {
    pub fn follow(&mut self, snapshot: &Arc<Snapshot>) {
        self.departures.follow(snapshot);
        self.workers.follow(snapshot);
    }
}

impl Status {
    pub fn new(server: &Server, shards: &[SharedMetrics], history: &mut StatusHistory) -> Self {
        let fleet = &server.fleet;
        let wait_ms = |awaiting| longest_wait_ms(shards, awaiting, None);
        let snapshot = fleet.snapshot();
        history.follow(&snapshot);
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
        let unpaired = snapshot.all_models.unpaired().iter();
        let unpaired: HashSet<_> = unpaired.map(|(view, _)| view.worker.id).collect();
        let workers = views.map(|view| {
            let lacks_partner = unpaired.contains(&view.worker.id);
            describe(view, shards, history.workers.of(view), lacks_partner)
        });
        let mut status = Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            unready: server.unready_reason(),
            verdict: Condition::default(),
            daemons: fleet.daemons.count(),
            open_requests: trends::open_requests(shards),
            oldest_wait_ms: wait_ms(Awaiting::Turn).max(wait_ms(Awaiting::FirstToken)),
            warnings: obstacle.chain(refused).chain(worker_warnings).collect(),
            trends: history.trends.samples.iter().copied().collect(),
            workers: workers.collect(),
            roles: roles::count(snapshot.views(), &gone),
            utilization: roles::describe(&snapshot, &gone, &history.utilization, &server.config()),
            gone,
            other_daemons: other_daemons(fleet),
            groups: groups(snapshot.views()),
            tenants: tenants(&server.shared.scheduler),
        };
        status.verdict = verdict::of(&status, &snapshot, history.trends.latest_ends(), shards);
        status
    }
}

fn longest_wait_ms(shards: &[SharedMetrics], awaiting: Awaiting, worker: Option<u64>) -> u64 {
    SharedMetrics::longest_wait(shards, awaiting, worker).as_millis() as u64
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
            roles: roles::count(&views, &[]),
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

fn describe(
    view: &WorkerView,
    shards: &[SharedMetrics],
    history: &WorkerHistory,
    lacks_partner: bool,
) -> WorkerStatus {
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
    let mut status = WorkerStatus {
        name: worker.name.clone(),
        role: worker.spec.role.name().to_owned(),
        model: view.info.model.clone(),
        state: view.state().to_owned(),
        cause: worker.cause().map(str::to_owned),
        condition: Condition::default(),
        daemon: worker.daemon().map(|name| name.to_string()),
        rtt_ms: traffic
            .filter(|traffic| traffic.rtt_micros > 0)
            .map(|traffic| traffic.rtt_micros as f64 / 1e3),
        retransmits: traffic.map(|traffic| traffic.retransmits),
        trend: history.legs(),
        recent_failures: history.recent_failures(),
        first_token_wait_ms: wait_ms(Awaiting::FirstToken),
        answer_wait_ms: wait_ms(Awaiting::Answer),
        next_token_wait_ms: wait_ms(Awaiting::NextToken),
        ranks: ranks.collect(),
    };
    status.condition = condition::of(view, &status, history, lacks_partner);
    status
}
