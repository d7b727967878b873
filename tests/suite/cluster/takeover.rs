//! Replacing a running proxy.

use std::{
    io::{BufRead, BufReader, Write},
    os::{linux::net::SocketAddrExt, unix::net},
    process::Command,
    time::{Duration, Instant},
};

use pdproxy_testkit::upgrade;

use crate::support::*;

pub async fn successor(command: Command, ports: Ports, flags: &str) -> Proxy {
    let proxy = Proxy::spawn(command, ports, &format!("--takeover {flags}"));
    proxy.process.logs("serves on").await;
    proxy
}

/// A cluster with eBPF, whose workers suit the load of [`upgrade::Tally`].
pub async fn cluster_for_load(cgroup: &cgroup::Cgroup) -> Cluster {
    let layout = Layout::new(Mode::Write, &[""], &[upgrade::DECODE_FLAGS]).without_records();
    let cluster = Cluster::launch(cgroup.command(BINARY), layout, "--ebpf require");
    cluster.await.ready().await
}

/// A draining process tells its clients to reconnect, and the owner of the ports does not.
pub async fn until_owner_answers(proxy: &Proxy) {
    eventually("the owner answers", async || {
        let Ok(mut client) = Client::connect(proxy.ports.clients).await else {
            return false;
        };
        client
            .send("GET /health", &[], "")
            .await
            .is_ok_and(|reply| reply.status == 200 && reply.header("connection").is_none())
    })
    .await;
}

#[tokio::test]
async fn kernel_twenty_takeovers_under_load_lose_nothing() {
    let Some(cgroup) = privileged() else { return };
    let mut cluster = cluster_for_load(&cgroup).await;
    let start = |ports, flags: &str| {
        Proxy::spawn(
            cgroup.command(BINARY),
            ports,
            &format!("--ebpf require {flags}"),
        )
    };
    let tally = upgrade::take_over(20, &mut cluster.proxy, start).await;
    assert_eq!(tally.lost(), [0; 4], "{tally:?}");
    cluster.until_settled().await;
}

#[tokio::test]
async fn the_successor_serves_the_fleet_at_once_and_the_predecessor_finishes_its_streams() {
    let mut cluster = cluster(
        Mode::Write,
        &["--dp 2"],
        &["--step-ms 20", "--step-ms 20"],
        "",
    )
    .await;
    let body = request_body(Api::Chat, "a", 700, true);
    let stream = cluster.proxy.post("/v1/chat/completions", &body).await;
    cluster.decode[1].fail(Fault::Unhealthy).await;
    until_state(&cluster.proxy, &cluster.decode[1], "down").await;
    cluster.prefill[0].fail(Fault::NoHeartbeat).await;

    let new = successor(binary(), cluster.proxy.ports, "--shards 3").await;
    let mut old = std::mem::replace(&mut cluster.proxy, new);
    until_owner_answers(&cluster.proxy).await;
    cluster.assert_serves(Api::Completions, true).await;
    until_state(&cluster.proxy, &cluster.decode[1], "down").await;
    cluster.prefill[0].heal();
    eventually("heartbeats come here", async || {
        cluster.proxy.metric("pdproxy_registrations_total").await >= 3.0
    })
    .await;

    // The stream outlasts a worker's lifetime without heartbeats.
    assert_eq!(
        stream.generated().await.text,
        expected_text(Api::Chat, &body, 700)
    );
    assert_eq!(old.process.exit().await.code(), Some(0));
    assert!(
        !old.process.log().contains("expired") && !cluster.proxy.process.log().contains("expired")
    );
}

