//! The eBPF programs, in the real kernel.

use std::process::Command;

use pdproxy_testkit::harness::cgroup::Cgroup;

use crate::support::*;

const PINNED: &str = "pdproxy_ebpf_pinned_connections_total";

async fn with_ebpf(cgroup: &Cgroup, layout: Layout, flags: &str) -> Cluster {
    let cluster = Cluster::launch(
        cgroup.command(BINARY),
        layout,
        &format!("--ebpf require --policy round_robin {flags}"),
    )
    .await;
    assert_eq!(
        cluster
            .proxy
            .metrics()
            .await
            .values("pdproxy_ebpf_attached"),
        [1.0; 3]
    );
    cluster.ready().await
}

async fn pinned_by_shard(proxy: &Proxy) -> [f64; 4] {
    let metrics = proxy.metrics().await;
    [0, 1, 2, 3].map(|shard| metrics.sum(&format!("{PINNED} shard={shard}")))
}

#[tokio::test]
async fn a_burst_of_connections_spreads_evenly_over_the_shards() {
    let Some(cgroup) = privileged() else { return };
    for host in ["127.0.0.1", "::1"] {
        let mut ports = Ports::free();
        ports.clients.set_ip(host.parse().unwrap());
        let proxy = Proxy::spawn(
            cgroup.command(BINARY),
            ports,
            "--ebpf require --shards 4 --log-level debug",
        )
        .started()
        .await;
        // Stopped, it accepts nothing until the whole burst has been pinned.
        proxy.process.pause().await;
        let burst = futures_util::future::join_all((0..64).map(|_| proxy.connect())).await;
        proxy.process.signal(Signal::CONT);
        for mut client in burst {
            assert_eq!(
                client.send("GET /liveness", &[], "").await.unwrap().status,
                200
            );
        }
        assert_eq!(pinned_by_shard(&proxy).await, [16.0; 4]);
        proxy
            .process
            .logs("programs::pinning: pinned a connection to shard 3")
            .await;
    }
}

#[tokio::test]
async fn new_connections_go_to_the_shard_whose_clients_have_left() {
    let Some(cgroup) = privileged() else { return };
    let proxy = Proxy::spawn(
        cgroup.command(BINARY),
        Ports::free(),
        "--ebpf require --shards 4",
    )
    .started()
    .await;
    let mut clients = Vec::new();
    for _ in 0..32 {
        let mut client = proxy.connect().await;
        client
            .send("GET /liveness", &[], "")
            .await
            .unwrap()
            .text()
            .await;
        clients.push(client);
    }
    let open = proxy.process.descriptors();
    // Ties go round in order, so these are all of shard 2's.
    let mut index = 0..;
    clients.retain(|_| index.next().unwrap() % 4 != 2);
    eventually("they are closed", async || {
        proxy.process.descriptors() <= open - 8
    })
    .await;
    for _ in 0..7 {
        clients.push(proxy.connect().await);
    }
    assert_eq!(pinned_by_shard(&proxy).await, [8.0, 8.0, 15.0, 8.0]);
}

async fn traffic(proxy: &Proxy, series: &str, sim: &Sim, labels: &str) -> u64 {
    proxy
        .metric(&format!(
            "pdproxy_ebpf_worker_{series} worker={}{labels}",
            sim.config.address()
        ))
        .await as u64
}

pub async fn until_bytes_agree(proxy: &Proxy, sim: &Sim) {
    eventually("the kernel's bytes equal the worker's", async || {
        let counted = [
            traffic(proxy, "bytes_total", sim, " direction=tx").await,
            traffic(proxy, "bytes_total", sim, " direction=rx").await,
        ];
        counted
            == [
                sim.observed().bytes_received.get(),
                sim.observed().bytes_sent.get(),
            ]
    })
    .await;
}

