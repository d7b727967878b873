//! Workers on which clients give up before any deadline has passed.

use std::time::Duration;

use tokio::time::timeout;

use crate::support::*;

/// Returns whether the client got its answer before it gave up.
async fn impatient_request(cluster: &Cluster) -> bool {
    let request = async { cluster.complete(true).await.text().await };
    timeout(Duration::from_millis(400), request).await.is_ok()
}

#[tokio::test]
async fn a_worker_is_ejected_if_clients_give_up_on_it_while_its_peers_answer() {
    for is_prefill in [true, false] {
        let cluster = cluster(
            Mode::NixlPull,
            &["", ""],
            &["", ""],
            "--cb-timeout-duration-secs 3600",
        )
        .await;
        let hung = if is_prefill {
            &cluster.prefill[0]
        } else {
            &cluster.decode[0]
        };
        hung.fail(Fault::Hung).await;
        eventually("it is ejected", async || {
            impatient_request(&cluster).await;
            entry_of(&cluster.proxy, hung).await["state"] == "ejected"
        })
        .await;
        let metrics = cluster.proxy.metrics().await;
        assert_eq!(metrics.sum("pdproxy_worker_state cause=abandoned"), 1.0);
        cluster.assert_serves(Api::Chat, true).await;
        cluster.assert_serves(Api::Chat, true).await;
    }
}

#[tokio::test]
async fn nobody_is_ejected_if_clients_give_up_on_every_worker() {
    let cluster = cluster(Mode::NixlPull, &[""], &["--queue-ms 60000"; 2], "").await;
    for _ in 0..12 {
        assert!(!impatient_request(&cluster).await);
    }
    assert_eq!(
        cluster.proxy.metric("pdproxy_worker_ejections_total").await,
        0.0
    );
}

#[tokio::test]
async fn the_blocks_of_a_client_that_gave_up_on_a_lost_write_are_freed_even_during_a_drain() {
    let mut cluster = pair(Mode::Write, "--allow-stale-pairs --kv-hold-secs 1").await;
    cluster.assert_serves(Api::Completions, true).await;
    cluster.decode[0].restart().unwrap();
    cluster
        .proxy
        .until_metric("pdproxy_worker_restarts_total", 1.0)
        .await;
    cluster.until_all_serve().await;

    let client = begin(&cluster.proxy, 5, true).await;
    let (prefill, decode) = (cluster.prefill[0].observed(), cluster.decode[0].observed());
    eventually("the write is lost", async || {
        prefill.stale_transfers.get() == 1
    })
    .await;
    assert!(decode.blocks_used.get() > 0);
    drop(client);
    cluster.proxy.process.signal(Signal::TERM);
    assert!(cluster.proxy.process.exit().await.success());
    eventually("decode's blocks are free", async || {
        decode.blocks_used.get() == 0
    })
    .await;
}
