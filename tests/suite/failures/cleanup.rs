//! No KV block is left behind. Workers here hold blocks for ten minutes unless a test says
//! otherwise, so only the proxy can have freed them.

use std::time::{Duration, Instant};

use crate::support::*;

const HOLDS: &str = "--defer-timeout-ms 600000";
const ONE_ATTEMPT: &str = "--disable-retries --health-failure-threshold 1000";

async fn cleanups(cluster: &Cluster, action: &str, result: &str) -> f64 {
    cluster
        .proxy
        .metric(&format!(
            "pdproxy_cleanups_total action={action} result={result}"
        ))
        .await
}

#[tokio::test]
async fn a_prefill_that_answers_after_its_client_left_is_freed_by_a_one_token_leg() {
    for mode in MODES {
        let cluster = cluster(
            mode,
            &[&format!("{HOLDS} --prefill-ms 500")],
            &[""],
            "--write-order serial",
        )
        .await;
        let client = begin(&cluster.proxy, 50, true).await;
        until_blocks_held(&cluster.prefill[0]).await;
        drop(client);
        cluster.until_settled().await;
        let leg = last_leg(&cluster.decode[0]).json();
        assert_eq!(
            (&leg["prompt"], &leg["max_tokens"]),
            (&json!("hello"), &json!(1))
        );
        assert_eq!(cleanups(&cluster, "one_token_leg", "ok").await, 1.0);
    }
}

#[tokio::test]
async fn a_long_serial_prefill_is_closed_when_its_client_leaves() {
    let cluster = cluster(Mode::Read, &["--prefill-ms 600000"], &[""], "").await;
    let client = begin(&cluster.proxy, 5, true).await;
    until_blocks_held(&cluster.prefill[0]).await;
    drop(client);
    cluster.until_settled().await;
    assert_eq!(leg_count(&cluster.decode), 0);
}

#[tokio::test]
async fn mooncakes_serial_prefill_runs_on_after_its_client_leaves_and_is_then_fetched() {
    let (prefill, flags) = (["--prefill-ms 2500"], "--write-order serial");
    let cluster = cluster(Mode::Mooncake, &prefill, &[""], flags).await;
    let client = begin(&cluster.proxy, 5, true).await;
    until_blocks_held(&cluster.prefill[0]).await;
    drop(client);
    cluster.until_settled().await;
    assert_eq!(cleanups(&cluster, "one_token_leg", "ok").await, 1.0);
}

#[tokio::test]
async fn when_decode_is_unreachable_another_fetches_in_read_but_never_in_write() {
    for (mode, action) in [(Mode::Read, "one_token_leg"), (Mode::Write, "release")] {
        let flags = format!("{ONE_ATTEMPT} --write-order serial");
        let cluster = cluster(
            mode,
            &[&format!("{HOLDS} --dp 2 --tp 2")],
            &["--tp 2"; 2],
            &flags,
        )
        .await;
        cluster.decode[1].fail(Fault::Refuse).await;
        let statuses = [
            cluster.complete(false).await.status,
            cluster.complete(false).await.status,
        ];
        assert!(statuses.contains(&502) && statuses.contains(&200));
        cluster.until_settled().await;
        assert_eq!(cleanups(&cluster, action, "ok").await, 1.0);
    }
}

#[tokio::test]
async fn prefill_is_released_when_decode_fails_its_leg_without_telling_it() {
    for mode in MODES {
        let cluster = cluster(
            mode,
            &[HOLDS],
            &[""],
            &format!("{ONE_ATTEMPT} --kv-hold-secs 1"),
        )
        .await;
        for (fault, status) in [
            (Fault::Reset, 502),
            (Fault::BadRequest, 400),
            (Fault::InternalError, 502),
        ] {
            cluster.decode[0].fail_once(fault);
            cluster.complete(false).await.error(status).await;
            cluster.until_settled().await;
        }
        assert_eq!(cluster.prefill[0].observed().notices(), ["release"; 3]);
        // A second leg could read blocks that decode had released after all.
        assert_eq!(leg_count(&cluster.decode), 3);
    }
}

