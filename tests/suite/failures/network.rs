//! Client, proxy and workers on three hosts. The proxy runs as a user other than root, with only
//! CAP_BPF and CAP_NET_ADMIN.

use std::net::{SocketAddr, UdpSocket};

use crate::support::{cgroup::Cgroup, netns::Netns, *};

struct Site {
    cluster: Cluster,
    clients: Netns,
    proxy: Netns,
    workers: Netns,
    _binary: Nobody,
}

impl Site {
    /// One prefill worker and two decode workers, each with an address of its own.
    async fn build(cgroup: &Cgroup, decode_flags: &str, flags: &str) -> Self {
        let [clients, proxy, workers] = [(); 3].map(|()| Netns::create());
        proxy.cable(&clients, "front");
        proxy.cable(&workers, "back");
        clients.run("ip address add 10.77.1.2/24 dev front");
        workers.run("for last in 2 3 4 200; do ip address add 10.77.2.$last/24 dev back; done");
        // Tail loss probes would count as retransmits where nothing was lost.
        proxy.run(
            "ip address add 10.77.1.1/24 dev front; ip address add 10.77.2.1/24 dev back
                   echo 0 > /proc/sys/net/ipv4/tcp_early_retrans",
        );

        let address = |text: &str| text.parse::<SocketAddr>().unwrap();
        let ports = Ports {
            clients: address("10.77.1.1:30000"),
            discovery: address("10.77.2.1:36367"),
            metrics: address("10.77.1.1:29000"),
        };
        let binary = Nobody::new();
        let command = binary.command(cgroup.command("setpriv"), "-all,+bpf,+net_admin");
        let flags = format!(
            "--ebpf require --policy round_robin --xdp-interface back --discovery-allow 10.77.2.0/25 {flags}"
        );
        let running = proxy.inside(|| Proxy::spawn(command, ports, &flags));
        let decode = ["10.77.2.3", "10.77.2.4"].map(|host| format!("--host {host} {decode_flags}"));
        let (prefill, decode) = workers.inside(|| {
            Layout::new(Mode::Read, &["--host 10.77.2.2"], &[&decode[0], &decode[1]]).start(ports)
        });

        let _inside = clients.enter();
        let cluster = Cluster {
            proxy: running.started().await,
            prefill,
            decode,
        }
        .ready()
        .await;
        assert_eq!(
            cluster
                .proxy
                .metrics()
                .await
                .values("pdproxy_ebpf_attached"),
            [1.0; 4]
        );
        Self {
            cluster,
            clients,
            proxy,
            workers,
            _binary: binary,
        }
    }

    /// Drops the packets that reach the workers' host and match an nftables rule.
    fn lose(&self, rule: &str) {
        self.workers.run(&format!("nft 'add table inet loss; add chain inet loss in {{ type filter hook input priority 0; }}; add rule inet loss in {rule} drop'"));
    }

    async fn each_worker(&self, series: &str) -> Vec<f64> {
        let metrics = self.cluster.proxy.metrics().await;
        self.cluster
            .workers()
            .map(|sim| metrics.sum(&format!("{series} worker={}", sim.config.address())))
            .collect()
    }
}

#[tokio::test]
async fn kernel_counts_each_worker_and_shows_loss_on_that_worker_alone() {
    if !has_programs(&["nft"]) {
        return;
    }
    let Some(cgroup) = privileged() else { return };
    let site = Site::build(
        &cgroup,
        "",
        "--log-level debug --health-failure-threshold 100",
    )
    .await;
    let _inside = site.clients.enter();
    let proxy = &site.cluster.proxy;
    eventually("XDP counts all three", async || {
        let metrics = proxy.metrics().await;
        let packets = metrics.values("pdproxy_ebpf_xdp_worker_packets_total");
        packets.len() == 3 && !packets.contains(&0.0)
    })
    .await;

    site.lose("ip daddr 10.77.2.3 meta length > 1000 numgen inc mod 5 == 0");
    let body = request_body(Api::Completions, &"x".repeat(100_000), 1000, true);
    for _ in 0..4 {
        assert_eq!(
            proxy
                .post("/v1/completions", &body)
                .await
                .generated()
                .await
                .ending,
            Ending::Finished
        );
    }
    assert!(proxy.metric("pdproxy_ebpf_pinned_connections_total").await >= 4.0);
    let retransmits = site
        .each_worker("pdproxy_ebpf_worker_retransmits_total")
        .await;
    assert!(
        matches!(retransmits[..], [0.0, (1.0..), 0.0]),
        "{retransmits:?}"
    );

    let bytes = site
        .each_worker("pdproxy_ebpf_xdp_worker_bytes_total")
        .await;
    let packets = site
        .each_worker("pdproxy_ebpf_xdp_worker_packets_total")
        .await;
    for ((sim, bytes), packets) in site.cluster.workers().zip(bytes).zip(packets) {
        // Less the headers, and the first probes, which came before XDP knew the worker.
        let (payload, sent) = (
            bytes - 66.0 * packets,
            sim.observed().bytes_sent.get() as f64,
        );
        assert!(
            (sent - payload).abs() < 2000.0 + sent / 20.0,
            "{payload} of {sent}"
        );
    }
}

