//! Describes all the workers for one snapshot. Much about each depends on the others.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
};

use super::view::WorkerView;
use crate::{
    cluster::shared_settings::SharedSettings,
    config::{Config, ConnectorName},
    fleet::{
        health::{HealthStatus, trial},
        pairing::{GroupMemory, PortReport, ports, rivals, stale_pairs},
        worker::Worker,
    },
    util::lock,
};

pub(crate) fn describe_all(
    workers: &[Arc<Worker>],
    config: &Config,
    settings: &SharedSettings,
    groups: &Mutex<GroupMemory>,
    exclude_ejected: bool,
) -> Vec<Arc<WorkerView>> {
    let specs: Vec<_> = workers.iter().map(|worker| &worker.spec).collect();
    // A sidecar gives all workers of a role the ports in its flags, so equal ports prove nothing.
    let reports = if config.workers.chosen_by_gateway {
        vec![PortReport::default(); specs.len()]
    } else {
        ports::find_collisions(&specs)
    };
    let flags = &config.workers;
    let mut views: Vec<_> = workers
        .iter()
        .zip(reports)
        .map(|(worker, ports)| {
            let settings = settings.of_worker(&worker.name);
            WorkerView::describe(worker, ports, settings, config)
        })
        .collect();
    let group_weights = settings.group_weights();
    for WorkerView { group, .. } in &mut views {
        let weight = group
            .name
            .as_deref()
            .and_then(|name| group_weights.get(name));
        group.weight = weight.copied().unwrap_or(0.0);
    }
    lock(groups).complete(&mut views);
    if !flags.allow_stale_pairs {
        stale_pairs::mark(&mut views);
    }
    rivals::mark(&mut views);
    // NIXL checks its peer in a handshake, and a sidecar does not choose its pairs.
    if flags.disaggregated
        && flags.kv_connector != ConnectorName::Nixl
        && !config.workers.chosen_by_gateway
    {
        trial::mark(&mut views);
    }

    // An ejected worker is left out only while another can do its job.
    let job = |view: &WorkerView| (view.worker.spec.role, view.worker.spec.mode(), view.family);
    let healthy = views
        .iter()
        .filter(|view| view.serving && view.health == HealthStatus::Healthy);
    let covered: HashSet<_> = healthy.map(job).collect();
    for view in views.iter_mut().filter(|_| exclude_ejected) {
        view.serving &= view.health == HealthStatus::Healthy || !covered.contains(&job(view));
    }
    views.into_iter().map(Arc::new).collect()
}
