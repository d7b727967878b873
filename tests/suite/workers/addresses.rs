//! A proxy with several client addresses, and takeovers that change them.

use std::net::SocketAddr;

use pdproxy_testkit::upgrade::Tally;

use crate::{
    cluster::takeover::{cluster_for_load, successor},
    support::*,
};

fn free_address() -> SocketAddr {
    Ports::free().clients
}

async fn get(address: SocketAddr, path: &str) -> Option<Reply> {
    let mut client = Client::connect(address).await.ok()?;
    client.send(&format!("GET {path}"), &[], "").await.ok()
}

#[tokio::test]
async fn extra_addresses_serve_clients_and_scrapes_and_must_be_free() {
    let (clients, metrics) = (free_address(), free_address());
    let flags = format!("--also-listen {clients} --prometheus-also-listen {metrics}");
    let _cluster = pair(Mode::Read, &flags).await;
    assert_eq!(get(clients, "/readiness").await.unwrap().status, 200);
    let scrape = get(metrics, "/metrics").await.unwrap().text().await;
    assert_eq!(Metrics(scrape).sum("pdproxy_worker_healthy"), 2.0);

    let too_many = format!("--also-listen {clients} ").repeat(9);
    for (flags, complaint) in [
        (flags, format!("on {clients}: port in use")),
        (too_many, "at most 8 addresses".to_owned()),
    ] {
        let mut other = Proxy::spawn(binary(), Ports::free(), &flags).process;
        assert!(!other.exit().await.success());
        assert!(other.log().contains(&complaint), "{}", other.log());
    }
}

/// The chart adds loopback, whatever `--host` its `extraArgs` give.
#[tokio::test]
async fn an_extra_address_that_the_main_one_covers_is_no_conflict() {
    if privileged().is_none() {
        return;
    }
    let host = netns::Netns::create();
    let _inside = host.enter();
    for main in ["127.0.0.1", "0.0.0.0"] {
        let ports = Ports::free();
        let flags = format!("--host {main} --also-listen {}", ports.clients);
        let proxy = Proxy::spawn(binary(), ports, &flags).started().await;
        assert_eq!(proxy.get("/liveness").await.status, 200);
    }
}

#[tokio::test]
async fn kernel_takeovers_that_swap_the_main_and_the_extra_address_under_load_lose_nothing() {
    let Some(cgroup) = privileged() else { return };
    let mut cluster = cluster_for_load(&cgroup).await;
    let (loaded, other) = (cluster.proxy.ports.clients, free_address());
    let tally = Tally::default();
    let changes = async {
        let mut replaced = Vec::new();
        for (clients, extra) in [(other, loaded), (other, loaded), (loaded, other)] {
            tally.more_served().await;
            let ports = Ports {
                clients,
                ..cluster.proxy.ports
            };
            let flags = format!("--ebpf require --also-listen {extra}");
            let next = successor(cgroup.command(BINARY), ports, &flags).await;
            replaced.push(std::mem::replace(&mut cluster.proxy, next));
        }
        for mut old in replaced {
            assert!(old.process.exit().await.success());
            assert!(!old.process.log().contains("serves again"));
        }
    };
    tally.during(loaded, changes).await;
    assert_eq!(tally.lost(), [0; 4], "{tally:?}");
}

#[tokio::test]
async fn a_lingering_predecessor_serves_an_address_that_its_successor_lacks_until_sigterm() {
    let dropped = free_address();
    let mut cluster = pair(Mode::Read, &format!("--linger --also-listen {dropped}")).await;
    let new = successor(binary(), cluster.proxy.ports, "").await;
    eventually("the shared address is the successor's alone", async || {
        for _ in 0..30 {
            let reply = get(new.ports.clients, "/health").await;
            if reply.is_none_or(|reply| reply.header("connection").is_some()) {
                return false;
            }
        }
        true
    })
    .await;
    assert_eq!(get(dropped, "/health").await.unwrap().status, 200);

    cluster.proxy.process.signal(Signal::TERM);
    assert!(cluster.proxy.process.exit().await.success());
    // Neither the address nor its takeover socket is still held.
    let ports = Ports {
        clients: dropped,
        ..Ports::free()
    };
    Proxy::spawn(binary(), ports, "").started().await;
}