#[tokio::test]
async fn each_workers_bytes_are_exact_over_ipv4_and_ipv6() {
    let Some(cgroup) = privileged() else { return };
    let mut layout = Layout::new(Mode::Read, &[""], &["", "--host ::1"]);
    layout.0[2].faults = vec![(Fault::StallMidStream, 1.0)];
    // The long prompt's ids would keep a worker busy for seconds. If anything gave up on it meanwhile,
    // it would count an answer that it wrote to a closed connection.
    let flags = "--pass-prompt-ids-from off --health-check-timeout-secs 60";
    let cluster = with_ebpf(&cgroup, layout, flags).await;
    let mut replies = Vec::new();
    for size in [10, 3_000_000, 70_000, 500] {
        replies.push(
            cluster
                .proxy
                .post(
                    "/v1/completions",
                    &request_body(Api::Completions, &"x".repeat(size), 40, true),
                )
                .await,
        );
    }
    // Two of the streams are still open, and have sent nothing since their request.
    cluster
        .proxy
        .until_metric("pdproxy_inflight_requests", 2.0)
        .await;
    for sim in cluster.workers() {
        until_bytes_agree(&cluster.proxy, sim).await;
        for direction in [" direction=tx", " direction=rx"] {
            let segments = traffic(&cluster.proxy, "segments_total", sim, direction).await;
            assert!((4..1000).contains(&segments), "{segments}");
        }
    }
    assert!(cluster.prefill[0].observed().bytes_received.get() > 3_000_000);
    let rtts = cluster
        .proxy
        .metrics()
        .await
        .values("pdproxy_ebpf_worker_rtt_seconds");
    assert!(
        rtts.len() == 3 && rtts.iter().all(|&rtt| rtt > 0.0),
        "{rtts:?}"
    );

    // Closing adds nothing.
    replies.clear();
    cluster.until_settled().await;
    for sim in cluster.workers() {
        until_bytes_agree(&cluster.proxy, sim).await;
    }
}

#[tokio::test]
async fn other_sockets_in_the_cgroup_are_left_alone() {
    let Some(cgroup) = privileged() else { return };
    let cluster = with_ebpf(&cgroup, Layout::new(Mode::Read, &[""], &[""]), "").await;
    // A second proxy in the same cgroup, sending to the very same workers.
    let other = Proxy::spawn(cgroup.command(BINARY), Ports::free(), "--ebpf off")
        .started()
        .await;
    let mut sockets = Vec::new();
    for sim in cluster.workers() {
        sockets.push(register(&other, &sim.config.registration()).await);
    }
    other.until_status("/health", 200).await;
    other
        .post(
            "/v1/completions",
            &request_body(Api::Completions, &"x".repeat(3_000_000), 5, true),
        )
        .await
        .generated()
        .await;
    assert!(
        cluster
            .proxy
            .metric("pdproxy_ebpf_worker_bytes_total")
            .await
            < 100_000.0
    );
    assert_eq!(
        other.metrics().await.values("pdproxy_ebpf_attached"),
        [0.0; 3]
    );
}

/// The binary with no capability at all.
fn unprivileged() -> Command {
    if !rustix::process::geteuid().is_root() {
        return Command::new(BINARY);
    }
    let mut command = Command::new("setpriv");
    command.args(["--bounding-set=-all", "--inh-caps=-all", BINARY]);
    command
}

#[tokio::test]
async fn without_the_capability_auto_serves_and_require_exits() {
    let cluster = Cluster::launch(unprivileged(), Layout::new(Mode::Write, &[""], &[""]), "")
        .await
        .ready()
        .await;
    cluster.assert_serves(Api::Chat, true).await;
    assert_eq!(
        cluster
            .proxy
            .metric("pdproxy_ebpf_attached program=sk_reuseport")
            .await,
        0.0
    );
    let log = cluster.proxy.process.log();
    assert_eq!(
        log.lines().filter(|line| line.contains("CAP_BPF")).count(),
        1,
        "{log}"
    );

    let mut required = Proxy::spawn(unprivileged(), Ports::free(), "--ebpf require");
    assert!(!required.process.exit().await.success());
    assert!(
        required
            .process
            .log()
            .contains("--ebpf require: cannot attach")
    );
}