#[tokio::test]
async fn kernel_passes_roce_unchanged_and_keeps_strangers_out() {
    let Some(cgroup) = privileged() else { return };
    let site = Site::build(&cgroup, "", "--admin-api-key root-key").await;
    let receiver = site
        .proxy
        .inside(|| UdpSocket::bind("10.77.2.1:4791"))
        .unwrap();
    receiver.set_read_timeout(Some(PATIENCE)).unwrap();
    let sender = site
        .workers
        .inside(|| UdpSocket::bind("10.77.2.200:50000"))
        .unwrap();
    for size in [16, 1040, 4112, 8900] {
        // A base transport header for RDMA WRITE, then payload and checksum.
        let mut datagram: Vec<u8> = (0..size).map(|_| fastrand::u8(..)).collect();
        datagram[..4].copy_from_slice(&[0x0a, 0x40, 0xff, 0xff]);
        sender.send_to(&datagram, "10.77.2.1:4791").unwrap();
        let mut arrived = vec![0; 9000];
        let length = receiver.recv(&mut arrived).unwrap();
        assert_eq!(arrived[..length], datagram);
    }

    let stranger = site.workers.inside(tokio::net::TcpSocket::new_v4).unwrap();
    stranger.bind("10.77.2.200:0".parse().unwrap()).unwrap();
    let _inside = site.clients.enter();
    let proxy = &site.cluster.proxy;
    tokio::select! {
        result = stranger.connect(proxy.ports.discovery) => panic!("its SYN was answered: {result:?}"),
        () = eventually("its SYN is dropped", async || proxy.metric("pdproxy_ebpf_xdp_dropped_total").await > 0.0) => {}
    }

    proxy
        .send("POST /start_profile", &[], "")
        .await
        .error(403)
        .await;
    assert_eq!(
        proxy
            .send(
                "POST /start_profile",
                &[("authorization", "Bearer root-key")],
                ""
            )
            .await
            .status,
        200
    );
}

#[tokio::test]
async fn kernel_notices_a_host_that_vanishes_long_before_the_idle_deadline() {
    if !has_programs(&["nft"]) {
        return;
    }
    let Some(cgroup) = privileged() else { return };
    let site = Site::build(&cgroup, "--step-ms 100", "--stream-idle-timeout-secs 3600").await;
    let _inside = site.clients.enter();
    let (cluster, body) = (&site.cluster, request_body(Api::Chat, "a", 1_000_000, true));
    let stream = cluster.proxy.post("/v1/chat/completions", &body).await;
    let victim = cluster
        .decode
        .iter()
        .find(|sim| sim.observed().running.get() == 1)
        .unwrap();
    let host = victim.config.host;
    site.lose(&format!("ip daddr {host}"));
    site.workers.run(&format!("nft 'add chain inet loss out {{ type filter hook output priority 0; }}; add rule inet loss out ip saddr {host} drop'"));

    let vanished = std::time::Instant::now();
    until_state(&cluster.proxy, victim, "down").await;
    let ejected = vanished.elapsed();
    let Ending::Error(event) = stream.generated().await.ending else {
        panic!("the stream looks finished")
    };
    assert!(
        event["error"]["message"]
            .as_str()
            .unwrap()
            .contains("stopped answering on the network"),
        "{event}"
    );
    println!(
        "taken out after {ejected:?}; its stream ended after {:?}",
        vanished.elapsed()
    );
    cluster.assert_serves(Api::Chat, true).await;
}
