//! Finds the nodes of MoRI-IO instances among the pods of LeaderWorkerSets. Only an instance's leader registers.

use std::collections::BTreeMap;

use kube::ResourceExt;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{
    FleetClient,
    pods::{self, SlimPod},
};
use crate::{
    fleet::{PodGroup, PodNode},
    net::parse_port,
    util::lock,
};

const GROUP_KEY: &str = "leaderworkerset.sigs.k8s.io/group-key";
const WORKER_INDEX: &str = "leaderworkerset.sigs.k8s.io/worker-index";
const SIZE: &str = "leaderworkerset.sigs.k8s.io/size";
/// The port of the pod's API server, or `none`.
const HTTP_PORT: &str = "pdproxy/http-port";

struct Member {
    /// Its namespace and key.
    group: (Option<String>, String),
    is_leaving: bool,
    index: usize,
    size: usize,
    node: PodNode,
}

pub(super) async fn follow(api: FleetClient, first_listing: TaskTrackerToken) {
    let fleet = api.fleet.clone();
    // An instance's pods are on several nodes, so every daemon watches them all.
    let wanted = pods::with_labels(&format!("{GROUP_KEY},{WORKER_INDEX}"));
    let publish =
        |members: Vec<&Member>| lock(&fleet.registry.table).pod_groups = complete_groups(members);
    pods::watch(api, wanted, first_listing, member_in, publish).await;
}

/// A pod need not be ready, because an instance is not until all of its nodes have started.
fn member_in(pod: &SlimPod) -> Option<Member> {
    let status = pod
        .status
        .as_ref()
        .filter(|status| !matches!(&*status.phase, "Succeeded" | "Failed"))?;
    let port = pod.annotations().get(HTTP_PORT);
    Some(Member {
        group: (pod.namespace(), pod.labels().get(GROUP_KEY)?.clone()),
        is_leaving: pod.metadata.deletion_timestamp.is_some(),
        index: pod.labels().get(WORKER_INDEX)?.parse().ok()?,
        size: pod
            .annotations()
            .get(SIZE)?
            .parse()
            .ok()
            .filter(|&size| size > 1)?,
        node: PodNode {
            host: status.address.parse().ok()?,
            is_headless: port.is_some_and(|port| port == "none"),
            port: port
                .filter(|&port| port != "none")
                .map(|port| parse_port(port))
                .transpose()
                .ok()?,
        },
    })
}

fn complete_groups(members: Vec<&Member>) -> Vec<PodGroup> {
    let mut groups = BTreeMap::<_, BTreeMap<_, &Member>>::new();
    for member in members {
        groups
            .entry(&member.group)
            .or_default()
            .insert(member.index, member);
    }
    let complete = |members: BTreeMap<usize, &Member>| {
        let leader = members.get(&0)?;
        let nodes = (0..leader.size).map(|index| Some(members.get(&index)?.node.clone()));
        Some(PodGroup {
            nodes: nodes.collect::<Option<_>>()?,
            is_leaving: leader.is_leaving,
        })
    };
    groups.into_values().filter_map(complete).collect()
}
