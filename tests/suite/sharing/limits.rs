//! Every limit refuses quickly, and the proxy serves on.

use std::{process::Command, time::Duration};

use crate::support::*;

fn head(length: usize) -> String {
    format!("{COMPLETIONS} HTTP/1.1\r\ncontent-length: {length}\r\n\r\n")
}

async fn refusal(proxy: &Proxy, request: impl AsRef<[u8]>, status: u16) -> String {
    let response = until_closed(raw(proxy.ports.clients, request).await).await;
    assert!(
        response.starts_with(&format!("HTTP/1.1 {status}")),
        "{response}"
    );
    response
}

#[tokio::test]
async fn an_oversized_body_is_refused_from_its_length_or_as_it_grows() {
    let cluster = pair(Mode::Read, "--max-payload-size 1000").await;
    assert!(
        refusal(&cluster.proxy, head(1001), 413)
            .await
            .contains("--max-payload-size")
    );
    refusal(&cluster.proxy, head(2 << 20) + &" ".repeat(2 << 20), 413).await;
    let chunks = format!("1f4\r\n{}\r\n", " ".repeat(500)).repeat(3);
    refusal(
        &cluster.proxy,
        format!("{COMPLETIONS} HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n{chunks}"),
        413,
    )
    .await;
    let at_the_limit = format!("{:1000}", r#"{"prompt":"a"}"#);
    cluster
        .proxy
        .send(COMPLETIONS, &[], at_the_limit)
        .await
        .generated()
        .await;
}

#[tokio::test]
async fn bodies_share_one_budget_and_give_it_back_at_the_first_token() {
    let cluster = cluster(
        Mode::Read,
        &[""],
        &["--step-ms 600000"],
        "--max-buffered-bytes 10000",
    )
    .await;
    let upload = raw(cluster.proxy.ports.clients, head(9000) + &" ".repeat(8000)).await;
    cluster
        .proxy
        .until_metric("pdproxy_buffered_bytes", 8000.0)
        .await;
    assert!(
        refusal(&cluster.proxy, head(3000), 503)
            .await
            .contains("--max-buffered-bytes")
    );
    drop(upload);
    cluster.until_settled().await;

    let body = request_body(Api::Completions, &"x".repeat(9000), 5, true);
    let _open = cluster.proxy.post("/v1/completions", &body).await;
    cluster
        .proxy
        .until_metric("pdproxy_buffered_bytes", 0.0)
        .await;
    assert_eq!(
        cluster.proxy.post("/v1/completions", &body).await.status,
        200
    );
}

#[tokio::test]
async fn a_head_is_bounded_in_size_and_time_and_an_upload_in_its_pauses() {
    let cluster = pair(Mode::Read, "--client-timeout-secs 0.5").await;
    let proxy = &cluster.proxy;
    refusal(
        proxy,
        format!("GET /health HTTP/1.1\r\nx: {}\r\n\r\n", "a".repeat(70_000)),
        431,
    )
    .await;
    refusal(proxy, "\x16\x03\x01 not HTTP\r\n\r\n", 400).await;
    assert!(
        refusal(proxy, head(100) + "{", 408)
            .await
            .contains("stopped arriving")
    );

    let mut kept_alive = proxy.connect().await;
    kept_alive
        .send("GET /health", &[], "")
        .await
        .unwrap()
        .text()
        .await;
    for unfinished in ["", "GET /health HTTP/1.1\r\nx: "] {
        assert_eq!(
            until_closed(raw(proxy.ports.clients, unfinished).await).await,
            ""
        );
    }
    // Waiting between requests is not held to that limit.
    assert_eq!(
        kept_alive
            .send("GET /health", &[], "")
            .await
            .unwrap()
            .status,
        200
    );
}

#[tokio::test]
async fn requests_over_the_concurrency_limit_queue_and_then_get_429() {
    let cluster = cluster(
        Mode::Read,
        &[""],
        &["--step-ms 600000"],
        "--max-concurrent-requests 1 --queue-size 1",
    )
    .await;
    let running = cluster.complete(true).await;
    let leaves = begin(&cluster.proxy, 5, true).await;
    cluster
        .proxy
        .until_metric("pdproxy_queued_requests", 1.0)
        .await;
    let refused = cluster.complete(true).await;
    assert_eq!(refused.header("retry-after"), Some("1"));
    assert!(refused.error(429).await.contains("queue is full"));
    assert_eq!(cluster.proxy.get("/health").await.status, 200);

    drop(leaves);
    cluster
        .proxy
        .until_metric("pdproxy_queued_requests", 0.0)
        .await;
    let make_room = async {
        cluster
            .proxy
            .until_metric("pdproxy_queued_requests", 1.0)
            .await;
        drop(running);
    };
    assert_eq!(
        tokio::join!(cluster.complete(true), make_room).0.status,
        200
    );
    assert_eq!(leg_count(&cluster.prefill), 2);
}

#[tokio::test]
async fn the_wait_in_the_queue_is_bounded() {
    let cluster = cluster(
        Mode::Read,
        &[""],
        &["--step-ms 600000"],
        "--max-concurrent-requests 1 --queue-timeout-secs 0.2",
    )
    .await;
    let _running = cluster.complete(true).await;
    assert!(
        cluster
            .complete(true)
            .await
            .error(429)
            .await
            .contains("--queue-timeout-secs")
    );
}

#[tokio::test]
async fn requests_over_the_rate_get_429() {
    let cluster = pair(Mode::Read, "--rate-limit-tokens-per-second 1").await;
    assert_eq!(cluster.complete(false).await.status, 200);
    eventually("one is refused", async || {
        cluster.complete(false).await.status == 429
    })
    .await;
    eventually("one is admitted again", async || {
        cluster.complete(false).await.status == 200
    })
    .await;
}

#[tokio::test]
async fn the_file_limit_is_raised_and_running_out_is_survived() {
    let mut limited = Command::new("sh");
    limited.args([
        "-c",
        r#"ulimit -S -n 40 && ulimit -H -n 100 && exec "$0" --ebpf off --shards 2 "$@""#,
        BINARY,
    ]);
    let cluster = Cluster::launch(limited, Layout::new(Mode::Read, &[""], &[""]), "")
        .await
        .ready()
        .await;
    let mut early = cluster.proxy.connect().await;
    early
        .send("GET /health", &[], "")
        .await
        .unwrap()
        .text()
        .await;

    let mut crowd = Vec::new();
    for _ in 0..120 {
        crowd.push(raw(cluster.proxy.ports.clients, "").await);
    }
    cluster
        .proxy
        .process
        .logs("cannot accept a connection for now")
        .await;
    eventually("all are in use", async || {
        cluster.proxy.process.descriptors() >= 100
    })
    .await;
    let reply = early
        .send(COMPLETIONS, &[], r#"{"prompt":"a"}"#)
        .await
        .unwrap();
    assert!(reply.error(503).await.contains("out of sockets"));

    crowd.clear();
    eventually("they are closed", async || {
        cluster.proxy.process.descriptors() < 50
    })
    .await;
    cluster.assert_serves(Api::Chat, true).await;
    assert_eq!(
        cluster.proxy.metric("pdproxy_worker_failures_total").await,
        0.0
    );
}

#[tokio::test]
async fn a_client_that_leaves_keeps_its_permit_until_its_legs_have_closed() {
    let flags =
        "--max-concurrent-requests 1 --queue-size 0 --first-token-timeout-secs 6 --kv-hold-secs 1";
    let cluster = cluster(Mode::Write, &["--defer-timeout-ms 1000"], &[""], flags).await;
    let proxy = &cluster.proxy;
    cluster.prefill[0].fail_once(Fault::StallBeforeHeaders);
    let client = begin(proxy, 5, true).await;
    until_legs(&cluster.prefill[0], 1).await;
    drop(client);
    proxy
        .until_metric("pdproxy_requests_total outcome=aborted", 1.0)
        .await;
    cluster.complete(true).await.error(429).await;
    cluster.until_settled().await;
    cluster.assert_serves(Api::Completions, true).await;
}

#[tokio::test]
async fn unfinished_uploads_hold_no_permit_and_have_a_bound_of_their_own() {
    let cluster = pair(
        Mode::Read,
        "--max-concurrent-requests 1 --queue-size 0 --client-timeout-secs 600",
    )
    .await;
    let (proxy, mut uploads) = (&cluster.proxy, Vec::new());
    for _ in 0..1023 {
        uploads.push(raw(proxy.ports.clients, head(100) + "{").await);
    }
    proxy.until_metric("pdproxy_buffered_bytes", 1023.0).await;
    cluster.assert_serves(Api::Completions, true).await;

    uploads.push(raw(proxy.ports.clients, head(100) + "{").await);
    proxy.until_metric("pdproxy_buffered_bytes", 1024.0).await;
    assert!(
        refusal(proxy, head(100) + "{", 429)
            .await
            .contains("still arriving")
    );
}

#[tokio::test]
async fn an_upload_that_trickles_is_refused_and_a_slow_but_steady_one_is_not() {
    let cluster = pair(Mode::Read, "--client-timeout-secs 1").await;
    let upload = async |bytes_per_step: usize| {
        let body = r#"{"prompt":"a"}"#.to_owned() + &" ".repeat(40 * bytes_per_step);
        let mut client = raw(cluster.proxy.ports.clients, head(body.len())).await;
        let (mut reader, mut writer) = client.split();
        let send = async {
            let mut pace = tokio::time::interval(Duration::from_millis(100));
            for part in body.as_bytes().chunks(bytes_per_step) {
                pace.tick().await;
                let _ = writer.write_all(part).await;
            }
        };
        let mut response = [0; 1024];
        let length = tokio::join!(send, reader.read(&mut response)).1.unwrap();
        String::from_utf8_lossy(&response[..length]).into_owned()
    };
    let (trickle, steady) = tokio::join!(upload(1), upload(4096));
    assert!(
        trickle.starts_with("HTTP/1.1 408") && trickle.contains("bytes a second"),
        "{trickle}"
    );
    assert!(steady.starts_with("HTTP/1.1 200"), "{steady}");
}
