//! Workers that restart, above all MoRI-IO ones that come back at their old handshake port.

use crate::{
    cluster::{kubernetes, takeover},
    support::{api_server::ApiServer, *},
};

const STALE_PEERS: &str = "pdproxy_worker_stale_peers";
const RESTARTS: &str = "pdproxy_worker_restarts_total";
const CURE: &str = "restart it with a new port from `pdproxy worker-config`";

/// The workers whose addresses their peers cache, and those peers.
fn sides(cluster: &mut Cluster) -> [&mut Vec<Sim>; 2] {
    match cluster.prefill[0].config.mode {
        Mode::Read => [&mut cluster.prefill, &mut cluster.decode],
        _ => [&mut cluster.decode, &mut cluster.prefill],
    }
}

async fn serve(cluster: &Cluster, requests: usize) {
    for _ in 0..requests {
        cluster.assert_serves(Api::Completions, true).await;
    }
}

fn stale_transfers(cluster: &Cluster) -> u64 {
    cluster
        .workers()
        .map(|sim| sim.observed().stale_transfers.get())
        .sum()
}

async fn assert_names_the_cure(proxy: &Proxy) {
    let readiness = proxy.get("/readiness").await;
    assert_eq!(readiness.status, 503);
    assert!(
        readiness.json().await["reason"]
            .as_str()
            .unwrap()
            .contains(CURE)
    );
    let body = request_body(Api::Completions, "a", 1, true);
    assert!(
        proxy
            .post("/v1/completions", &body)
            .await
            .error(503)
            .await
            .contains(CURE)
    );
}

#[tokio::test]
async fn a_stale_pair_is_kept_apart_until_either_cure() {
    for mode in MODES {
        let mut cluster = pair(mode, "").await;
        for cures_by_new_port in [true, false] {
            serve(&cluster, 1).await;
            sides(&mut cluster)[0][0].restart().unwrap();
            cluster.proxy.until_metric(STALE_PEERS, 1.0).await;
            cluster.until_all_serve().await;
            assert_names_the_cure(&cluster.proxy).await;
            assert!(
                json!(workers(&cluster.proxy).await)
                    .to_string()
                    .contains(CURE)
            );

            let [cached, caching] = sides(&mut cluster);
            match cures_by_new_port {
                true => cached[0].restart_at_new_port().unwrap(),
                false => caching[0].restart().unwrap(),
            }
            cluster.proxy.until_status("/readiness", 200).await;
        }
        serve(&cluster, 1).await;
        assert_eq!(
            (
                stale_transfers(&cluster),
                cluster.proxy.metric(RESTARTS).await
            ),
            (0, 4.0)
        );
    }
}

#[tokio::test]
async fn a_restart_in_the_other_direction_or_before_any_transfer_parts_nobody() {
    for mode in MODES {
        let mut cluster = pair(mode, "--load-check-interval-secs 0.1 --policy least_loaded").await;
        for (side, restarts) in [(0, 1.0), (1, 2.0)] {
            sides(&mut cluster)[side][0].restart().unwrap();
            cluster.proxy.until_metric(RESTARTS, restarts).await;
            cluster.until_all_serve().await;
            serve(&cluster, 1).await;
        }
    }
}

#[tokio::test]
async fn the_other_pairs_go_on_serving_and_a_new_peer_can_use_the_restarted_worker() {
    for mode in MODES {
        let mut cluster = cluster(mode, &["", ""], &["", ""], "--policy random").await;
        serve(&cluster, 40).await;
        sides(&mut cluster)[0][0].restart().unwrap();
        cluster.proxy.until_metric(STALE_PEERS, 2.0).await;
        cluster.until_all_serve().await;
        let before = legs(&sides(&mut cluster)[0][0]).len();
        serve(&cluster, 20).await;
        assert_eq!(legs(&sides(&mut cluster)[0][0]).len(), before);
        let readiness = cluster.proxy.get("/readiness").await.json().await;
        assert!(readiness["warnings"][0].as_str().unwrap().contains(CURE));

        sides(&mut cluster)[1][0].restart().unwrap();
        cluster.proxy.until_metric(STALE_PEERS, 1.0).await;
        cluster.until_all_serve().await;
        serve(&cluster, 60).await;
        assert!(legs(&sides(&mut cluster)[0][0]).len() > before);
        assert_eq!(stale_transfers(&cluster), 0);
    }
}

#[tokio::test]
async fn a_restart_is_remembered_through_expiry_and_takeovers_even_without_a_start_time() {
    let mut cluster = cluster(
        Mode::Read,
        &["--no-start-time --disable-log-stats"],
        &[""],
        "",
    )
    .await;
    serve(&cluster, 1).await;
    cluster.prefill[0].kill();
    cluster.proxy.process.logs("expired").await;
    for is_back in [false, true] {
        let new = takeover::successor(binary(), cluster.proxy.ports, "").await;
        std::mem::replace(&mut cluster.proxy, new)
            .process
            .exit()
            .await;
        if !is_back {
            cluster.prefill[0].restart().unwrap();
        }
        cluster.proxy.until_metric(STALE_PEERS, 1.0).await;
        cluster.until_all_serve().await;
        assert_names_the_cure(&cluster.proxy).await;
    }
}

#[tokio::test]
async fn a_failed_transfer_reveals_a_restart_although_nothing_else_is_read() {
    let flags = "--load-check-interval-secs 0 --health-check-interval-secs 3600";
    let mut cluster = pair(Mode::Read, flags).await;
    serve(&cluster, 1).await;
    cluster.prefill[0].restart().unwrap();
    assert!(cluster.complete(true).await.status >= 502);
    cluster.proxy.until_metric(STALE_PEERS, 1.0).await;
    assert!(stale_transfers(&cluster) > 0);
}

#[tokio::test]
async fn stale_pairs_can_be_allowed() {
    let mut cluster = pair(Mode::Read, "--allow-stale-pairs").await;
    serve(&cluster, 1).await;
    cluster.prefill[0].restart().unwrap();
    cluster.proxy.until_metric(RESTARTS, 1.0).await;
    cluster.until_all_serve().await;
    cluster.complete(true).await.error(502).await;
}

#[tokio::test]
async fn every_daemon_knows_of_a_stale_pair_and_so_does_one_that_has_crashed() {
    let Some(api) = ApiServer::with_chart("").await else {
        return;
    };
    let (a, mut b) = tokio::join!(
        api.daemon("a", Ports::free()),
        api.daemon("b", Ports::free())
    );
    let (_prefill, mut decode) = (
        kubernetes::start(Role::Prefill, &a),
        kubernetes::start(Role::Decode, &b),
    );
    kubernetes::until_healthy(&[&a, &b], 2).await;
    kubernetes::assert_serves(&a).await;
    eventually("the Leases say that both workers were used", async || {
        api.get("leases")
            .await
            .to_string()
            .matches(r#"first_used\":1"#)
            .count()
            == 2
    })
    .await;

    // Decode restarts while its daemon is dead, and no other daemon probes it yet.
    b.process.signal(Signal::KILL);
    b.process.exit().await;
    decode.restart().unwrap();
    let b = api.daemon("b", b.ports).await;
    for daemon in [&a, &b] {
        daemon.until_metric(STALE_PEERS, 1.0).await;
        kubernetes::until_healthy(&[daemon], 2).await;
        assert_names_the_cure(daemon).await;
    }
    decode.restart_at_new_port().unwrap();
    a.until_status("/readiness", 200).await;
    kubernetes::assert_serves(&a).await;
}
