//! Takeovers by a process that is not ready, or not yet.

use crate::{
    cluster::takeover::{offer_from, probe, successor},
    support::*,
};

const WAITING: &str = "waiting to be ready";

async fn plain_cluster() -> Cluster {
    let layout = Layout(vec![worker(Role::Regular, Mode::NixlPull, "")]);
    Cluster::launch(binary(), layout, "").await.ready().await
}

/// Starts a successor whose only worker is not running, and returns once the successor waits.
async fn waiting_successor(old: &Proxy) -> (Proxy, SimConfig) {
    let absent = worker(Role::Regular, Mode::NixlPull, "");
    let flags = format!(
        "--takeover --takeover-wait-secs 20 --worker-urls http://{}",
        absent.address()
    );
    let new = Proxy::spawn(binary(), old.ports, &flags);
    new.process.logs(WAITING).await;
    (new, absent)
}

#[tokio::test]
async fn a_successor_takes_the_ports_only_once_it_is_ready() {
    let mut cluster = plain_cluster().await;
    let (mut stopped, _) = waiting_successor(&cluster.proxy).await;
    stopped.process.signal(Signal::TERM);
    assert!(stopped.process.exit().await.success());

    let (new, absent) = waiting_successor(&cluster.proxy).await;
    for _ in 0..20 {
        cluster.assert_serves(Api::Chat, true).await;
    }
    assert!(!cluster.proxy.process.log().contains("draining"));
    let late = Sim::start(absent).unwrap();
    assert!(cluster.proxy.process.exit().await.success());
    cluster.proxy = new;
    cluster.assert_serves(Api::Chat, true).await;
    assert_eq!(legs(&late).len(), 1);
}

#[tokio::test]
async fn a_waiting_successor_takes_the_ports_when_its_predecessor_dies() {
    let cluster = plain_cluster().await;
    let (new, _) = waiting_successor(&cluster.proxy).await;
    cluster.proxy.process.signal(Signal::KILL);
    new.process.logs("serves on").await;
    assert_eq!(new.get("/readiness").await.status, 503);
}

#[tokio::test]
async fn inherited_health_does_not_hide_probes_that_fail_with_the_new_flags() {
    let cluster = cluster(
        Mode::Read,
        &["--api-key a"],
        &["--api-key a"],
        "--api-key a",
    )
    .await;
    assert_eq!(offer_from(&cluster.proxy)["ready"], true);
    let flags = "--takeover --takeover-wait-secs 0.5 --api-key b";
    let mut new = Proxy::spawn(binary(), cluster.proxy.ports, flags).process;
    assert_eq!(new.exit().await.code(), Some(1));
    assert!(new.log().contains("did not become ready"), "{}", new.log());
    cluster.assert_serves(Api::Chat, true).await;
    assert!(!cluster.proxy.process.log().contains("draining"));
}

#[tokio::test]
async fn a_replaced_process_reports_its_successors_readiness() {
    let [old, new] = [(); 2].map(|()| format!("pod-{}", fastrand::u64(..)));
    let cluster = pair(Mode::Read, &format!("--linger --instance {old}")).await;
    let flags = format!(
        "--takeover-wait-secs 0 --instance {new} --worker-urls http://127.0.0.1:{}",
        free_ports(1)
    );
    let unready = successor(binary(), cluster.proxy.ports, &flags).await;
    cluster.proxy.process.logs("draining").await;
    eventually("the old one is not ready", async || {
        !probe(&old, "readiness")
    })
    .await;
    assert!(probe(&old, "liveness"));
    assert_eq!(offer_from(&unready)["ready"], false);

    drop(unready);
    cluster.proxy.process.logs("serves again").await;
    eventually("the old one is ready", async || probe(&old, "readiness")).await;
}
