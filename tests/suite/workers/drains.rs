//! Knowing when a drained worker may be stopped.

use crate::{
    cluster::{kubernetes, peers, takeover},
    support::{api_server::ApiServer, *},
};

const QUIET: &str = "--step-ms 20 --disable-log-stats";

pub fn drain(proxy: &Proxy, sim: &Sim, flags: &str) -> Process {
    Process::start(command(&format!(
        "{BINARY} drain {} --proxy {} {flags}",
        sim.config.address(),
        proxy.ports.clients
    )))
}

/// The wait must outlast the stream, which it shows by running out of time while that is open.
async fn assert_waits_for(stream: Reply, proxy: &Proxy, sim: &Sim) {
    let (mut patient, mut impatient) = (
        drain(proxy, sim, "--wait"),
        drain(proxy, sim, "--wait --timeout-secs 4"),
    );
    assert!(!impatient.exit().await.success());
    assert!(
        impatient
            .log()
            .contains("may not be stopped yet: its load is 1"),
        "{}",
        impatient.log()
    );
    assert!(patient.is_running());
    drop(stream);
    assert!(patient.exit().await.success(), "{}", patient.log());
    assert_eq!(sim.observed().running.get(), 0);
}

#[tokio::test]
async fn load_counts_the_streams_of_processes_that_were_replaced_and_told_to_stop() {
    let mut cluster = cluster(Mode::Write, &[""], &[QUIET], "").await;
    let (mut streams, mut replaced) = (Vec::new(), Vec::new());
    for load in 1..=2 {
        streams.push(endless_stream(&cluster.proxy).await);
        let new = takeover::successor(binary(), cluster.proxy.ports, "").await;
        let old = std::mem::replace(&mut cluster.proxy, new);
        old.process.logs("another process has the ports").await;
        old.process.signal(Signal::TERM);
        replaced.push(old);
        eventually("only the successor listens", async || {
            listeners(cluster.proxy.ports.clients) == 2
        })
        .await;
        assert_eq!(
            entry_of(&cluster.proxy, &cluster.decode[0]).await["load"],
            load
        );
    }
    streams.pop();
    until_entry(&cluster.proxy, &cluster.decode[0], "load", 1).await;
    assert_waits_for(streams.remove(0), &cluster.proxy, &cluster.decode[0]).await;
}

/// Each shard has one.
fn listeners(address: std::net::SocketAddr) -> usize {
    let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
    sockets
        .matches(&format!(":{:04X} 00000000:0000 0A", address.port()))
        .count()
}

#[tokio::test]
async fn a_drain_reaches_the_peers_and_waits_for_their_streams() {
    let fleet = peers::Fleet::new("");
    let ((a, b), decode) = (fleet.two_daemons().await, &fleet.decode[0]);
    assert_waits_for(endless_stream(&b).await, &a, decode).await;
    until_state(&b, decode, "drained").await;
    undrain(&b, decode).await;
    until_state(&a, decode, "healthy").await;
}

#[tokio::test]
async fn a_drain_at_any_daemon_waits_for_a_daemon_that_sends_no_hints() {
    let Some(api) = ApiServer::with_chart("--set hints=false").await else {
        return;
    };
    let (a, b, c) = tokio::join!(
        api.daemon("a", Ports::free()),
        api.daemon("b", Ports::free()),
        api.daemon("c", Ports::free())
    );
    let (_prefill, decode) = (
        kubernetes::start(Role::Prefill, &a),
        kubernetes::start(Role::Decode, &a),
    );
    kubernetes::until_healthy(&[&a, &b, &c], 2).await;
    assert_waits_for(endless_stream(&b).await, &c, &decode).await;
    until_state(&b, &decode, "drained").await;
}

#[tokio::test]
async fn a_prefill_worker_may_not_stop_while_decode_has_yet_to_fetch_from_it() {
    let cluster = cluster(Mode::Read, &[""], &["--queue-ms 60000"], "").await;
    let client = begin(&cluster.proxy, 5, true).await;
    until_legs(&cluster.decode[0], 1).await;
    let mut impatient = drain(
        &cluster.proxy,
        &cluster.prefill[0],
        "--wait --timeout-secs 4",
    );
    assert!(!impatient.exit().await.success());
    drop(client);
    assert!(
        drain(&cluster.proxy, &cluster.prefill[0], "--wait")
            .exit()
            .await
            .success()
    );
    assert_eq!(cluster.prefill[0].observed().blocks_used.get(), 0);
}

#[tokio::test]
async fn a_drain_ends_with_the_workers_restart_unless_it_was_made_to_last() {
    for mode in [Mode::Write, Mode::NixlPull] {
        let mut cluster = cluster(mode, &[""], &["", ""], "").await;
        for (index, flags) in [(0, ""), (1, "--until-undrained"), (1, "")] {
            assert!(
                drain(&cluster.proxy, &cluster.decode[index], flags)
                    .exit()
                    .await
                    .success()
            );
            until_state(&cluster.proxy, &cluster.decode[index], "drained").await;
        }
        cluster.decode[1].kill();
        cluster
            .proxy
            .process
            .logs(if mode == Mode::Write {
                "expired"
            } else {
                "is down"
            })
            .await;
        cluster.decode[1].restart_at_new_port().unwrap();
        cluster
            .proxy
            .until_metric("pdproxy_worker_restarts_total", 1.0)
            .await;
        cluster.decode[0].restart_at_new_port().unwrap();
        until_state(&cluster.proxy, &cluster.decode[0], "healthy").await;
        cluster.assert_serves(Api::Chat, true).await;
        assert_eq!(
            entry_of(&cluster.proxy, &cluster.decode[1]).await["state"],
            "drained"
        );

        undrain(&cluster.proxy, &cluster.decode[1]).await;
        cluster.until_all_serve().await;
    }
}

#[tokio::test]
async fn the_command_says_why_it_cannot_drain() {
    let cluster = pair(Mode::Write, "").await;
    let (proxy, nobody) = (cluster.proxy.ports.clients, free_ports(1));
    for (arguments, cause) in [
        (
            format!("127.0.0.1:{nobody} --proxy {proxy} --wait"),
            "not found",
        ),
        (
            format!("127.0.0.1:1 --proxy http://127.0.0.1:{nobody}"),
            "no pdproxy answers",
        ),
    ] {
        let mut process = Process::start(command(&format!("{BINARY} drain {arguments}")));
        assert!(!process.exit().await.success());
        assert!(process.log().contains(cause), "{}", process.log());
    }
    let line = format!("POST {}/drain?until=noon", path_of(&cluster.decode[0]));
    assert_eq!(cluster.proxy.send(&line, &[], "").await.status, 400);
}
