//! Watches the pods of one role, and makes the ready ones workers.

use std::{collections::HashMap, pin::pin};

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    core::{ApiResource, NotUsed, Object},
    runtime::watcher::{self, Event, watcher},
};
use serde::Deserialize;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::warn;

use super::{CallFailures, FleetClient};
use crate::{
    cluster::leases::FLEET_LABEL,
    config::{Config, NamedWorker, values::check_group_name},
    fleet::WorkerSpec,
    net::{Endpoint, parse_port},
    observe::series,
    role::Role,
};

/// The annotation that vllm-router reads too.
const BOOTSTRAP_PORT: &str = "vllm.ai/bootstrap-port";
const GROUP_LABEL: &str = "pdproxy/group";

/// Only the fields that are needed. A whole pod takes tens of kilobytes of memory, and its parser a
/// megabyte of code.
pub(super) type SlimPod = Object<NotUsed, PodStatus>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct PodStatus {
    pub phase: String,
    #[serde(rename = "podIP")]
    pub address: String,
    /// One for each family, on a cluster that has both.
    #[serde(rename = "podIPs")]
    pub addresses: Vec<PodAddress>,
    conditions: Vec<PodCondition>,
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct PodAddress {
    #[serde(default)]
    pub ip: String,
}

#[derive(Clone, Debug, Deserialize)]
struct PodCondition {
    r#type: String,
    status: String,
}

/// What has been read from each pod that a watch reports.
pub(super) struct PodTable<T> {
    pub by_uid: HashMap<Option<String>, T>,
    /// False while the pods are being listed.
    pub is_complete: bool,
    limit: usize,
}

impl<T> PodTable<T> {
    pub fn new(limit: usize) -> Self {
        Self {
            by_uid: HashMap::new(),
            is_complete: false,
            limit,
        }
    }

    pub fn apply(&mut self, event: Event<SlimPod>, read: impl Fn(&SlimPod) -> Option<T>) {
        match event {
            Event::Init => *self = Self::new(self.limit),
            Event::InitDone => self.is_complete = true,
            Event::Delete(pod) => drop(self.by_uid.remove(&pod.metadata.uid)),
            Event::Apply(pod) | Event::InitApply(pod) => {
                self.by_uid.remove(&pod.metadata.uid);
                if let Some(entry) = read(&pod)
                    && self.by_uid.len() < self.limit
                {
                    self.by_uid.insert(pod.metadata.uid, entry);
                }
            }
        }
    }
}

pub(super) async fn follow(
    api: FleetClient,
    role: Role,
    labels: String,
    first_listing: TaskTrackerToken,
) {
    let (fleet, config) = (api.fleet.clone(), api.fleet.config());
    let (flags, mut wanted) = (&config.kubernetes, with_labels(&labels));
    // Where daemons share a fleet, each watches and probes only its own node's pods.
    if let Some(node) = flags.fleet.as_ref().and(flags.node_name.as_ref()) {
        wanted = wanted.fields(&format!("spec.nodeName={node}"));
    }

    let publish = |ready: Vec<&WorkerSpec>| fleet.registry.set_pods(role, ready.into_iter());
    watch(
        api,
        wanted,
        first_listing,
        |pod| worker_in(pod, role, &config),
        publish,
    )
    .await;
}

/// Gives `publish` what has been read from all the pods, whenever one changes.
pub(super) async fn watch<T>(
    api: FleetClient,
    wanted: watcher::Config,
    first_listing: TaskTrackerToken,
    read: impl Fn(&SlimPod) -> Option<T>,
    publish: impl Fn(Vec<&T>),
) {
    let (fleet, config) = (&api.fleet, api.fleet.config());
    let (flags, mut failures) = (&config.kubernetes, CallFailures::new("watch_pods"));
    let kind = ApiResource::erase::<Pod>(&());
    let pods: Api<SlimPod> = match &flags.service_discovery_namespace {
        Some(namespace) => Api::namespaced_with(api.client, namespace, &kind),
        None => Api::all_with(api.client, &kind),
    };
    let mut first_listing = Some(first_listing);
    let mut table = PodTable::new(config.limits.max_workers as usize);
    loop {
        // A watch can lose events without failing, so the pods are listed again now and then.
        let relist_at = Instant::now() + flags.relist.mul_f64(1.0 - fastrand::f64() / 4.0);
        let mut events = pin!(watcher(pods.clone(), wanted.clone()));
        let mut relist = pin!(timeout_at(relist_at, api.stalls.next_stall()));
        loop {
            let batch = tokio::select! {
                batch = failures.next_batch(&mut events, fleet) => batch,
                _ = &mut relist => break,
            };
            for event in batch {
                table.apply(event, &read);
            }
            if table.is_complete {
                publish(table.by_uid.values().collect());
                drop(first_listing.take());
            }
        }
    }
}

/// The API server answers such a listing from its cache, and not by reading every pod in etcd.
pub(super) fn with_labels(labels: &str) -> watcher::Config {
    let mut wanted = watcher::Config::default().labels(labels).any_semantic();
    // kube asks for the cache only if the listing has no page size.
    wanted.page_size = None;
    wanted
}

fn worker_in(pod: &SlimPod, role: Role, config: &Config) -> Option<WorkerSpec> {
    let status = pod.status.as_ref()?;
    let is_ready = status
        .conditions
        .iter()
        .any(|condition| condition.r#type == "Ready" && condition.status == "True");
    if !is_ready || status.phase != "Running" || pod.metadata.deletion_timestamp.is_some() {
        return None;
    }
    // A pod that names a fleet is for that fleet alone. Any fleet may use a pod that names none.
    if let Some(theirs) = pod.labels().get(FLEET_LABEL)
        && let Some(ours) = &config.kubernetes.fleet
        && theirs != ours
    {
        return None;
    }
    let read = || {
        let bootstrap_port = match pod.annotations().get(BOOTSTRAP_PORT) {
            Some(port) if role == Role::Prefill => Some(parse_port(port)?),
            _ => None,
        };
        let (port, tls) = (config.kubernetes.pod_port(role), config.access.worker_tls);
        let worker = NamedWorker {
            role,
            endpoint: Endpoint::new(status.address.parse()?, port, tls),
            bootstrap_port,
        };
        let group = pod.labels().get(GROUP_LABEL);
        let group = group.filter(|name| check_group_name(name).is_ok());
        Ok(WorkerSpec {
            group: group.map(|name| name.as_str().into()),
            ..WorkerSpec::named(worker, &config.workers)
        })
    };
    let refuse = |problem: &&str| {
        metrics::counter!(series::REGISTRATIONS_REJECTED, "reason" => "invalid_pod").increment(1);
        let name = pod.name_any();
        warn!("pod {name} is left out: its address or {BOOTSTRAP_PORT} {problem}");
    };
    read().inspect_err(refuse).ok()
}
