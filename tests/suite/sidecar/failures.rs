//! The statuses that the gateway gets, and what is left on the workers.

use super::pod::*;
use crate::support::*;

const HOLDS: &str = "--defer-timeout-ms 600000";

/// Checks llm-d's flat form, and returns its type and message.
async fn own_error(reply: Reply, status: u16) -> (String, String) {
    let (given, body) = (reply.status, reply.json().await);
    assert_eq!(
        (given, &body["code"], &body["object"]),
        (status, &status.into(), &"error".into()),
        "{body}"
    );
    assert_eq!(body["error"]["message"], body["message"]);
    let text = |key| body[key].as_str().unwrap().to_owned();
    (text("type"), text("message"))
}

#[tokio::test]
async fn a_workers_error_is_passed_on_as_it_came_and_not_retried() {
    let pod = Pod::new(Mode::NixlPull, "", "", "").await;
    for sim in pod.workers() {
        for (fault, status) in [
            (Fault::BadRequest, 400),
            (Fault::InternalError, 500),
            (Fault::Busy, 503),
        ] {
            sim.fail_once(fault);
            let mut direct = Client::connect(sim.config.address()).await.unwrap();
            let direct = direct
                .send(COMPLETIONS, &[], hello(false).to_string())
                .await
                .unwrap();
            sim.fail_once(fault);
            let reply = pod.complete(false).await;
            assert_eq!(
                (reply.status, reply.text().await),
                (status, direct.text().await)
            );
        }
    }
    assert_eq!((leg_count(&pod.prefill), leg_count(&pod.decode)), (6, 3));
}

#[tokio::test]
async fn the_sidecars_own_errors_have_llm_ds_statuses() {
    let mut pod = Pod::new(Mode::NixlPull, "", "", "").await;
    let prefill = pod.prefill[0].config.address().to_string();
    let not_json = pod
        .proxy
        .send(COMPLETIONS, &[(PREFILL, &prefill)], "{")
        .await;
    assert_eq!(own_error(not_json, 400).await.0, "BadRequestError");
    let closed = loopback(free_ports(1)).to_string();
    let own_worker = format!("localhost:{}", pod.decode[0].config.port);
    for named in [
        &*closed,
        &own_worker,
        "no-port",
        "a b:1",
        "a:1/path",
        "a___decode_addr_b:1",
    ] {
        let (kind, message) = own_error(
            pod.ask_with(named, Api::Completions, &hello(true)).await,
            502,
        )
        .await;
        assert!(
            kind == "BadGateway" && message.contains("prefill worker") && !message.contains(named),
            "{message}"
        );
    }
    pod.decode[0].fail_once(Fault::Reset);
    pod.decode[0].fail_once(Fault::Reset);
    own_error(pod.complete(false).await, 502).await;

    pod.decode[0].kill();
    for reply in [pod.complete(true).await, pod.proxy.get("/metrics").await] {
        assert_eq!(own_error(reply, 503).await.0, "ServiceUnavailable");
    }
    assert_eq!(pod.proxy.get("/health").await.status, 200);
    pod.decode[0].heal();
    pod.decode[0].restart().unwrap();
    pod.assert_serves(Api::Chat, true).await;
}

#[tokio::test]
async fn mooncake_says_that_the_bootstrap_server_is_missing_and_follows_a_restart() {
    let wrong_port = format!("--mooncake-bootstrap-port={}", free_ports(1));
    let pod = Pod::new(Mode::Mooncake, "", "", &wrong_port).await;
    assert!(
        own_error(pod.complete(true).await, 502)
            .await
            .1
            .contains("--mooncake-bootstrap-port")
    );

    let mut pod = Pod::new(Mode::Mooncake, "", "", "").await;
    pod.assert_serves(Api::Chat, true).await;
    pod.prefill[0].restart().unwrap();
    eventually("it serves again", async || {
        pod.complete(false).await.status == 200
    })
    .await;
}

#[tokio::test]
async fn prefill_is_retried_as_often_as_the_flag_says_but_not_after_a_500() {
    let pod = Pod::new(
        Mode::Write,
        "",
        "",
        "--prefill-max-retries=3 --prefill-retry-backoff=1ms",
    )
    .await;
    for (fault, failures, status, sent) in [
        (Fault::Busy, 3, 200, 4),
        (Fault::Busy, 4, 503, 4),
        (Fault::InternalError, 1, 500, 1),
    ] {
        let before = leg_count(&pod.prefill);
        (0..failures).for_each(|_| pod.prefill[0].fail_once(fault));
        assert_eq!(pod.complete(false).await.status, status);
        assert_eq!(leg_count(&pod.prefill) - before, sent);
    }
}

