//! Workers as pods, against a real API server. The test plays the kubelet.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
};

use crate::support::{api_server::ApiServer, *};

/// Pods have one port and an address each.
pub fn start(role: Role, mode: Mode, host: u8, port: u16) -> Sim {
    Sim::start(SimConfig {
        port,
        ..worker(role, mode, &format!("--host 127.0.0.{host} --step-ms 20"))
    })
    .unwrap()
}

pub async fn create_pod(api: &ApiServer, name: &str, node: &str, labels: Value, sim: &Sim) {
    let pod = json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"name": name, "labels": labels, "annotations": {"vllm.ai/bootstrap-port": sim.config.handshake_port.to_string()}},
        "spec": {"nodeName": node, "containers": [{"name": "vllm", "image": "vllm"}]},
    });
    api.kubectl("create --filename -", &pod.to_string()).await;
    set_ready(api, name, sim.config.host, true).await;
}

pub async fn set_ready(api: &ApiServer, name: &str, host: IpAddr, is_ready: bool) {
    let condition = json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }});
    let status = json!({"status": {"phase": "Running", "podIP": host, "podIPs": [{"ip": host}], "conditions": [condition]}});
    api.kubectl(
        &format!("patch pod {name} --subresource status --type merge --patch {status}"),
        "",
    )
    .await;
}

async fn until_workers(proxy: &Proxy, sims: &[&Sim]) {
    let wanted: Vec<_> = sims
        .iter()
        .map(|sim| json!([format!("http://{}", sim.config.address()), true]))
        .collect();
    eventually(&format!("the workers are {wanted:?}"), async || {
        workers(proxy)
            .await
            .iter()
            .map(|worker| json!([worker["url"], worker["is_healthy"]]))
            .eq(wanted.iter().cloned())
    })
    .await;
}

#[tokio::test]
async fn each_daemon_takes_its_nodes_pods_and_a_terminating_one_drains() {
    let port = free_ports(1);
    let Some(api) = ApiServer::with_chart(&format!(
        "--set connector=mooncake,pods.port={port},extraArgs[0]=--own-worker-metrics"
    ))
    .await
    else {
        return;
    };
    let [prefill, first, second] = [(Role::Prefill, 2), (Role::Decode, 3), (Role::Decode, 4)]
        .map(|(role, host)| start(role, Mode::Mooncake, host, port));
    create_pod(
        &api,
        "prefill",
        "a",
        json!({"pdproxy/role": "prefill"}),
        &prefill,
    )
    .await;
    create_pod(
        &api,
        "other",
        "b",
        json!({"pdproxy/role": "other"}),
        &second,
    )
    .await;
    let (a, b) = tokio::join!(
        api.daemon("a", Ports::free()),
        api.daemon("b", Ports::free())
    );
    create_pod(
        &api,
        "first",
        "b",
        json!({"pdproxy/role": "decode"}),
        &first,
    )
    .await;
    for daemon in [&a, &b] {
        until_workers(daemon, &[&prefill, &first]).await;
    }
    assert_eq!(a.metrics().await.values("pdproxy_worker_healthy"), [1.0]);

    // Its engine is known from the annotation's port, and on the other node from the Lease.
    let body = request_body(Api::Completions, "hello", 1_000_000, true);
    let mut stream = b.post("/v1/completions", &body).await;
    assert_eq!((stream.status, first.observed().transfers.get()), (200, 1));

    create_pod(
        &api,
        "second",
        "b",
        json!({"pdproxy/role": "decode"}),
        &second,
    )
    .await;
    api.kubectl("delete pod first --wait=false", "").await;
    until_state(&b, &first, "leaving").await;
    until_state(&a, &first, "drained").await;
    until_state(&a, &second, "healthy").await;
    a.post(
        "/v1/completions",
        &request_body(Api::Completions, "hello", 2, false),
    )
    .await
    .generated()
    .await;
    assert_eq!([&first, &second].map(|sim| legs(sim).len()), [1, 1]);
    let sent = first.observed().tokens_generated.get();
    eventually("its stream goes on", async || {
        stream.chunk().await.unwrap().is_some()
            && first.observed().tokens_generated.get() > sent + 5
    })
    .await;
    drop(stream);
    until_workers(&a, &[&prefill, &second]).await;

    set_ready(&api, "second", second.config.host, false).await;
    until_workers(&a, &[&prefill]).await;
}

#[tokio::test]
async fn each_role_has_its_port_and_another_fleets_pod_is_left_alone() {
    let port = free_ports(2);
    let settings = format!(
        "--set connector=nixl,pods.prefillPort={port},pods.decodePort={}",
        port + 1
    );
    let Some(api) = ApiServer::with_chart(&settings).await else {
        return;
    };
    let [prefill, decode, foreign] = [
        (Role::Prefill, 2, port),
        (Role::Decode, 2, port + 1),
        (Role::Decode, 3, port + 1),
    ]
    .map(|(role, host, port)| start(role, Mode::NixlPull, host, port));
    for (name, labels, sim) in [
        (
            "foreign",
            json!({"pdproxy/role": "decode", "pdproxy/fleet": "other"}),
            &foreign,
        ),
        (
            "decode",
            json!({"pdproxy/role": "decode", "pdproxy/fleet": "pdproxy"}),
            &decode,
        ),
        ("prefill", json!({"pdproxy/role": "prefill"}), &prefill),
    ] {
        create_pod(&api, name, "a", labels, sim).await;
    }
    let daemon = api.daemon("a", Ports::free()).await;
    until_workers(&daemon, &[&prefill, &decode]).await;
    assert_eq!(foreign.observed().health_checks.get(), 0);
}

