//! Describes all the workers for one snapshot. Much about each depends on the others.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
};

use super::{
    HealthStatus, Member, Worker,
    grouping::GroupMemory,
    ports::{self, PortReport},
    rivals,
    settings::Settings,
    stale_pairs, trial,
};
use crate::{
    config::{Config, ConnectorName},
    lock,
};

pub(super) fn describe_all(
    workers: &[Arc<Worker>],
    config: &Config,
    settings: &Mutex<Settings>,
    groups: &Mutex<GroupMemory>,
    exclude_ejected: bool,
) -> Vec<Arc<Member>> {
    let specs: Vec<_> = workers.iter().map(|worker| &worker.spec).collect();
    // A sidecar gives all workers of a role the ports in its flags, so equal ports prove nothing.
    let reports = match config.sidecar {
        Some(_) => vec![PortReport::default(); specs.len()],
        None => ports::find_collisions(&specs),
    };
    let flags = &config.workers;
    let mut members: Vec<_> = workers
        .iter()
        .zip(reports)
        .map(|(worker, ports)| {
            let settings = lock(settings).of_worker(&worker.name);
            Member::describe(worker, ports, settings, config)
        })
        .collect();
    let group_weights = lock(settings).group_weights();
    for Member { group, .. } in &mut members {
        let weight = group
            .name
            .as_deref()
            .and_then(|name| group_weights.get(name));
        group.weight = weight.copied().unwrap_or(0.0);
    }
    lock(groups).complete(&mut members);
    if !flags.allow_stale_pairs {
        stale_pairs::mark(&mut members);
    }
    rivals::mark(&mut members);
    // NIXL checks its peer in a handshake, and a sidecar does not choose its pairs.
    if flags.disaggregated && flags.kv_connector != ConnectorName::Nixl && config.sidecar.is_none()
    {
        trial::mark(&mut members);
    }

    // An ejected worker is left out only while another can do its job.
    let job = |member: &Member| {
        (
            member.worker.spec.role,
            member.worker.spec.mode(),
            member.family,
        )
    };
    let healthy = members
        .iter()
        .filter(|member| member.serving && member.health == HealthStatus::Healthy);
    let covered: HashSet<_> = healthy.map(job).collect();
    for member in members.iter_mut().filter(|_| exclude_ejected) {
        member.serving &= member.health == HealthStatus::Healthy || !covered.contains(&job(member));
    }
    members.into_iter().map(Arc::new).collect()
}
