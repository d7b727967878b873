//! Follows an InferencePool and the pods that it selects, for `--enable-ssrf-protection`.
//!
//! A pool that does not exist selects nothing. While the API server cannot be reached, the last
//! list stands.

use std::{collections::BTreeMap, future::pending, pin::pin, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client,
    core::{ApiResource, GroupVersionKind, NotUsed, Object},
    runtime::watcher::{self, Event, watcher},
};
use serde::Deserialize;
use serde_json::Value;
use tokio::{sync::watch, time::timeout};
use tracing::{info, warn};

use super::{
    CallFailures,
    pods::{PodStatus, PodTable, SlimPod, with_labels},
};
use crate::{
    config::{PoolGroup, PoolName},
    fleet::Fleet,
    net::Host,
    sidecar::PoolPods,
};

/// A watch can lose events without failing, so everything is listed again this often.
const RELIST_AFTER: Duration = Duration::from_secs(300);
/// More pods than a cluster may have nodes.
const MAX_PODS: usize = 16_384;

#[derive(Clone, PartialEq, Eq)]
enum Selector {
    Unknown,
    Nothing,
    Labels(String),
}

pub(super) async fn follow(
    client: Client,
    (group, name): (PoolGroup, PoolName),
    allowed: PoolPods,
    fleet: Arc<Fleet>,
) {
    let (sender, mut selector) = watch::channel(Selector::Unknown);
    let kind = ApiResource::erase::<Pod>(&());
    let pods = Api::namespaced_with(client.clone(), &name.namespace, &kind);
    let follow_selector = async {
        loop {
            let current = selector.borrow_and_update().clone();
            tokio::select! {
                () = follow_pods(&pods, current, &allowed, &fleet) => {}
                _ = timeout(RELIST_AFTER, selector.changed()) => {}
            }
        }
    };
    let follow_pool = async {
        loop {
            let watch = follow_pool(&client, group, &name, &sender, &fleet);
            let _ = timeout(RELIST_AFTER, watch).await;
        }
    };
    tokio::join!(follow_selector, follow_pool);
}

async fn follow_pool(
    client: &Client,
    group: PoolGroup,
    PoolName { namespace, name }: &PoolName,
    selector: &watch::Sender<Selector>,
    fleet: &Fleet,
) {
    let (group, version, labels_at) = match group {
        PoolGroup::Stable => ("inference.networking.k8s.io", "v1", "/selector/matchLabels"),
        PoolGroup::Experimental => ("inference.networking.x-k8s.io", "v1alpha2", "/selector"),
    };
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, "InferencePool"));
    let pools: Api<Object<Value, NotUsed>> = Api::namespaced_with(client.clone(), namespace, &kind);
    let wanted = watcher::Config::default().fields(&format!("metadata.name={name}"));
    let mut events = pin!(watcher(pools, wanted));
    let mut failures = CallFailures::new("watch_pool");
    let (mut found, mut is_complete) = (Selector::Nothing, false);
    loop {
        for event in failures.next_batch(&mut events, fleet).await {
            match event {
                Event::Init => (found, is_complete) = (Selector::Nothing, false),
                Event::InitDone => is_complete = true,
                Event::Delete(_) => found = Selector::Nothing,
                Event::Apply(pool) | Event::InitApply(pool) => {
                    found = selector_in(pool.spec.pointer(labels_at))
                }
            }
        }
        if is_complete && *selector.borrow() != found {
            match &found {
                Selector::Labels(labels) => {
                    info!("InferencePool {namespace}/{name} selects {labels}")
                }
                _ => warn!(
                    "InferencePool {namespace}/{name} is missing or has no selector, so no prefill worker is allowed"
                ),
            }
            selector.send_replace(found.clone());
        }
    }
}

fn selector_in(labels: Option<&Value>) -> Selector {
    let labels = labels.and_then(|labels| BTreeMap::<String, String>::deserialize(labels).ok());
    let Some(labels) = labels.filter(|labels| !labels.is_empty()) else {
        return Selector::Nothing;
    };
    let pairs = labels.iter().map(|(key, value)| format!("{key}={value}"));
    Selector::Labels(pairs.collect::<Vec<_>>().join(","))
}

/// Never returns.
async fn follow_pods(pods: &Api<SlimPod>, selector: Selector, allowed: &PoolPods, fleet: &Fleet) {
    let Selector::Labels(labels) = selector else {
        if selector == Selector::Nothing {
            allowed.set([].into());
        }
        return pending().await;
    };
    let mut events = pin!(watcher(pods.clone(), with_labels(&labels)));
    let mut failures = CallFailures::new("watch_pods");
    let mut hosts = PodTable::new(MAX_PODS);
    loop {
        for event in failures.next_batch(&mut events, fleet).await {
            hosts.apply(event, |pod| Some(hosts_of(pod)));
        }
        if hosts.is_complete {
            allowed.set(hosts.by_uid.values().flatten().cloned().collect());
        }
    }
}

/// A pod that has ended keeps its address on paper, although another pod may have it by now.
fn hosts_of(pod: &SlimPod) -> Vec<Host> {
    let is_live = |status: &&PodStatus| {
        !status.address.is_empty() && !matches!(&*status.phase, "Succeeded" | "Failed")
    };
    let Some(status) = pod.status.as_ref().filter(is_live) else {
        return Vec::new();
    };
    let addresses = status.addresses.iter().map(|address| &address.ip);
    let names = addresses.chain([&status.address]).chain(&pod.metadata.name);
    names.filter_map(|text| text.parse().ok()).collect()
}
