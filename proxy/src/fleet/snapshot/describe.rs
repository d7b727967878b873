//! Describes all the workers for one snapshot. Much about each depends on the others.

use std::{collections::HashSet, sync::Arc};

use crate::{
    config::ConnectorName,
    fleet::{
        Fleet, HealthStatus, Worker, WorkerView,
        health::trial,
        pairing::{PortReport, ports, rivals, stale_pairs},
    },
    util::lock,
};

pub(crate) fn describe_all(
    fleet: &Fleet,
    workers: &[Arc<Worker>],
    exclude_ejected: bool,
) -> Vec<Arc<WorkerView>> {
    let flags = &fleet.config().workers;
    let specs: Vec<_> = workers.iter().map(|worker| &worker.spec).collect();
    // A sidecar gives all workers of a role the ports in its flags, so equal ports prove nothing.
    let reports = if flags.chosen_by_gateway {
        vec![PortReport::default(); specs.len()]
    } else {
        ports::find_collisions(&specs)
    };
    let group_weights = fleet.settings.group_weights();
    let mut views = Vec::with_capacity(workers.len());
    for (worker, ports) in workers.iter().zip(reports) {
        let settings = fleet.settings.of_worker(&worker.name);
        let mut view = WorkerView::describe(worker, ports, settings, &fleet.config());
        if let Some(name) = view.group.name.as_deref() {
            view.group.weight = group_weights.get(name).copied().unwrap_or(0.0);
        }
        views.push(view);
    }
    lock(&fleet.snapshots.groups).complete(&mut views);
    if !flags.allow_stale_pairs {
        stale_pairs::mark(&mut views);
    }
    rivals::mark(&mut views);
    // NIXL checks its peer in a handshake, and a sidecar does not choose its pairs.
    if flags.disaggregated && flags.kv_connector != ConnectorName::Nixl && !flags.chosen_by_gateway
    {
        trial::mark(&mut views);
    }

    // An ejected worker is left out only while another can do its job.
    let job = |view: &WorkerView| (view.job(), view.worker.spec.mode());
    let healthy = views
        .iter()
        .filter(|view| view.serving && view.health == HealthStatus::Healthy);
    let covered: HashSet<_> = healthy.map(job).collect();
    for view in views.iter_mut().filter(|_| exclude_ejected) {
        view.serving &= view.health == HealthStatus::Healthy || !covered.contains(&job(view));
    }
    views.into_iter().map(Arc::new).collect()
}