#[tokio::test]
async fn a_decode_leg_is_not_closed_before_its_engine_has_it() {
    let cluster = cluster(
        Mode::Read,
        &[HOLDS],
        &["--intake-ms 300 --queue-ms 600000"],
        "",
    )
    .await;
    let client = begin(&cluster.proxy, 5, true).await;
    until_legs(&cluster.decode[0], 1).await;
    drop(client);
    cluster.until_settled().await;
}

#[tokio::test]
async fn a_concurrent_prefill_runs_on_after_its_client_leaves() {
    let cluster = cluster(
        Mode::Write,
        &[&format!("{HOLDS} --prefill-ms 2500")],
        &["--tp 2"],
        "",
    )
    .await;
    let client = begin(&cluster.proxy, 5, true).await;
    until_blocks_held(&cluster.decode[0]).await;
    drop(client);
    cluster.until_settled().await;
    assert_eq!(cluster.prefill[0].observed().tokens_generated.get(), 1);
    assert_eq!(cluster.proxy.metric("pdproxy_cleanups_total").await, 0.0);
}

#[tokio::test]
async fn decode_is_freed_at_once_when_prefill_certainly_will_not_write() {
    let cluster = cluster(
        Mode::Write,
        &[""],
        &["--dp 2 --tp 2"],
        &format!("{ONE_ATTEMPT} --kv-hold-secs 600"),
    )
    .await;
    cluster.prefill[0].fail_once(Fault::Busy);
    cluster.complete(true).await.error(503).await;
    cluster.until_settled().await;
    assert_eq!(cluster.decode[0].observed().notices(), ["write_failed"]);
}

#[tokio::test]
async fn when_prefills_outcome_is_unknown_decode_is_freed_only_after_the_hold() {
    let flags = format!("{ONE_ATTEMPT} --kv-hold-secs 3 --first-token-timeout-secs 1");
    for (fault, status) in [
        (Fault::Reset, 502),
        (Fault::ResetAndRun, 502),
        (Fault::BadRequest, 400),
        (Fault::InternalError, 502),
        (Fault::StallBeforeHeaders, 504),
    ] {
        // A prefill that carries on writes after two seconds, and the simulator reports it if the
        // blocks are free by then.
        let cluster = cluster(Mode::Write, &["--prefill-ms 2000"], &[""], &flags).await;
        cluster.prefill[0].fail_once(fault);
        let began = Instant::now();
        cluster.complete(true).await.error(status).await;
        eventually("decode is told", async || {
            cluster.decode[0].observed().notices() == ["write_failed"]
        })
        .await;
        assert!(began.elapsed() >= Duration::from_secs(3));
        cluster.until_settled().await;
    }
}

#[tokio::test]
async fn decode_is_freed_when_prefill_dies_between_its_answer_and_its_write() {
    for client_stays in [true, false] {
        let mut cluster = cluster(
            Mode::Write,
            &[HOLDS],
            &["--queue-ms 700"],
            "--kv-hold-secs 2 --write-order serial",
        )
        .await;
        let client = begin(&cluster.proxy, 5, false).await;
        until_legs(&cluster.decode[0], 1).await;
        cluster.prefill[0].kill();
        until_blocks_held(&cluster.decode[0]).await;
        let mut client = client_stays.then_some(client);
        cluster.until_settled().await;
        if let Some(client) = &mut client {
            let mut status = [0; 12];
            client.read_exact(&mut status).await.unwrap();
            assert_eq!(&status, b"HTTP/1.1 502");
        }
    }
}

