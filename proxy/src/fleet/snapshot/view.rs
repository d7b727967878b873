//! Copies a worker's state for one snapshot, and decides whether the worker gets traffic.

use std::{sync::Arc, time::Duration};

use crate::{
    cluster::settings::WorkerSettings,
    config::{Config, ConnectorName, Workers},
    fleet::{
        health::HealthStatus,
        pairing::{Group, KvFormat, PortReport},
        registry::drains,
        worker::{AdminState, Capabilities, MoriioMode, NEEDS_BASELINE, Worker, WorkerInfo},
    },
    role::Role,
};

/// vLLM's default `defer_timeout`.
pub(crate) const USUAL_HOLD: Duration = Duration::from_secs(60);

pub(crate) struct WorkerView {
    pub worker: Arc<Worker>,
    pub health: HealthStatus,
    pub admin_state: AdminState,
    pub info: WorkerInfo,
    pub capabilities: Capabilities,
    /// See `Models::family`.
    pub family: u64,
    pub format: KvFormat,
    pub format_hash: u64,
    /// A hash of the fingerprints among its model's workers, if they are not all alike.
    pub rivals: Option<u64>,
    /// See `trial.rs`.
    pub is_on_trial: bool,
    /// How long it can be relied on to hold a prompt's blocks.
    pub hold: Duration,
    /// Goes into the salt of its legs, once its cache may have been given wrong KV.
    pub cache_epoch: Option<u64>,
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
    pub stale_mark: Option<StaleMark>,
    /// How many workers it is kept apart from, because it has restarted at its old address.
    pub stale_peers: usize,
}

/// Workers with the same mark have the same stale peers, and most have none. See `stale_pairs.rs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum StaleMark {
    /// The worker came back at an address that some peer may have cached before this time.
    ReusedPortAt(u64),
    /// The worker may have cached the addresses that were reused at this time or later.
    CachedBefore(u64),
}

impl WorkerView {
    pub(super) fn describe(
        worker: &Arc<Worker>,
        ports: PortReport,
        settings: WorkerSettings,
        config: &Config,
    ) -> Self {
        let (spec, state, flags) = (&worker.spec, worker.state(), &config.workers);
        let own_hold = state
            .info
            .hold_ms
            .map_or(Duration::MAX, Duration::from_millis);
        let capabilities = Capabilities::of(
            flags.assume_vllm_version.or(state.info.version),
            spec.moriio.as_ref(),
        );
        let mut view = Self {
            worker: worker.clone(),
            health: state.health.status,
            admin_state: drains::admin_state(&state, &settings),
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
            format: KvFormat::of(spec, &state.info, flags),
            format_hash: 0,
            rivals: None,
            is_on_trial: false,
            hold: config.deadlines.kv_hold.min(own_hold),
            cache_epoch: settings.cache_epoch,
            serving: false,
            notifiable: capabilities.takes_notify_messages && !ports.notify_is_unsafe,
            needs_engines: flags.kv_connector == ConnectorName::Mooncake
                && spec.role == Role::Prefill,
            warnings: ports.warnings,
        };
        let unusable_reason = view.unusable_reason();
        view.serving = view.health.passes_probes()
            && !view.is_draining()
            && view.weight > 0.0
            && unusable_reason.is_none();
        view.warnings.extend(
            unusable_reason
                .into_iter()
                .chain(view.flag_warnings(flags))
                .chain(view.moriio_warnings()),
        );
        view
    }

    pub fn is_draining(&self) -> bool {
        self.admin_state != AdminState::Active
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
            false if self.info.has_ranks_elsewhere => Some(
                "some of its ranks are on another node: name its nodes with --moriio-nodes"
                    .to_owned(),
            ),
            false => {
                let moriio = self.worker.spec.moriio.as_ref()?;
                (moriio.has_dp_and_tp() && !self.capabilities.spaces_ports_by_tp)
                    .then(|| format!("its GPUs share ports: DP with TP needs {NEEDS_BASELINE}"))
            }
        }
    }

    fn moriio_warnings(&self) -> impl Iterator<Item = String> + use<> {
        let spec = &self.worker.spec;
        let is_hold_unconfirmed = (spec.role, spec.mode())
            == (Role::Prefill, Some(MoriioMode::Read))
            && self.health.passes_probes()
            && self.capabilities.hold_expires
            && self.info.hold_ms.is_none()
            && self.hold > USUAL_HOLD;
        let warnings = [
            is_hold_unconfirmed.then_some(
                "--kv-hold-secs is above vLLM's default and the worker does not confirm it: unless its defer_timeout is as long, a late READ gives wrong text",
            ),
            (self.info.is_slow_to_start && self.health == HealthStatus::Starting).then_some(
                "it registers but does not start: if it has --data-parallel-size, MoRI-IO's DP needs a model with experts",
            ),
        ];
        warnings.into_iter().flatten().map(str::to_owned)
    }

    pub fn has_recurrent_state(&self) -> bool {
        self.info
            .cache
            .as_ref()
            .is_some_and(|cache| cache.is_hybrid)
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
