//! Workers that are known by name, and peers that fall silent. A test that looks up a name gives
//! the proxy a hosts file of its own, in a network namespace from which no resolver can be reached.

use std::{fs, process::Command};

use crate::support::{netns::Netns, *};

/// A proxy in front of one plain worker on 127.0.0.1, which it knows only by name.
struct Named {
    cluster: Cluster,
    etc: tempfile::TempDir,
}

impl Named {
    /// Call this inside a network namespace.
    async fn start(name: &str, hosts: &str, flags: &str) -> Self {
        let etc = tempfile::tempdir().unwrap();
        fs::write(etc.path().join("hosts"), hosts).unwrap();
        fs::write(etc.path().join("nsswitch.conf"), "hosts: files\n").unwrap();
        fs::write(etc.path().join("host.conf"), "multi on\n").unwrap();
        let mut command = Command::new("unshare");
        command
            .args([
                "--mount",
                "sh",
                "-ec",
                r#"mount --bind "$0" /etc; exec "$@""#,
            ])
            .arg(etc.path())
            .args([BINARY, "--ebpf", "off", "--shards", "1"]);

        let sim = Sim::start(worker(Role::Regular, Mode::NixlPull, "")).unwrap();
        let flags = format!("--worker-urls http://{name}:{} {flags}", sim.config.port);
        let cluster = Cluster {
            proxy: Proxy::spawn(command, Ports::free(), &flags).started().await,
            prefill: Vec::new(),
            decode: vec![sim],
        };
        let cluster = cluster.ready().await;
        Self { cluster, etc }
    }
}

#[tokio::test]
async fn a_dead_worker_goes_down_although_its_name_has_an_unusable_address() {
    let Some(_cgroup) = privileged() else { return };
    let host = Netns::create();
    host.run("echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6");
    let _inside = host.enter();
    let mut named = Named::start("worker", "127.0.0.1 worker\n::1 worker\n", "").await;
    named.cluster.decode[0].kill();
    let proxy = &named.cluster.proxy;
    proxy.until_metric("pdproxy_worker_healthy", 0.0).await;
}

#[tokio::test]
async fn a_worker_is_reached_although_its_first_address_is_silent() {
    if !has_programs(&["nft"]) {
        return;
    }
    let Some(_cgroup) = privileged() else { return };
    let host = Netns::create();
    host.run("nft 'add table ip6 loss; add chain ip6 loss in { type filter hook input priority 0; policy drop; }'");
    let _inside = host.enter();
    let named = Named::start("worker", "::1 worker\n127.0.0.1 worker\n", "").await;
    named.cluster.assert_serves(Api::Chat, true).await;
}

#[tokio::test]
async fn a_name_with_a_final_dot_is_served_while_its_lookups_fail() {
    let Some(_cgroup) = privileged() else { return };
    let host = Netns::create();
    let _inside = host.enter();
    let flags = "--health-check-timeout-secs 30";
    let named = Named::start("worker.test.", "127.0.0.1 worker.test.\n", flags).await;
    fs::write(named.etc.path().join("hosts"), "").unwrap();

    // This route always opens a new connection. Three probes outlast the reuse of a lookup.
    let (proxy, probes) = (
        &named.cluster.proxy,
        &named.cluster.decode[0].observed().health_checks,
    );
    let before = probes.get();
    eventually("it has been probed three times", async || {
        probes.get() >= before + 3
    })
    .await;
    assert_eq!(proxy.send("POST /start_profile", &[], "").await.status, 200);
}

#[tokio::test]
async fn decode_stops_working_for_a_client_whose_host_has_vanished() {
    if !has_programs(&["nft"]) {
        return;
    }
    let Some(_cgroup) = privileged() else { return };
    let [clients, host] = [(); 2].map(|()| Netns::create());
    host.cable(&clients, "front");
    host.run("ip address add 10.77.1.1/24 dev front");
    clients.run("ip address add 10.77.1.2/24 dev front");
    let _inside = host.enter();
    let flags = "--host 0.0.0.0 --client-timeout-secs 3 --health-failure-threshold 1000";
    let cluster = cluster(Mode::Read, &[""], &["--step-ms 200"], flags).await;

    // The stream always has data in flight, and the other connection never has any.
    let mut connections = Vec::new();
    for stream in [true, false] {
        let body = request_body(Api::Completions, "hello", 10_000, stream).to_string();
        let request = format!(
            "{COMPLETIONS} HTTP/1.1\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        let _inside = clients.enter();
        connections.push(
            raw(
                ([10, 77, 1, 1], cluster.proxy.ports.clients.port()).into(),
                request,
            )
            .await,
        );
    }
    let running = &cluster.decode[0].observed().running;
    eventually("decode runs both", async || running.get() == 2).await;
    clients.run("nft 'add table ip loss; add chain ip loss in { type filter hook input priority 0; policy drop; }'");
    cluster.until_settled().await;
}

#[tokio::test]
async fn a_worker_that_is_slow_to_read_a_large_body_has_not_vanished() {
    let flags = "--disable-retries --health-failure-threshold 1000";
    let cluster = cluster(Mode::Read, &["--fault slow-to-read"], &[""], flags).await;
    // The first body fits in the proxy's send buffer, and the second does not.
    let complete = async |padding: usize| {
        let mut body = request_body(Api::Completions, "hello", 5, false);
        body["padding"] = "x".repeat(padding).into();
        let reply = cluster.proxy.post("/v1/completions", &body).await;
        let status = reply.status;
        assert_eq!(status, 200, "{}", reply.text().await);
    };
    tokio::join!(complete(1 << 20), complete(8 << 20));
}
