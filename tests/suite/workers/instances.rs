//! MoRI-IO instances on several nodes that come, move and go while the proxy runs.

use std::net::IpAddr;

use super::{pods::set_ready, wide::instance};
use crate::{
    cluster::takeover,
    operating::ConfigFile,
    support::{api_server::ApiServer, *},
};

fn start(proxy: &Proxy, hosts: [&str; 2], is_headless: bool) -> Vec<Sim> {
    Layout(instance(Role::Decode, Mode::Write, hosts, is_headless).0)
        .start(proxy.ports)
        .1
}

fn nodes_of(sims: &[Sim]) -> Vec<String> {
    sims.iter()
        .map(|sim| sim.config.address().to_string())
        .collect()
}

/// Each of its 16 ranks must serve.
async fn assert_all_ranks_serve(cluster: &Cluster) {
    eventually("the instance serves", async || {
        cluster.proxy.get("/workers").await.json().await["stats"]["decode_count"] == 16
    })
    .await;
    cluster.proxy.until_status("/readiness", 200).await;
    let before: Vec<_> = cluster.decode.iter().map(|sim| legs(sim).len()).collect();
    for _ in 0..16 {
        cluster.assert_serves(Api::Chat, true).await;
    }
    for (sim, before) in cluster.decode.iter().zip(before) {
        assert_eq!(legs(sim).len() - before, 16 / cluster.decode.len());
    }
}

#[tokio::test]
async fn the_worker_api_and_the_file_name_an_instances_nodes() {
    let file = ConfigFile::new("# Nothing yet");
    let mut cluster = cluster(Mode::Write, &[""], &[], &file.flag()).await;
    cluster.decode = start(&cluster.proxy, ["127.0.0.31", "127.0.0.32"], false);
    let (nodes, patch) = (
        nodes_of(&cluster.decode),
        format!("PATCH {}", path_of(&cluster.decode[0])),
    );
    let refusal = async |proxy: &Proxy, line: &str, nodes: Value| {
        proxy
            .send(line, &[], json!({"nodes": nodes}).to_string())
            .await
            .json()
            .await["error"]
            .to_string()
    };
    assert!(
        refusal(&cluster.proxy, &patch, json!([nodes[0]]))
            .await
            .contains("at least two")
    );

    // A node that was named by mistake leaves with the correction.
    let wrong = format!("127.0.0.33:{}", cluster.decode[0].config.port);
    edit(&cluster.proxy, &patch, json!({"nodes": [nodes[0], wrong]})).await;
    cluster
        .proxy
        .until_status(&format!("/workers/{wrong}"), 200)
        .await;
    edit(&cluster.proxy, &patch, json!({"nodes": nodes})).await;
    cluster
        .proxy
        .process
        .logs(&format!("{wrong} is no longer a node"))
        .await;
    let new = takeover::successor(binary(), cluster.proxy.ports, &file.flag()).await;
    std::mem::replace(&mut cluster.proxy, new)
        .process
        .exit()
        .await;
    assert_all_ranks_serve(&cluster).await;
    assert!(
        refusal(
            &cluster.proxy,
            &format!("PATCH /workers/{}", nodes[1]),
            json!(nodes)
        )
        .await
        .contains("not the first node")
    );

    cluster.decode.clear();
    cluster.proxy.until_status("/readiness", 503).await;
    cluster
        .proxy
        .until_metric("pdproxy_worker_healthy", 1.0)
        .await;
    file.write("moriio-nodes = ['127.0.0.34,127.0.0.35']");
    cluster
        .proxy
        .process
        .logs("have changed: moriio-nodes")
        .await;
    cluster.decode = start(&cluster.proxy, ["127.0.0.34", "127.0.0.35"], true);
    assert_all_ranks_serve(&cluster).await;
    assert!(
        refusal(
            &cluster.proxy,
            &format!("PATCH {}", path_of(&cluster.decode[0])),
            json!(nodes)
        )
        .await
        .contains("--moriio-nodes names")
    );
}

/// With the labels and the annotation that LeaderWorkerSet's controller gives it.
async fn create_member(api: &ApiServer, group: &str, index: usize, host: &str, port: Option<&str>) {
    let (name, lws) = (format!("{group}-{index}"), "leaderworkerset.sigs.k8s.io");
    let mut annotations = json!({format!("{lws}/size"): "2"});
    if let Some(port) = port {
        annotations["pdproxy/http-port"] = port.into();
    }
    let labels = json!({format!("{lws}/group-key"): group, format!("{lws}/worker-index"): index.to_string()});
    let pod = json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"name": name, "labels": labels, "annotations": annotations},
        "spec": {"nodeName": name, "containers": [{"name": "vllm", "image": "vllm"}]},
    });
    api.kubectl("create --filename -", &pod.to_string()).await;
    set_ready(api, &name, host.parse::<IpAddr>().unwrap(), false).await;
}

#[tokio::test]
async fn the_pods_of_a_leader_worker_set_name_its_nodes_even_through_an_outage() {
    let Some(mut api) = ApiServer::with_chart("--set connector=nixl").await else {
        return;
    };
    let flags =
        "--ebpf off --policy round_robin --service-discovery --service-discovery-namespace serving";
    let proxy = Proxy::spawn(api.as_the_chart(api.port).await, Ports::free(), flags)
        .started()
        .await;
    let (prefill, decode) = Layout::new(Mode::Write, &[""], &[]).start(proxy.ports);
    let mut cluster = Cluster {
        proxy,
        prefill,
        decode,
    };
    for (group, hosts, port) in [
        ("own-servers", ["127.0.0.41", "127.0.0.42"], None),
        ("headless", ["127.0.0.41", "127.0.0.43"], Some("none")),
    ] {
        cluster.decode.clear();
        cluster
            .proxy
            .until_metric("pdproxy_worker_healthy", 1.0)
            .await;
        // With no kubelet, these stay as pods that are being deleted.
        api.kubectl("delete pods --all --wait=false", "").await;
        for (index, host) in hosts.into_iter().enumerate() {
            create_member(&api, group, index, host, port).await;
        }
        cluster.decode = start(&cluster.proxy, hosts, port.is_some());
        eventually("its nodes are known", async || {
            cluster.complete(true).await.text().await;
            legs(&cluster.prefill[0])
                .last()
                .is_some_and(|leg| leg.params()["remote_hosts"] == json!(hosts))
        })
        .await;
    }
    let successor = api.as_the_chart(api.port).await;
    api.kill();
    let new = takeover::successor(successor, cluster.proxy.ports, flags).await;
    std::mem::replace(&mut cluster.proxy, new)
        .process
        .signal(Signal::KILL);
    eventually("the workers have registered again", async || {
        cluster
            .proxy
            .metrics()
            .await
            .find("pdproxy_registrations_total")
            >= Some(4.0)
    })
    .await;
    assert_all_ranks_serve(&cluster).await;
}
