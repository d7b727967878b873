//! Nothing waits for a client to read, and what is held for one is bounded.

use std::time::Duration;

use crate::support::*;

/// The simulator answers no probe while it makes a huge answer.
const PATIENT: &str = "--health-check-timeout-secs 60";

async fn ask(client: &mut Client, stream: bool) -> Reply {
    let body = request_body(Api::Completions, "hello", 5, stream).to_string();
    client.send(COMPLETIONS, &[], body).await.unwrap()
}

#[tokio::test]
async fn attempts_go_on_after_an_early_head_although_the_client_has_no_window() {
    let cluster = cluster(
        Mode::Read,
        &["--prefill-ms 1500"],
        &[""],
        "--sse-keep-alive-secs 1 --client-timeout-secs 600",
    )
    .await;
    let mut client = Client::connect_http2(cluster.proxy.ports.clients, 0)
        .await
        .unwrap();
    let _unread = ask(&mut client, true).await;
    until_legs(&cluster.decode[0], 1).await;
}

#[tokio::test]
async fn an_http2_client_that_reads_slowly_is_not_reset() {
    let cluster = pair(
        Mode::NixlPull,
        &format!("{PATIENT} --client-timeout-secs 3"),
    )
    .await;
    cluster.decode[0].fail_once(Fault::Flood);
    let mut client = Client::connect_http2(cluster.proxy.ports.clients, 8 << 10)
        .await
        .unwrap();
    let (mut reply, mut read) = (ask(&mut client, false).await, 0);
    // At this pace, 64 KiB take longer than the timeout.
    while read < 96 << 10 {
        let length = reply.chunk().await.unwrap().unwrap().len();
        tokio::time::sleep(Duration::from_secs(1) * length as u32 / (16 << 10)).await;
        read += length;
    }
}

#[tokio::test]
async fn answers_that_are_held_for_slow_clients_count_as_memory() {
    let cluster = pair(
        Mode::NixlPull,
        &format!("{PATIENT} --max-buffered-bytes 40000000 --client-timeout-secs 600"),
    )
    .await;
    let mut replies = Vec::new();
    for _ in 0..3 {
        cluster.decode[0].fail_once(Fault::Flood);
        replies.push(ask(&mut cluster.proxy.connect().await, false).await);
    }
    let held = cluster.proxy.metric("pdproxy_buffered_bytes").await;
    assert!((32e6..=40e6).contains(&held), "{held}");
    assert!(
        replies
            .pop()
            .unwrap()
            .error(503)
            .await
            .contains("--max-buffered-bytes")
    );
    drop(replies);
    cluster.until_settled().await;
}
