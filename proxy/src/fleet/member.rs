//! Copies a worker's state for one snapshot, and decides whether the worker gets traffic.

use std::sync::Arc;

use super::{
    AdminState, Capabilities, HealthStatus, NEEDS_BASELINE, Worker, WorkerInfo, groups::Group,
    ports::PortReport, settings::WorkerSettings,
};
use crate::{
    config::{ConnectorName, Workers},
    role::Role,
};

pub(crate) struct Member {
    pub worker: Arc<Worker>,
    pub health: HealthStatus,
    pub admin_state: AdminState,
    pub info: WorkerInfo,
    pub capabilities: Capabilities,
    /// See `Models::family`.
    pub family: u64,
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
    pub(super) stale_mark: Option<StaleMark>,
    /// How many workers it is kept apart from, because it has restarted at its old address.
    pub stale_peers: usize,
}

/// Workers with the same mark have the same stale peers, and most have none. See `stale_pairs.rs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum StaleMark {
    /// The worker came back at an address that some peer may have cached before this time.
    ReusedPortAt(u64),
    /// The worker may have cached the addresses that were reused at this time or later.
    CachedBefore(u64),
}

impl Member {
    pub(super) fn describe(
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
