//! A stand-in for a node's kubelet. It registers the node, and runs the pods that are bound to it.

use std::{collections::HashMap, net::Ipv4Addr, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    time::sleep,
};
use tokio_util::sync::CancellationToken;

use super::{
    control_plane::{ControlPlane, PODS},
    network::Node,
    pod::{Pod, Runtime},
};
use crate::support::*;

const POLL_EVERY: Duration = Duration::from_millis(200);

pub async fn register(api: &ControlPlane, node: &Node) {
    let resources = json!({"cpu": "8", "memory": "8Gi", "pods": "16"});
    let status = json!({
        "capacity": resources, "allocatable": resources, "conditions": [{"type": "Ready", "status": "True"}],
        "addresses": [{"type": "InternalIP", "address": node.address}],
    });
    api.call(
        "POST /api/v1/nodes",
        json!({"metadata": {"name": node.name}, "status": status}),
    )
    .await;
    // A new node is tainted as not ready, and no controller runs here to remove that.
    api.call(
        &format!("PATCH /api/v1/nodes/{}", node.name),
        json!({"spec": {"taints": null}}),
    )
    .await;
}

/// Never returns.
pub async fn run(api: &ControlPlane, runtime: &Runtime, node: &Node) {
    forward_to_api_server(node, api.server.port);
    let own_pods = format!("{PODS}?fieldSelector=spec.nodeName%3D{}", node.name);
    let (mut deletions, mut running) = (HashMap::new(), FuturesUnordered::new());
    loop {
        let poll = async {
            sleep(POLL_EVERY).await;
            api.list(&own_pods).await
        };
        let manifests = tokio::select! {
            manifests = poll => manifests,
            Some(()) = running.next() => continue,
        };
        for manifest in manifests {
            let metadata = manifest["metadata"].clone();
            let deleted = deletions
                .entry(metadata["uid"].to_string())
                .or_insert_with(|| {
                    let deleted = CancellationToken::new();
                    running.push(Pod::run(api, runtime, node, manifest, deleted.clone()));
                    deleted
                });
            if metadata["deletionTimestamp"].is_string() {
                deleted.cancel();
            }
        }
    }
}

/// The API server's certificate is for loopback, so pods reach it at that address on their node.
fn forward_to_api_server(node: &Node, port: u16) {
    let address = (Ipv4Addr::LOCALHOST, port);
    let listener = node
        .host
        .inside(|| std::net::TcpListener::bind(address))
        .unwrap();
    listener.set_nonblocking(true).unwrap();
    let listener = TcpListener::from_std(listener).unwrap();
    tokio::spawn(async move {
        while let Ok((mut pod, _)) = listener.accept().await {
            tokio::spawn(async move {
                copy_bidirectional(&mut pod, &mut TcpStream::connect(address).await?).await
            });
        }
    });
}
