//! Relaying events, and ending streams that break.

use crate::support::*;

#[tokio::test]
async fn an_event_leaves_before_the_next_exists() {
    let cluster = cluster(Mode::Write, &[""], &["--step-ms 600000"], "").await;
    let chunk = cluster.complete(true).await.chunk().await.unwrap().unwrap();
    assert_eq!(
        Generated::parse(std::str::from_utf8(&chunk).unwrap(), true)
            .parts
            .len(),
        1
    );
    assert_eq!(cluster.decode[0].observed().tokens_generated.get(), 1);
}

#[tokio::test]
async fn gaps_are_counted_for_every_event_after_the_first_output() {
    let cluster = cluster(Mode::Read, &[""], &["--step-ms 40"], "").await;
    let mut reply = cluster.complete(true).await;
    let first = reply.chunk().await.unwrap().unwrap();
    let events_held = first.windows(2).filter(|bytes| bytes == b"\n\n").count();
    reply.text().await;
    let counted = cluster
        .proxy
        .metric("pdproxy_event_gap_seconds_count")
        .await;
    // Five tokens and the last word. Events that came with the first have no gap.
    assert!(
        ((6 - events_held) as f64..=5.0).contains(&counted),
        "{counted}"
    );
    assert!(cluster.proxy.metric("pdproxy_event_gap_seconds_sum").await > 0.0);
}

#[tokio::test]
async fn a_client_that_stops_reading_holds_the_worker_back_and_is_dropped() {
    let cluster = pair(Mode::Read, "--client-timeout-secs 1").await;
    let _unread = begin(&cluster.proxy, 10_000_000, true).await;
    cluster
        .proxy
        .until_metric("pdproxy_requests_total outcome=aborted", 1.0)
        .await;
    cluster.until_settled().await;
    // Socket buffers hold some megabytes. Without back-pressure this would be gigabytes.
    assert!(cluster.decode[0].observed().bytes_sent.get() < 100 << 20);
}

fn error_in(generated: &Generated) -> &Value {
    match &generated.ending {
        Ending::Error(event) => event,
        ending => panic!("the stream ended as {ending:?}"),
    }
}

#[tokio::test]
async fn a_broken_stream_ends_at_an_event_boundary_with_the_apis_own_error() {
    let cluster = cluster(
        Mode::Read,
        &[""],
        &["--step-ms 5"],
        "--stream-idle-timeout-secs 2",
    )
    .await;
    let cases = Api::ALL.into_iter().flat_map(|api| {
        [
            (api, Fault::CutMidEvent, "closed"),
            (api, Fault::EndEarly, "closed"),
        ]
    });
    let others = [
        (
            Api::Chat,
            Fault::StallMidStream,
            "--stream-idle-timeout-secs",
        ),
        (Api::Completions, Fault::Flood, "16 MiB"),
    ];
    for (api, fault, cause) in cases.chain(others) {
        cluster.decode[0].fail_once(fault);
        let body = request_body(api, "hello", 5, true);
        let text = cluster.proxy.post(api.path(), &body).await.text().await;
        let generated = Generated::parse(&text, true);
        assert_eq!(generated.text, expected_text(api, &body, 2));
        let event = error_in(&generated);
        assert!(
            event["error"]["message"].as_str().unwrap().contains(cause),
            "{event}"
        );
        assert!(!text.contains("[DONE]"));
        let is_named = text.ends_with(&format!("\n\nevent: error\ndata: {event}\n\n"));
        match api {
            Api::Messages => assert!(
                is_named && event["type"] == "error" && event["error"]["type"] == "api_error"
            ),
            Api::Responses => {
                assert!(is_named && event["type"] == "error" && event["sequence_number"] == 4)
            }
            _ => assert!(!is_named && event["error"]["type"] == "server_error"),
        }
    }
    cluster.until_settled().await;
    assert_eq!(
        cluster
            .proxy
            .metric("pdproxy_requests_total outcome=worker_error")
            .await,
        11.0
    );
    assert_eq!(
        cluster
            .proxy
            .metric("pdproxy_requests_total outcome=timeout")
            .await,
        1.0
    );
}

