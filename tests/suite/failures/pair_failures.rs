//! Transfers that fail by the fault of either worker.

use crate::support::*;

/// The proxy is kept from knowing why transfers from the first prefill worker fail. While only one
/// pair has failed, either worker could be the cause, so the threshold is too high to reach by chance.
const UNAWARE: &str = "--allow-stale-pairs --cb-timeout-duration-secs 3600 --cb-failure-threshold 12 --policy random --health-check-timeout-secs 2";

async fn serve(cluster: &Cluster, requests: usize) {
    for _ in 0..requests {
        cluster.assert_serves(Api::Completions, true).await;
    }
}

async fn break_first_prefill(cluster: &mut Cluster) {
    serve(cluster, 80).await;
    cluster.prefill[0].restart().unwrap();
    cluster
        .proxy
        .until_metric("pdproxy_worker_restarts_total", 1.0)
        .await;
    cluster.until_all_serve().await;
}

#[tokio::test]
async fn a_retry_changes_both_workers_and_a_prefill_that_fails_every_decode_is_ejected() {
    let mut cluster = cluster(Mode::Read, &["", ""], &["", "", ""], UNAWARE).await;
    break_first_prefill(&mut cluster).await;
    eventually("it is ejected", async || {
        serve(&cluster, 5).await;
        entry_of(&cluster.proxy, &cluster.prefill[0]).await["state"] == "ejected"
    })
    .await;
    assert_eq!(
        cluster
            .proxy
            .metric("pdproxy_worker_ejections_total role=decode")
            .await,
        0.0
    );
    let pairs = format!(
        "pdproxy_pair_failures_total prefill={}",
        cluster.prefill[0].config.address()
    );
    assert!(cluster.proxy.metric(&pairs).await >= 3.0);
}

#[tokio::test]
async fn a_pair_that_fails_is_avoided_while_both_workers_serve_with_others() {
    let mut cluster = cluster(Mode::Read, &["", ""], &["", ""], UNAWARE).await;
    break_first_prefill(&mut cluster).await;
    cluster.decode[1].restart().unwrap();
    cluster
        .proxy
        .until_metric("pdproxy_worker_restarts_total", 2.0)
        .await;
    cluster.until_all_serve().await;
    eventually("the pair has failed often enough", async || {
        serve(&cluster, 5).await;
        cluster.decode[0].observed().stale_transfers.get() >= 12
    })
    .await;
    serve(&cluster, 200).await;
    assert_eq!(cluster.decode[0].observed().stale_transfers.get(), 12);
    assert_eq!(
        cluster.proxy.metric("pdproxy_pair_failures_total").await,
        12.0
    );
    assert_eq!(
        cluster.proxy.metric("pdproxy_worker_ejections_total").await,
        0.0
    );
}
