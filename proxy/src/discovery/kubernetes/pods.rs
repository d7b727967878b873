//! Watches the pods of one role, and makes the ready ones workers.

use std::{collections::HashMap, pin::pin, sync::Arc};

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client,
    core::{ApiResource, NotUsed, Object},
    runtime::watcher::{self, Event, watcher},
};
use serde::Deserialize;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::warn;

use super::{calls::CallFailures, stall::StallDetector};
use crate::{
    cluster::leases::FLEET_LABEL,
    config::{Config, NamedWorker},
    fleet::{Fleet, WorkerSpec, pairing::groups},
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

pub(super) async fn follow(
    client: Client,
    config: Arc<Config>,
    fleet: Arc<Fleet>,
    stalls: Arc<StallDetector>,
    role: Role,
    labels: String,
    first_listing: TaskTrackerToken,
) {
    let (flags, kind, mut failures) = (
        &config.kubernetes,
        ApiResource::erase::<Pod>(&()),
        CallFailures::new("watch_pods"),
    );
    let pods: Api<SlimPod> = match &flags.service_discovery_namespace {
        Some(namespace) => Api::namespaced_with(client, namespace, &kind),
        None => Api::all_with(client, &kind),
    };
    let mut wanted = with_labels(&labels);
    // Where daemons share a fleet, each watches and probes only its own node's pods.
    if let Some(node) = flags.fleet.as_ref().and(flags.node_name.as_ref()) {
        wanted = wanted.fields(&format!("spec.nodeName={node}"));
    }

    let mut first_listing = Some(first_listing);
    let (mut ready, mut is_complete) = (HashMap::new(), false);
    loop {
        // A watch can lose events without failing, so the pods are listed again now and then.
        let relist_at = Instant::now() + flags.relist.mul_f64(1.0 - fastrand::f64() / 4.0);
        let mut events = pin!(watcher(pods.clone(), wanted.clone()));
        let mut relist = pin!(timeout_at(relist_at, stalls.next_stall()));
        loop {
            let batch = tokio::select! {
                batch = failures.next_batch(&mut events, &fleet) => batch,
                _ = &mut relist => break,
            };
            for event in batch {
                match event {
                    Event::Init => (ready, is_complete) = (HashMap::new(), false),
                    Event::InitDone => is_complete = true,
                    Event::Delete(pod) => drop(ready.remove(&pod.metadata.uid)),
                    Event::Apply(pod) | Event::InitApply(pod) => {
                        ready.remove(&pod.metadata.uid);
                        let has_room = ready.len() < config.limits.max_workers as usize;
                        ready.extend(
                            worker_in(&pod, role, &config)
                                .filter(|_| has_room)
                                .map(|spec| (pod.metadata.uid, spec)),
                        );
                    }
                }
            }
            if is_complete {
                fleet.registry.set_pods(role, ready.values());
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
    let (metadata, status) = (&pod.metadata, pod.status.as_ref()?);
    let is_ready = status
        .conditions
        .iter()
        .any(|condition| condition.r#type == "Ready" && condition.status == "True");
    if !is_ready || status.phase != "Running" || metadata.deletion_timestamp.is_some() {
        return None;
    }
    // A pod that names a fleet is for that fleet alone. Any fleet may use a pod that names none.
    let label = |key| metadata.labels.as_ref()?.get(key);
    if label(FLEET_LABEL)
        .zip(config.kubernetes.fleet.as_ref())
        .is_some_and(|(theirs, ours)| theirs != ours)
    {
        return None;
    }
    let annotation = metadata
        .annotations
        .as_ref()
        .and_then(|annotations| annotations.get(BOOTSTRAP_PORT));
    let read = || {
        let bootstrap_port = annotation
            .filter(|_| role == Role::Prefill)
            .map(|port| parse_port(port))
            .transpose()?;
        let (port, tls) = (config.kubernetes.pod_port(role), config.access.worker_tls);
        let endpoint = Endpoint::new(status.address.parse()?, port, tls);
        let group = label(GROUP_LABEL).filter(|name| groups::check_name(name).is_ok());
        Ok(WorkerSpec {
            group: group.map(|name| name.as_str().into()),
            ..WorkerSpec::named(
                NamedWorker {
                    role,
                    endpoint,
                    bootstrap_port,
                },
                &config.workers,
            )
        })
    };
    let refuse = |problem: &&str| {
        metrics::counter!(series::REGISTRATIONS_REJECTED, "reason" => "invalid_pod").increment(1);
        warn!(
            "pod {} is left out: its address or {BOOTSTRAP_PORT} {problem}",
            metadata.name.as_deref().unwrap_or_default()
        );
    };
    read().inspect_err(refuse).ok()
}