#[tokio::test]
async fn no_message_is_sent_to_ports_that_may_be_another_workers() {
    for (order, decode_legs) in [("auto", 0), ("concurrent", 1)] {
        let cluster = cluster(
            Mode::Write,
            &["--fault 4xx"],
            &["--dp 2"],
            &format!("--write-order {order}"),
        )
        .await;
        let notify_port = cluster.decode[0].config.notify_port + 1;
        let neighbour = SimConfig {
            notify_port,
            ..worker(Role::Prefill, Mode::Write, "")
        };
        let _socket = register(&cluster.proxy, &neighbour.registration()).await;
        eventually("it is known", async || {
            workers(&cluster.proxy).await.len() == 4
        })
        .await;

        cluster.complete(true).await.error(400).await;
        cluster
            .proxy
            .until_metric("pdproxy_cleanups_pending", 0.0)
            .await;
        assert_eq!(leg_count(&cluster.decode), decode_legs);
        assert_eq!(
            cleanups(&cluster, "write_failed", "skipped").await,
            decode_legs as f64
        );
        assert_eq!(cluster.decode[0].observed().notices(), [""; 0]);
    }
}

#[tokio::test]
async fn decode_is_freed_although_it_has_registered_anew_since_its_leg() {
    let flags = format!("{ONE_ATTEMPT} --kv-hold-secs 2 --health-check-timeout-secs 60");
    for is_admitted_late in [false, true] {
        let mut cluster = cluster(Mode::Write, &[""], &["--dp 2 --tp 2"], &flags).await;
        // The leg reaches the new process before that has sent a heartbeat.
        cluster.decode[0].fail(Fault::NoHeartbeat).await;
        cluster.decode[0].restart_at_new_port().unwrap();
        cluster.prefill[0].fail_once(Fault::InternalError);
        cluster.complete(true).await.error(502).await;
        let decode = &cluster.decode[0];
        until_blocks_held(decode).await;
        if is_admitted_late {
            decode.fail(Fault::SlowHealth).await;
        }
        let _socket = register(&cluster.proxy, &decode.config.registration()).await;
        cluster.until_settled().await;
        assert_eq!(decode.observed().notices(), ["write_failed"]);
    }
}

#[tokio::test]
async fn no_message_is_sent_to_an_old_release_or_another_role_that_has_taken_the_ports() {
    for (version, role) in [("0.26.0", Role::Decode), ("0.35.0", Role::Prefill)] {
        let mut cluster = pair(Mode::Write, &format!("{ONE_ATTEMPT} --kv-hold-secs 4")).await;
        cluster.prefill[0].fail_once(Fault::InternalError);
        cluster.complete(true).await.error(502).await;
        let decode = &mut cluster.decode[0];
        until_blocks_held(decode).await;
        decode.config.vllm_version = version.into();
        decode.config.role = role;
        decode.restart_at_new_port().unwrap();
        cluster.until_settled().await;
        assert_eq!(cleanups(&cluster, "write_failed", "skipped").await, 1.0);
    }
}

#[tokio::test]
async fn decode_is_freed_although_it_has_expired_and_come_back() {
    // The hold is longer than a worker lasts without a heartbeat.
    let cluster = pair(Mode::Write, &format!("{ONE_ATTEMPT} --kv-hold-secs 15")).await;
    let decode = &cluster.decode[0];
    decode.fail(Fault::NoHeartbeat).await;
    cluster.prefill[0].fail_once(Fault::InternalError);
    cluster.complete(true).await.error(502).await;
    until_blocks_held(decode).await;
    cluster.proxy.process.logs("expired").await;
    decode.heal();
    let _socket = register(&cluster.proxy, &decode.config.registration()).await;
    cluster.until_settled().await;
}

#[tokio::test]
async fn a_message_that_times_out_is_sent_again() {
    let cluster = cluster(Mode::Write, &[""], &["--tp 2"], ONE_ATTEMPT).await;
    let decode = &cluster.decode[0];
    decode.fail(Fault::DeafNotify).await;
    cluster.prefill[0].fail_once(Fault::Busy);
    cluster.complete(true).await.error(503).await;
    eventually("the proxy has tried", async || {
        decode.observed().unheard_notifiers.get() > 0
    })
    .await;
    decode.heal();
    cluster.until_settled().await;
    assert_eq!(cleanups(&cluster, "write_failed", "ok").await, 1.0);
}