/// Relays to a port. A change of `deafen` makes the connections open by then fall silent. Each is
/// closed once it has sent `swallowed` more bytes.
async fn relay(listener: TcpListener, port: u16, deafen: watch::Receiver<()>, swallowed: u64) {
    while let Ok((mut near, _)) = listener.accept().await {
        let mut deafen = deafen.clone();
        deafen.mark_unchanged();
        tokio::spawn(async move {
            let mut far = TcpStream::connect(SocketAddr::from((Ipv4Addr::LOCALHOST, port)))
                .await
                .unwrap();
            tokio::select! {
                _ = tokio::io::copy_bidirectional(&mut near, &mut far) => {}
                _ = deafen.changed() => drop(tokio::io::copy(&mut near.take(swallowed), &mut tokio::io::sink()).await),
            }
        });
    }
}

#[tokio::test]
async fn a_relist_repairs_events_that_the_watch_lost() {
    let Some(api) = ApiServer::with_chart("--set connector=nixl").await else {
        return;
    };
    let (port, listener) = (
        free_ports(1),
        TcpListener::bind("127.0.0.1:0").await.unwrap(),
    );
    let mut command = api
        .as_the_chart(listener.local_addr().unwrap().port())
        .await;
    let (deafen, deafened) = watch::channel(());
    tokio::spawn(relay(listener, api.port, deafened, u64::MAX));
    let [old, new] = [2, 3].map(|host| start(Role::Regular, Mode::NixlPull, host, port));
    let labels = json!({"app": "vllm", "tier": "gpu"});
    create_pod(&api, "old", "a", labels.clone(), &old).await;
    create_pod(&api, "half", "a", json!({"app": "vllm"}), &new).await;

    let ports = Ports::free();
    let flags = format!(
        "--ebpf off --service-discovery --selector app=vllm tier=gpu --service-discovery-namespace serving \
         --service-discovery-port {port} --service-discovery-relist-secs 6"
    );
    command
        .args(&ports.flags()[5..])
        .args(flags.split_whitespace());
    let proxy = Proxy {
        process: Process::start(command),
        ports,
    }
    .started()
    .await;
    until_workers(&proxy, &[&old]).await;

    deafen.send(()).unwrap();
    api.kubectl("delete pod old --force", "").await;
    create_pod(&api, "new", "a", labels, &new).await;
    until_workers(&proxy, &[&new]).await;
    // With this version, the API server lists from its cache.
    eventually("a listing is recorded", async || !api.listings().is_empty()).await;
    for listing in api.listings() {
        assert!(listing.contains("resourceVersion=0&"), "{listing}");
    }
    proxy
        .post(
            "/v1/completions",
            &request_body(Api::Completions, "hello", 2, true),
        )
        .await
        .generated()
        .await;
}

/// As when another API server takes over the address: it refuses what is sent on an old connection,
/// but a watch sends nothing and so never finds out.
#[tokio::test]
async fn watches_start_again_when_a_daemons_own_renewal_does_not_come_back() {
    let port = free_ports(1);
    let Some(api) = ApiServer::with_chart(&format!("--set connector=nixl,pods.port={port}")).await
    else {
        return;
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (relay_port, (deafen, deafened)) =
        (listener.local_addr().unwrap().port(), watch::channel(()));
    tokio::spawn(relay(listener, api.port, deafened, 1));
    let [first, own, remote] =
        [2, 3, 4].map(|host| start(Role::Decode, Mode::NixlPull, host, port));
    let labels = json!({"pdproxy/role": "decode"});
    let (a, _b) = tokio::join!(
        api.daemon_through(relay_port, "a", Ports::free()),
        api.daemon("b", Ports::free())
    );
    create_pod(&api, "first", "a", labels.clone(), &first).await;
    until_workers(&a, &[&first]).await;
    // A daemon that joins later shows that the watch of Leases is open, and not just its listing.
    a.until_metric("pdproxy_daemons", 2.0).await;
    let _c = api.daemon("c", Ports::free()).await;
    a.until_metric("pdproxy_daemons", 3.0).await;

    deafen.send(()).unwrap();
    create_pod(&api, "own", "a", labels.clone(), &own).await;
    create_pod(&api, "remote", "b", labels, &remote).await;
    until_workers(&a, &[&first, &own, &remote]).await;
    a.process.logs("own renewal did not come back").await;
    assert!(
        a.metric("pdproxy_kubernetes_errors_total operation=watch_leases")
            .await
            >= 1.0
    );
}

#[tokio::test]
async fn a_successor_whose_selector_finds_no_pod_does_not_take_over() {
    let Some(api) = ApiServer::with_chart("--set connector=nixl").await else {
        return;
    };
    let (port, ports) = (free_ports(1), Ports::free());
    let sim = start(Role::Regular, Mode::NixlPull, 2, port);
    create_pod(&api, "worker", "a", json!({"app": "vllm"}), &sim).await;
    let start = async |selector: &str| {
        let mut command = api.as_the_chart(api.port).await;
        command.args(&ports.flags()[5..]).args(
            format!(
                "--ebpf off --takeover --takeover-wait-secs 0.5 --service-discovery --selector {selector} \
                 --service-discovery-namespace serving --service-discovery-port {port}"
            )
            .split_whitespace(),
        );
        Proxy {
            process: Process::start(command),
            ports,
        }
    };
    let mut old = start("app=vllm").await.started().await;
    until_workers(&old, &[&sim]).await;

    let mut misspelt = start("app=vlm").await.process;
    assert_eq!(misspelt.exit().await.code(), Some(1));
    assert!(
        misspelt
            .log()
            .contains("keeps the ports: no healthy workers")
    );
    let _new = start("app=vllm").await;
    assert!(old.process.exit().await.success());
}