#[tokio::test]
async fn a_workers_own_error_event_passes_through_and_counts_as_a_failure() {
    let cluster = pair(Mode::Write, "").await;
    for api in [Api::Chat, Api::Messages] {
        cluster.decode[0].fail_once(Fault::ErrorMidStream);
        let generated = cluster
            .proxy
            .post(api.path(), &request_body(api, "a", 5, true))
            .await
            .generated()
            .await;
        assert_eq!(
            error_in(&generated)["error"]["message"],
            "Internal server error"
        );
    }
    cluster
        .proxy
        .until_metric("pdproxy_requests_total outcome=worker_error", 2.0)
        .await;
    cluster
        .proxy
        .until_metric("pdproxy_worker_failures_total role=decode", 2.0)
        .await;
}

#[tokio::test]
async fn each_kind_of_request_has_its_own_deadline() {
    for (flag, other, stream) in [
        ("--first-token-timeout-secs", "--request-timeout-secs", true),
        (
            "--request-timeout-secs",
            "--first-token-timeout-secs",
            false,
        ),
    ] {
        let flags = format!("{flag} 1 {other} 3600 --stream-idle-timeout-secs 0 --kv-hold-secs 2");
        let cluster = cluster(
            Mode::Write,
            &["--defer-timeout-ms 2000"],
            &["--queue-ms 1500"],
            &flags,
        )
        .await;
        for (role, sim, fault) in [
            ("prefill", &cluster.prefill[0], Fault::StallBeforeHeaders),
            ("decode", &cluster.decode[0], Fault::StallBeforeHeaders),
            ("decode", &cluster.decode[0], Fault::StallAfterHeaders),
        ] {
            sim.fail_once(fault);
            let message = cluster.complete(stream).await.error(504).await;
            assert!(
                message.contains(flag) && message.contains(role),
                "{message}"
            );
        }
        // The other kind is not held to this deadline.
        cluster.assert_serves(Api::Chat, !stream).await;
        cluster.until_settled().await;
    }
}

#[tokio::test]
async fn a_clients_departure_is_noticed_while_the_worker_is_silent() {
    let cluster = cluster(Mode::Read, &[""], &["--step-ms 600000"], "").await;
    for (stream, count) in [(true, 1), (false, 2)] {
        let client = begin(&cluster.proxy, 5, stream).await;
        eventually("the KV has moved", async || {
            cluster.decode[0].observed().transfers.get() == count
        })
        .await;
        drop(client);
        cluster.until_settled().await;
    }
    assert_eq!(
        cluster
            .proxy
            .metric("pdproxy_requests_total outcome=aborted")
            .await,
        2.0
    );
    assert_eq!(
        cluster.proxy.metric("pdproxy_worker_failures_total").await,
        0.0
    );
}

#[tokio::test]
async fn a_large_plain_answer_is_relayed_whole() {
    let cluster = pair(Mode::Read, "").await;
    cluster.decode[0].fail_once(Fault::Flood);
    let text = cluster.complete(false).await.text().await;
    assert!(text.len() > 40 << 20 && text.ends_with('}'));
    cluster
        .proxy
        .until_metric("pdproxy_requests_total outcome=ok", 1.0)
        .await;
}

#[tokio::test]
async fn a_chat_that_hides_its_reasoning_has_begun_with_its_role_chunk() {
    let cluster = cluster(
        Mode::Read,
        &[""],
        &["--reasoning-ms 600000"],
        "--first-token-timeout-secs 2",
    )
    .await;
    let mut body = request_body(Api::Chat, "a", 5, true);
    cluster
        .proxy
        .post("/v1/chat/completions", &body)
        .await
        .error(504)
        .await;
    body["include_reasoning"] = false.into();
    assert_eq!(
        cluster
            .proxy
            .post("/v1/chat/completions", &body)
            .await
            .status,
        200
    );
}
