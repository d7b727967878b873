//! With serial legs, the connection to decode is made while prefill runs.

use crate::support::*;

#[tokio::test]
async fn decode_is_connected_but_gets_nothing_until_prefill_has_answered() {
    let cluster = cluster(Mode::NixlPull, &["--prefill-ms 600000"], &[""], "").await;
    let connections = &cluster.decode[0].observed().connections;
    let before = connections.get();
    let mut clients = Vec::new();
    for _ in 0..16 {
        clients.push(begin(&cluster.proxy, 5, true).await);
    }
    until_legs(&cluster.prefill[0], 16).await;
    eventually("each request has connected to decode", async || {
        connections.get() >= before + 16
    })
    .await;
    assert_eq!(leg_count(&cluster.decode), 0);
}

#[tokio::test]
async fn a_prefill_that_outlasts_decodes_keep_alive_needs_no_retry() {
    let (decode, flags) = ("--closes-unused", "--disable-retries");
    let cluster = cluster(Mode::NixlPull, &["--prefill-ms 6000"], &[decode], flags).await;
    cluster.assert_serves(Api::Completions, true).await;
    assert_eq!(leg_count(&cluster.prefill), 1);
}