#[tokio::test]
async fn decode_is_freed_when_prefill_dies_after_the_client_has_left() {
    let mut cluster = cluster(
        Mode::Write,
        &[HOLDS],
        &[""],
        "--kv-hold-secs 3 --write-order serial",
    )
    .await;
    cluster.decode[0].fail_once(Fault::StallBeforeHeaders);
    let client = begin(&cluster.proxy, 5, false).await;
    until_legs(&cluster.decode[0], 1).await;
    drop(client);
    cluster
        .proxy
        .until_metric("pdproxy_requests_total outcome=aborted", 1.0)
        .await;
    cluster
        .proxy
        .until_metric("pdproxy_cleanups_pending", 0.0)
        .await;
    cluster.prefill[0].kill();
    eventually("decode is told", async || {
        cluster.decode[0].observed().notices() == ["write_failed"]
    })
    .await;
}

#[tokio::test]
async fn a_prefill_that_answers_400_after_it_has_run_may_still_write() {
    // Decode allocates within its leg's first second, and the write frees both workers.
    let cluster = cluster(
        Mode::Write,
        &[HOLDS],
        &["--queue-ms 300"],
        "--kv-hold-secs 2",
    )
    .await;
    cluster.prefill[0].fail_once(Fault::LateBadRequest);
    cluster.complete(true).await.error(400).await;
    cluster.until_settled().await;
}

#[tokio::test]
async fn the_one_token_leg_of_a_message_has_no_thinking_budget() {
    let prefill = format!("{HOLDS} --prefill-ms 300");
    let cluster = cluster(Mode::NixlPull, &[&prefill], &[""], "").await;
    let mut body = request_body(Api::Messages, "hello", 2000, true);
    body["thinking"] = json!({"type": "enabled", "budget_tokens": 1024});
    let text = body.to_string();
    let head = format!(
        "POST /v1/messages HTTP/1.1\r\ncontent-length: {}",
        text.len()
    );
    let client = raw(cluster.proxy.ports.clients, format!("{head}\r\n\r\n{text}")).await;
    until_legs(&cluster.prefill[0], 1).await;
    drop(client);
    let freed = "pdproxy_cleanups_total action=one_token_leg result=ok";
    cluster.proxy.until_metric(freed, 1.0).await;
    cluster.until_settled().await;
    assert_eq!(
        last_leg(&cluster.prefill[0]).json()["thinking"],
        body["thinking"]
    );
    assert_eq!(
        last_leg(&cluster.decode[0]).json()["messages"],
        body["messages"]
    );
}

#[tokio::test]
async fn mooncakes_blocks_are_fetched_after_a_refusal_only_if_decode_did_not_release_them() {
    let decode = ["--max-model-len 100"];
    let cluster = cluster(Mode::Mooncake, &[HOLDS], &decode, "").await;
    let refused = async |api: Api, tokens, fetches| {
        let body = request_body(api, "hello", tokens, false);
        assert_eq!(cluster.proxy.post(api.path(), &body).await.status, 400);
        cluster.until_settled().await;
        assert_eq!(cleanups(&cluster, "one_token_leg", "ok").await, fetches);
    };
    refused(Api::Chat, 1000, 0.0).await;
    refused(Api::Generate, 1000, 1.0).await;
    cluster.decode[0].fail_once(Fault::BadRequest);
    refused(Api::Chat, 5, 2.0).await;
    let body = json!({"prompt": "hello", "stream_options": {"include_usage": true}});
    assert_eq!(
        cluster.proxy.post("/v1/completions", &body).await.status,
        400
    );
    cluster.until_settled().await;
    assert_eq!(cleanups(&cluster, "one_token_leg", "ok").await, 3.0);
}