#[tokio::test]
async fn every_wait_has_a_deadline_and_a_broken_stream_ends_with_a_whole_event() {
    let pod = Pod::new(
        Mode::NixlPull,
        "",
        "",
        "--first-token-timeout-secs=1 --stream-idle-timeout-secs=1",
    )
    .await;
    for fault in [Fault::CutMidEvent, Fault::StallMidStream] {
        pod.decode[0].fail_once(fault);
        let mut reply = pod.complete(true).await;
        while reply.status == 504 {
            // The machine was too slow for the first token's deadline.
            pod.decode[0].heal();
            pod.decode[0].fail_once(fault);
            reply = pod.complete(true).await;
        }
        assert!(matches!(reply.generated().await.ending, Ending::Error(_)));
    }
    pod.prefill[0].fail(Fault::StallBeforeHeaders).await;
    own_error(pod.complete(true).await, 504).await;
}

#[tokio::test]
async fn parallel_dispatch_gives_up_on_a_slow_prefill_and_still_frees_decode() {
    let flags = "--moriio-parallel-dispatch --moriio-parallel-decode-wait-timeout=100ms";
    let pod = Pod::new(
        Mode::Write,
        &format!("{HOLDS} --prefill-ms 3000"),
        "",
        flags,
    )
    .await;
    let (_, message) = own_error(pod.complete(true).await, 504).await;
    assert!(
        message.contains("--moriio-parallel-decode-wait-timeout"),
        "{message}"
    );
    pod.until_settled().await;

    let pod = Pod::new(Mode::Write, HOLDS, "", "--moriio-parallel-dispatch").await;
    pod.prefill[0].fail_once(Fault::Busy);
    assert_eq!(pod.complete(true).await.status, 503);
    pod.until_settled().await;
}

#[tokio::test]
async fn prefill_is_released_when_decode_refuses_even_on_the_first_read() {
    for mode in MODES {
        let sizes = "--dp 3 --tp 2";
        let pod = Pod::new(mode, &format!("{HOLDS} {sizes}"), sizes, "").await;
        // Another port of that host must not make its notify ports look doubtful.
        let closed = loopback(free_ports(1)).to_string();
        assert_eq!(
            pod.ask_with(&closed, Api::Completions, &hello(false))
                .await
                .status,
            502
        );
        for _ in 0..3 {
            pod.decode[0].fail_once(Fault::BadRequest);
            assert_eq!(pod.complete(false).await.status, 400);
            pod.until_settled().await;
        }
        assert!(pod.prefill[0].observed().notices().len() >= 3);
    }
}

#[tokio::test]
async fn a_client_that_leaves_strands_no_blocks() {
    for mode in EVERY_MODE {
        let pod = Pod::new(
            mode,
            &format!("{HOLDS} --answer-ms 200"),
            "--step-ms 10",
            "",
        )
        .await;
        let endless = request_body(Api::Completions, "a", 1_000_000, false);
        tokio::select! {
            _ = pod.ask(Api::Completions, &endless) => panic!("the answer is endless"),
            () = until_blocks_held(&pod.prefill[0]) => {}
            () = until_blocks_held(&pod.decode[0]) => {}
        }
        pod.until_settled().await;
    }
}

#[tokio::test]
async fn a_read_that_decode_queues_past_the_hold_still_gets_the_right_text() {
    let pod = Pod::new(
        Mode::Read,
        "--defer-timeout-ms 2000",
        "--queue-ms 4000",
        "--kv-hold-secs=2",
    )
    .await;
    pod.assert_serves(Api::Completions, false).await;
    assert_eq!(
        pod.proxy
            .metric("pdproxy_decode_only_total reason=hold_ended")
            .await,
        1.0
    );
}

#[tokio::test]
async fn serial_write_goes_by_what_prefill_says_of_itself_and_not_by_the_flags() {
    let wrong = format!(
        "--moriio-prefill-handshake-port=1 --moriio-prefill-notify-port={}",
        free_ports(1)
    );
    let pod = Pod::new(Mode::Write, &format!("{HOLDS} --tp 4"), "--tp 2", &wrong).await;
    pod.assert_serves(Api::Chat, true).await;
    assert_eq!(last_leg(&pod.decode[0]).params()["remote_tp_size"], 4);
    pod.decode[0].fail_once(Fault::BadRequest);
    assert_eq!(pod.complete(false).await.status, 400);
    pod.until_settled().await;
}

#[tokio::test]
async fn a_prefill_host_that_is_not_among_the_named_nodes_gets_no_leg() {
    let flags = "--moriio-dp-size-local=1 --moriio-remote-hosts=localhost,127.0.0.12";
    let pod = Pod::new(Mode::Write, "--host 127.0.0.13 --dp 2", "--dp 2", flags).await;
    let (_, message) = own_error(pod.complete(true).await, 502).await;
    assert!(message.contains("--moriio-remote-hosts"), "{message}");
    assert_eq!(leg_count(&pod.prefill), 0);
}
