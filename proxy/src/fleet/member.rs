//! Copies each worker's state for one snapshot, and decides whether the worker gets traffic.

use std::{collections::HashSet, sync::Arc};

use super::{
    AdminState, Capabilities, Fleet, HealthStatus, NEEDS_BASELINE, Worker, WorkerInfo,
    groups::Group,
    ports::{self, PortReport},
    settings::WorkerSettings,
    stale_pairs,
};
use crate::{
    config::{ConnectorName, Workers},
    lock,
    role::Role,
};

pub(crate) struct Member {
    pub worker: Arc<Worker>,
    pub health: HealthStatus,
    pub admin_state: AdminState,
    pub info: WorkerInfo,
    pub capabilities: Capabilities,
    /// See `Models::family`.
    pub(super) family: u64,
    /// Whether the worker gets traffic.
    pub serving: bool,
    /// Whether the worker takes notify messages, and no other worker could receive them instead.
    pub notifiable: bool,
    /// Decode must be told which engine runs its prefill, so a rank serves only once that is known.
    pub needs_engines: bool,
    pub warnings: Vec<String>,
    pub group: Group,
    /// The worker's share of its role's requests, in relation to the others' weights.
    pub weight: f32,
    pub(super) stale_mark: Option<stale_pairs::Mark>,
    /// How many workers it is kept apart from, because it has restarted at its old address.
    pub stale_peers: usize,
}

pub(super) fn describe_all(
    workers: &[Arc<Worker>],
    fleet: &Fleet,
    exclude_ejected: bool,
) -> Vec<Arc<Member>> {
    let (flags, group_weights) = (&fleet.config.workers, fleet.group_weights());
    let specs: Vec<_> = workers.iter().map(|worker| &worker.spec).collect();
    let reports = workers.iter().zip(ports::find_collisions(&specs));
    let mut members: Vec<_> = reports
        .map(|(worker, ports)| {
            let settings = lock(&fleet.settings).of_worker(&worker.name);
            Member::describe(worker, ports, settings, flags)
        })
        .collect();
    for Member { group, .. } in &mut members {
        let weight = group
            .name
            .as_deref()
            .and_then(|name| group_weights.get(name));
        group.weight = weight.copied().unwrap_or(0.0);
    }
    lock(&fleet.groups).complete(&mut members);
    if !flags.allow_stale_pairs {
        stale_pairs::mark(&mut members);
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

impl Member {
    fn describe(
        worker: &Arc<Worker>,
        ports: PortReport,
        settings: WorkerSettings,
        flags: &Workers,
    ) -> Self {
        let (spec, state) = (&worker.spec, worker.state());
        let capabilities = Capabilities::of(
            flags.assume_vllm_version.or(state.info.version),
            spec.moriio.as_ref(),
        );
        let mut member = Self {
            worker: worker.clone(),
            health: state.health.status,
            admin_state: match state.admin_state {
                AdminState::Active if settings.drain.is_some() => AdminState::Drained,
                other => other,
            },
            group: Group::new(
                spec.group.clone().or(settings.group),
                state.info.root.clone(),
            ),
            weight: settings.weight.unwrap_or(1.0),
            stale_mark: None,
            stale_peers: 0,
            info: state.info.clone(),
            capabilities,
            family: state.info.models.family(),
            serving: false,
            notifiable: capabilities.takes_notify_messages && !ports.notify_is_unsafe,
            needs_engines: flags.kv_connector == ConnectorName::Mooncake
                && spec.role == Role::Prefill,
            warnings: ports.warnings,
        };
        let unusable_reason = member.unusable_reason();
        member.serving = member.health.passes_probes()
            && member.admin_state == AdminState::Active
            && member.weight > 0.0
            && unusable_reason.is_none();
        member.warnings.extend(
            unusable_reason
                .into_iter()
                .chain(member.flag_warnings(flags)),
        );
        member
    }

    pub fn has_several_ranks(&self) -> bool {
        self.worker.spec.dp_size > 1 || self.info.engines.len() > 1
    }

    pub fn state(&self) -> &'static str {
        match self.admin_state {
            AdminState::Active => self.health.name(),
            AdminState::Drained => "drained",
            AdminState::Leaving => "leaving",
        }
    }

    /// The number of ranks that get traffic. The worker may own fewer than the flags say.
    pub fn rank_count(&self) -> u16 {
        let stated = self.worker.spec.dp_size;
        let owned = self.info.ranks.map(|ranks| ranks.count.get());
        owned.map_or(stated, |owned| owned.min(stated))
    }

    /// Why the worker can serve nothing although its probes pass.
    pub(super) fn unusable_reason(&self) -> Option<String> {
        if !self.health.passes_probes() {
            return None;
        }
        let mut engines = self
            .info
            .engines
            .iter()
            .take(self.worker.spec.dp_size.into());
        match self.needs_engines && !engines.any(Option::is_some) {
            true => Some(
                "its Mooncake bootstrap server names no engine: check the port after its URL"
                    .to_owned(),
            ),
            false => {
                let moriio = self.worker.spec.moriio.as_ref()?;
                (moriio.has_dp_and_tp() && !self.capabilities.spaces_ports_by_tp)
                    .then(|| format!("its GPUs share ports: DP with TP needs {NEEDS_BASELINE}"))
            }
        }
    }

    /// Warns of flags that do not seem to match the worker.
    fn flag_warnings(&self, flags: &Workers) -> impl Iterator<Item = String> + use<> {
        let (spec, engines) = (&self.worker.spec, self.info.engines.len());
        let unused_ranks = (engines > spec.dp_size.into()).then(|| {
            format!(
                "it has {engines} DP ranks, of which {} get traffic: set --prefill-dp-size",
                spec.dp_size
            )
        });
        let missing_ranks = (self.rank_count() < spec.dp_size).then(|| {
            let (owned, stated) = (self.rank_count(), spec.dp_size);
            format!("its /metrics shows {owned} of {stated} DP ranks, and only those get traffic")
        });
        let moriio = spec.moriio.as_ref();
        let unnamed_nodes = moriio.and_then(|moriio| moriio.span.as_ref()).filter(|span| span.hosts.is_empty()).map(|_| {
            "its ranks span nodes that no --moriio-nodes names, so its peers' own remote_hosts setting must".to_owned()
        });
        let other_size = moriio
            .zip(flags.moriio_dp_size)
            .filter(|(moriio, expected)| moriio.dp_size != *expected)
            .map(|(moriio, expected)| {
                format!(
                    "it registered DP {}, which is used although --moriio-dp-size says {expected}",
                    moriio.dp_size
                )
            });
        [unused_ranks, missing_ranks, unnamed_nodes, other_size]
            .into_iter()
            .flatten()
    }
}