#[tokio::test]
async fn keep_alive_clients_are_told_to_reconnect_and_idle_ones_get_a_grace() {
    let mut cluster = pair(Mode::Read, "").await;
    let (mut active, mut editor) = (cluster.proxy.connect().await, cluster.proxy.connect().await);
    for client in [&mut active, &mut editor] {
        client
            .send("GET /health", &[], "")
            .await
            .unwrap()
            .text()
            .await;
    }
    let mut idle = raw(
        cluster.proxy.ports.clients,
        "GET /liveness HTTP/1.1\r\n\r\n",
    )
    .await;
    idle.read_u8().await.unwrap();

    let before = Instant::now();
    let _new = successor(binary(), cluster.proxy.ports, "").await;
    cluster.proxy.process.logs("draining").await;
    editor
        .send("POST /workers/http://a:1/drain", &[], "")
        .await
        .unwrap()
        .error(503)
        .await;
    let reply = active
        .send(COMPLETIONS, &[], r#"{"prompt":"a"}"#)
        .await
        .unwrap();
    assert_eq!(reply.header("connection"), Some("close"));
    reply.generated().await;
    until_closed(idle).await;
    assert!(before.elapsed() >= Duration::from_secs(5));
    assert_eq!(cluster.proxy.process.exit().await.code(), Some(0));
}

#[tokio::test]
async fn a_successor_keeps_no_connection_to_a_predecessor_that_has_exited() {
    let (ports, flags) = (Ports::free(), "--ebpf off");
    let mut first = successor(Command::new(BINARY), ports, flags).await;
    let second = successor(Command::new(BINARY), ports, flags).await;
    assert!(first.process.exit().await.success());
    let fresh = successor(Command::new(BINARY), Ports::free(), flags).await;
    eventually("it has as many descriptors as a fresh one", async || {
        second.process.descriptors() == fresh.process.descriptors()
    })
    .await;
}

#[tokio::test]
async fn with_no_predecessor_takeover_simply_starts() {
    let cluster = pair(Mode::Read, "--takeover").await;
    cluster.assert_serves(Api::Chat, true).await;
}

fn takeover_socket(proxy: &Proxy) -> net::SocketAddr {
    net::SocketAddr::from_abstract_name(format!("pdproxy/takeover/{}", proxy.ports.clients))
        .unwrap()
}

/// Asks for a takeover, and hangs up once the offer has come.
pub fn offer_from(proxy: &Proxy) -> Value {
    let mut suitor = net::UnixStream::connect_addr(&takeover_socket(proxy)).unwrap();
    suitor.write_all(b"\"take_over\"\n").unwrap();
    serde_json::from_str(&BufReader::new(suitor).lines().next().unwrap().unwrap()).unwrap()
}

/// Also pins version 1 of the protocol, which later releases must go on speaking.
#[tokio::test]
async fn a_successor_that_dies_before_the_switch_changes_nothing() {
    let cluster = cluster(Mode::Read, &["--tp 2"], &[], "").await;
    eventually("its model is known", async || {
        workers(&cluster.proxy).await[0]["model_id"] == "sim"
    })
    .await;
    let offer = offer_from(&cluster.proxy);
    let (ports, worker) = (cluster.proxy.ports, &cluster.prefill[0].config);
    assert_eq!(
        (&offer["version"], &offer["addresses"]),
        (
            &json!(1),
            &json!([ports.clients, ports.discovery, ports.metrics])
        )
    );
    assert_eq!(
        offer["fleet"]["workers"][0]["url"],
        format!("http://{}", worker.address())
    );
    cluster.proxy.process.logs("a takeover failed").await;

    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let flags = format!(
        "--takeover --prometheus-port {}",
        taken.local_addr().unwrap().port()
    );
    assert!(
        !Proxy::spawn(binary(), ports, &flags)
            .process
            .exit()
            .await
            .success()
    );
    let reply = cluster.proxy.get("/liveness").await;
    assert_eq!((reply.status, reply.header("connection")), (200, None));
    assert!(!cluster.proxy.process.log().contains("draining"));
}

#[tokio::test]
async fn a_signal_in_mid_takeover_does_not_leave_two_owners() {
    let cluster = cluster(Mode::Read, &[""], &["--step-ms 20"], "").await;
    let _stream = endless_stream(&cluster.proxy).await;
    let mut suitor = net::UnixStream::connect_addr(&takeover_socket(&cluster.proxy)).unwrap();
    suitor.write_all(b"\"take_over\"\n").unwrap();
    BufReader::new(&suitor).lines().next().unwrap().unwrap();
    cluster.proxy.process.signal(Signal::TERM);
    cluster.proxy.metrics().await;
    suitor.write_all(b"\"router_record\"\n").unwrap();
    BufReader::new(&suitor).lines().next().unwrap().unwrap();
    let switched = json!({"steers": false, "clients": [cluster.proxy.ports.clients], "sibling": 7});
    writeln!(suitor, "{switched}").unwrap();
    eventually("it lets go of the heartbeats", async || {
        Zmtp::dealer(cluster.proxy.ports.discovery).await.is_err()
    })
    .await;
}

#[tokio::test]
async fn if_the_successor_dies_during_the_drain_the_predecessor_serves_again() {
    let mut cluster = cluster(Mode::Read, &[""], &["--step-ms 20"], "").await;
    let mut stream = endless_stream(&cluster.proxy).await;
    // The second passes the ports on and exits, which must not be taken for a death.
    let mut second = successor(binary(), cluster.proxy.ports, "").await;
    let third = successor(binary(), cluster.proxy.ports, "").await;
    assert!(second.process.exit().await.success());
    until_owner_answers(&third).await;
    assert!(!cluster.proxy.process.log().contains("serves again"));

    third.process.signal(Signal::KILL);
    cluster.proxy.process.logs("serves again").await;
    until_owner_answers(&cluster.proxy).await;
    cluster.assert_serves(Api::Chat, true).await;
    cluster.decode.extend(
        Layout::new(Mode::Read, &[], &[""])
            .start(cluster.proxy.ports)
            .1,
    );
    cluster.until_all_serve().await;
    assert!(stream.chunk().await.unwrap().is_some());

    drop(stream);
    let _fourth = successor(binary(), cluster.proxy.ports, "").await;
    assert!(cluster.proxy.process.exit().await.success());
}

#[tokio::test]
async fn kernel_steering_returns_to_the_predecessor_with_no_connection_refused() {
    let Some(cgroup) = privileged() else { return };
    let layout = Layout::new(Mode::Read, &[""], &["--step-ms 20"]);
    let cluster = Cluster::launch(cgroup.command(BINARY), layout, "--ebpf require")
        .await
        .ready()
        .await;
    let _stream = endless_stream(&cluster.proxy).await;
    let new = successor(
        cgroup.command(BINARY),
        cluster.proxy.ports,
        "--ebpf require",
    )
    .await;
    cluster.proxy.process.logs("draining").await;
    for _ in 0..50 {
        assert_eq!(new.get("/health").await.header("connection"), None);
    }

    // These wait in the successor's queue as it dies.
    new.process.pause().await;
    let queued = futures_util::future::join_all((0..20).map(|_| new.connect())).await;
    drop(new);
    cluster.assert_serves(Api::Chat, true).await;
    cluster.proxy.process.logs("serves again").await;
    for mut client in queued {
        assert_eq!(
            client.send("GET /health", &[], "").await.unwrap().status,
            200
        );
    }
    let pinned = async || {
        cluster
            .proxy
            .metric("pdproxy_ebpf_pinned_connections_total")
            .await
    };
    let before = pinned().await;
    cluster.proxy.get("/health").await;
    assert_eq!(pinned().await, before + 1.0);
}

pub fn probe(instance: &str, check: &str) -> bool {
    let mut probe = Command::new(BINARY);
    probe
        .args(["probe", check])
        .env("PDPROXY_INSTANCE", instance)
        .output()
        .unwrap()
        .status
        .success()
}

#[tokio::test]
async fn a_surge_has_probes_of_its_own_and_a_predecessor_that_waits_for_sigterm() {
    let [old_name, new_name] = [(); 2].map(|()| format!("pod-{}", fastrand::u64(..)));
    let mut old = proxy(&format!("--takeover --linger --instance {old_name}")).await;
    assert!(probe(&old_name, "liveness") && !probe(&old_name, "readiness"));
    let _workers = Layout::new(Mode::Read, &[""], &[""]).start(old.ports);
    old.until_status("/readiness", 200).await;
    assert!(
        probe(&old_name, "readiness")
            && !probe(&new_name, "readiness")
            && !probe(&new_name, "liveness")
    );

    // A rollback: the new pod is deleted while the old is still there.
    let flags = format!("--linger --instance {new_name}");
    let mut new = successor(binary(), old.ports, &flags).await;
    new.process.signal(Signal::TERM);
    assert!(new.process.exit().await.success());
    old.process.logs("serves again").await;
    until_owner_answers(&old).await;

    let new = successor(binary(), old.ports, &flags).await;
    assert!(probe(&new_name, "readiness"));
    eventually("the old one drains", async || {
        old.process.log().matches("draining").count() == 2
    })
    .await;

    eventually("heartbeats have moved", async || {
        new.metric("pdproxy_registrations_total").await >= 4.0
    })
    .await;
    assert!(old.process.is_running() && probe(&old_name, "liveness"));
    old.process.signal(Signal::TERM);
    assert_eq!(old.process.exit().await.code(), Some(0));
    until_owner_answers(&new).await;
}

#[tokio::test]
async fn kernel_only_the_same_user_can_take_over() {
    let Some(_root) = privileged() else { return };
    let running = proxy("").await;
    let nobody = Nobody::new();
    let mut other = Proxy::spawn(
        nobody.command(Command::new("setpriv"), "-all"),
        running.ports,
        "--takeover --ebpf off",
    );
    assert!(!other.process.exit().await.success());
    assert!(
        other
            .process
            .log()
            .contains("only the same user can take over")
    );
    running
        .process
        .logs("refused a takeover: the other process runs as user 65534")
        .await;
    assert_eq!(running.get("/liveness").await.header("connection"), None);
}
