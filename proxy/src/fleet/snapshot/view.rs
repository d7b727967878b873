//! Copies a worker's state for one snapshot, and decides whether the worker gets traffic.

use std::{sync::Arc, time::Duration};

use crate::{
    cluster::settings::WorkerSettings,
    config::{Config, ConnectorName, Workers},
    engine::capabilities::{self, NEEDS_BASELINE},
    fleet::{
        AdminState, Capabilities, HealthStatus, MoriioMode, MoriioSpec, Worker, WorkerInfo,
        pairing::{Group, KvFormat, PortReport, fetching},
        registry::drains,
    },
    role::Role,
};

/// vLLM's default `defer_timeout`.
pub(crate) const USUAL_HOLD: Duration = Duration::from_secs(60);

const UNNAMED_NODES: &str = "its ranks span nodes that no --moriio-nodes names, so its peers' own remote_hosts setting must";
const UNCONFIRMED_HOLD: &str = "--kv-hold-secs is above vLLM's default and the worker does not confirm it: unless its defer_timeout is as long, a late READ gives wrong text";
const SLOW_START: &str = "it registers but does not start: if it has --data-parallel-size, MoRI-IO's DP needs a model with experts";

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
    /// Whether it may take either side in fetching a prefix. See `pairing/fetching.rs`.
    pub fetches: bool,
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
        let own_hold = state.info.hold_ms.map(Duration::from_millis);
        let capabilities = capabilities::of(spec, &state.info, flags);
        let connector = capabilities::connector(spec.engine, flags);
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
            hold: config
                .deadlines
                .kv_hold
                .min(own_hold.unwrap_or(Duration::MAX)),
            cache_epoch: settings.cache_epoch,
            serving: false,
            notifiable: capabilities.takes_notify_messages && !ports.notify_is_unsafe,
            needs_engines: connector == ConnectorName::Mooncake && spec.role == Role::Prefill,
            fetches: false,
            warnings: ports.warnings,
        };
        let unusable_reason = view.unusable_reason();
        view.serving = view.health.passes_probes()
            && !view.is_draining()
            && view.weight > 0.0
            && unusable_reason.is_none();
        view.fetches = fetching::is_fit(&view, config);
        view.warnings.extend(unusable_reason);
        view.warn_of_flags(flags);
        view.warn_of_moriio();
        view
    }

    pub fn role(&self) -> Role {
        self.worker.spec.role
    }

    /// Workers with the same job can stand in for each other.
    pub fn job(&self) -> (Role, u64) {
        (self.role(), self.family)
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
        let spec = &self.worker.spec;
        let mut engines = self.info.engines.iter().take(spec.dp_size.into());
        let launched_as = self
            .info
            .launch
            .as_ref()
            .map_or(spec.role, |launch| launch.role);
        let reason = if launched_as != spec.role {
            &format!(
                "it is named as a {} worker, but was started as a {launched_as} one",
                spec.role
            )
        } else if self.needs_engines && !engines.any(Option::is_some) {
            "its Mooncake bootstrap server names no engine: check the port after its URL"
        } else if self.info.has_ranks_elsewhere {
            "some of its ranks are on another node: name its nodes with --moriio-nodes or the worker API, or find them with --service-discovery"
        } else if spec.moriio.as_ref()?.has_dp_and_tp() && !self.capabilities.spaces_ports_by_tp {
            &format!("its GPUs share ports: DP with TP needs {NEEDS_BASELINE}")
        } else {
            return None;
        };
        Some(reason.to_owned())
    }

    /// It renders a chat even if it is given the prompt's ids.
    pub fn has_rust_frontend(&self) -> bool {
        self.info.takes_global_ranks
    }

    pub fn has_recurrent_state(&self) -> bool {
        self.info
            .cache
            .as_ref()
            .is_some_and(|cache| cache.is_hybrid)
    }

    /// Warns of flags that do not seem to match the worker.
    fn warn_of_flags(&mut self, flags: &Workers) {
        let (stated, owned) = (self.worker.spec.dp_size, self.rank_count());
        let engines = self.info.engines.len();
        if engines > stated.into() {
            self.warnings.push(format!(
                "it has {engines} DP ranks, of which {stated} get traffic: set --prefill-dp-size"
            ));
        }
        if owned < stated {
            self.warnings.push(format!(
                "its /metrics shows {owned} of {stated} DP ranks, and only those get traffic"
            ));
        }
        let Some(MoriioSpec { span, dp_size, .. }) = &self.worker.spec.moriio else {
            return;
        };
        if span.as_ref().is_some_and(|span| span.hosts.is_empty()) {
            self.warnings.push(UNNAMED_NODES.to_owned());
        }
        if let Some(expected) = flags.moriio_dp_size.filter(|size| size != dp_size) {
            self.warnings.push(format!(
                "it registered DP {dp_size}, which is used although --moriio-dp-size says {expected}"
            ));
        }
    }

    fn warn_of_moriio(&mut self) {
        if self.role() == Role::Prefill
            && self.worker.spec.mode() == Some(MoriioMode::Read)
            && self.health.passes_probes()
            && self.capabilities.hold_expires
            && self.info.hold_ms.is_none()
            && self.hold > USUAL_HOLD
        {
            self.warnings.push(UNCONFIRMED_HOLD.to_owned());
        }
        if self.info.is_slow_to_start && self.health == HealthStatus::Starting {
            self.warnings.push(SLOW_START.to_owned());
        }
    }
}
