//! A failing worker costs no request.

use crate::support::*;

/// With probes this rare, only retries can hide a failure.
const NO_PROBES: &str = "--health-check-interval-secs 3600 --health-failure-threshold 1000 --disable-circuit-breaker --kv-hold-secs 1";
const SHORT_HOLD: &str = "--defer-timeout-ms 1000";

#[tokio::test]
async fn a_failure_before_the_first_output_is_retried_on_another_worker() {
    for mode in MODES {
        let cluster = cluster(mode, &[SHORT_HOLD; 2], &["", ""], NO_PROBES).await;
        let either_role = [
            Fault::Refuse,
            Fault::Reset,
            Fault::InternalError,
            Fault::Busy,
        ];
        let prefill = either_role
            .into_iter()
            .chain([Fault::CutMidEvent])
            .map(|fault| (&cluster.prefill[0], fault));
        let decode = either_role
            .into_iter()
            .chain([Fault::ErrorBeforeOutput])
            .map(|fault| (&cluster.decode[0], fault));
        for (sim, fault) in prefill.chain(decode) {
            sim.fail(fault).await;
            let before = cluster.proxy.metric("pdproxy_retries_total").await;
            for api in Api::ALL {
                cluster.assert_serves(api, true).await;
                cluster.assert_serves(api, false).await;
            }
            assert!(
                cluster.proxy.metric("pdproxy_retries_total").await > before,
                "{fault:?} never struck"
            );
            sim.heal();
            eventually("it listens", async || {
                Client::connect(sim.config.address()).await.is_ok()
            })
            .await;
        }
        cluster.until_settled().await;
    }
}

#[tokio::test]
async fn a_request_that_reached_an_engine_gets_one_more_try_with_fresh_ids() {
    let failing = "--fault cut-mid-event";
    let cluster = cluster(Mode::Read, &[failing; 3], &[""], "--retry-max-retries 9").await;
    let message = cluster.complete(true).await.error(502).await;
    assert_eq!(
        cluster
            .prefill
            .iter()
            .filter(|sim| legs(sim).len() == 1)
            .count(),
        2
    );
    assert_eq!(leg_count(&cluster.prefill), 2);

    let hex = message
        .strip_prefix(
            "pdproxy: the prefill worker closed the connection before it finished (request ",
        )
        .unwrap();
    let transfer_id = format!("tx-{}", hex.strip_suffix(')').unwrap());
    let named = cluster
        .prefill
        .iter()
        .flat_map(legs)
        .filter(|leg| leg.params()["transfer_id"] == transfer_id);
    assert_eq!((transfer_id.len(), named.count()), (35, 1));
}

#[tokio::test]
async fn unreachable_decode_workers_cost_one_prefill_more_at_most() {
    let cluster = cluster(Mode::Read, &[""], &[""; 4], NO_PROBES).await;
    for sim in &cluster.decode[1..] {
        sim.fail(Fault::Refuse).await;
    }
    for _ in 0..8 {
        let before = leg_count(&cluster.prefill);
        cluster.assert_serves(Api::Completions, true).await;
        assert!(leg_count(&cluster.prefill) <= before + 2);
    }
}

#[tokio::test]
async fn refused_connections_use_the_attempts_that_the_flags_allow() {
    for (flags, retries) in [
        ("", 4.0),
        ("--retry-max-retries 3", 2.0),
        ("--disable-retries", 0.0),
    ] {
        let cluster = pair(Mode::Write, &format!("{NO_PROBES} {flags}")).await;
        cluster.prefill[0].fail(Fault::Refuse).await;
        let message = cluster.complete(true).await.error(502).await;
        assert!(
            message.contains("prefill worker could not be reached: connection refused"),
            "{message}"
        );
        assert!(!message.contains("127.0.0.1"));
        assert_eq!(cluster.proxy.metric("pdproxy_retries_total").await, retries);
        // Decode's leg never leaves without a connection to prefill.
        assert_eq!(leg_count(&cluster.decode), 0);
    }
}

#[tokio::test]
async fn a_pooled_connection_that_closes_is_replaced_even_with_one_worker_and_no_retries() {
    let cluster = pair(Mode::Read, "--shards 1 --disable-retries").await;
    for (sim, count) in [(&cluster.prefill[0], 1.0), (&cluster.decode[0], 2.0)] {
        cluster.assert_serves(Api::Completions, false).await;
        sim.fail_once(Fault::Reset);
        cluster.assert_serves(Api::Completions, false).await;
        assert_eq!(
            cluster
                .proxy
                .metric("pdproxy_retries_total fault=stale_connection")
                .await,
            count
        );
    }
    cluster.until_settled().await;
}

#[tokio::test]
async fn connections_to_workers_are_reused() {
    let cluster = pair(Mode::Read, "--shards 1").await;
    for stream in [true, false].repeat(20) {
        cluster.assert_serves(Api::Chat, stream).await;
    }
    assert!(
        cluster
            .workers()
            .all(|sim| sim.observed().connections.get() < 10)
    );
}

#[tokio::test]
async fn one_legs_failure_is_reported_without_waiting_for_the_other() {
    let cluster = cluster(
        Mode::Write,
        &["--prefill-ms 600000"],
        &["--fault 5xx"],
        "--disable-retries",
    )
    .await;
    assert!(
        cluster
            .complete(false)
            .await
            .error(502)
            .await
            .contains("decode worker answered 500")
    );

    let cluster =
        crate::support::cluster(Mode::Write, &["--fault 5xx"], &[""], "--disable-retries").await;
    assert!(
        cluster
            .complete(false)
            .await
            .error(502)
            .await
            .contains("prefill worker answered 500")
    );
}

#[tokio::test]
async fn if_prefill_returns_no_params_decode_gets_none() {
    for mode in MODES {
        let cluster = pair(mode, "--kv-hold-secs 1").await;
        cluster.prefill[0].fail_once(Fault::NoParams);
        cluster.assert_serves(Api::Responses, true).await;
        assert!(
            legs(&cluster.decode[0])
                .iter()
                .any(|leg| leg.json().get("kv_transfer_params").is_none())
        );
        assert_eq!(
            cluster
                .proxy
                .metric("pdproxy_decode_only_total reason=no_params")
                .await,
            1.0
        );
        cluster.until_settled().await;
    }
}

#[tokio::test]
async fn an_oversized_prefill_answer_is_refused() {
    let cluster = pair(Mode::Read, "").await;
    cluster.prefill[0].fail_once(Fault::Flood);
    assert!(
        cluster
            .complete(false)
            .await
            .error(502)
            .await
            .contains("more than 32 MiB")
    );
}

#[tokio::test]
async fn blocks_whose_decode_is_unreachable_go_to_a_partner_with_no_second_prefill() {
    for mode in [Mode::Read, Mode::NixlPull, Mode::Mooncake] {
        let flags = format!("{NO_PROBES} --kv-hold-secs 60 --write-order serial");
        let cluster = cluster(mode, &[""], &["", ""], &flags).await;
        cluster.decode[0].fail(Fault::Refuse).await;
        for api in Api::ALL {
            cluster.assert_serves(api, true).await;
            cluster.assert_serves(api, false).await;
        }
        cluster.until_settled().await;
        let metrics = cluster.proxy.metrics().await;
        assert!(metrics.sum("pdproxy_retries_total fault=unreachable") >= 5.0);
        assert_eq!(metrics.sum("pdproxy_cleanups_total"), 0.0);
        let legs = [&cluster.prefill, &cluster.decode].map(|sims| leg_count(sims));
        assert_eq!(legs, [10, 10], "{mode:?}");

        // The response's id names the worker that really stores it.
        for _ in 0..2 {
            let response = cluster
                .proxy
                .post("/v1/responses", &json!({"input": "a"}))
                .await;
            let id = response.json().await["id"].take();
            let path = format!("/v1/responses/{}", id.as_str().unwrap());
            assert_eq!(cluster.proxy.get(&path).await.json().await["id"], id);
        }
    }
}

#[tokio::test]
async fn a_silent_leg_on_a_worker_that_has_shut_down_is_retried() {
    let two_plain_workers = Layout(
        [(); 2]
            .map(|()| worker(Role::Regular, Mode::NixlPull, ""))
            .into(),
    );
    let pairs = || Layout::new(Mode::Read, &[SHORT_HOLD; 2], &["", ""]);
    let case = async |layout, role, stream| {
        let cluster = Cluster::launch(binary(), layout, "").await.ready().await;
        let sims = if role == Role::Prefill {
            &cluster.prefill
        } else {
            &cluster.decode
        };
        sims.iter()
            .for_each(|sim| sim.fail_once(Fault::StallBeforeHeaders));
        let shut_down = async {
            eventually("one has the leg", async || leg_count(sims) == 1).await;
            for sim in sims {
                match legs(sim).len() {
                    0 => sim.heal(),
                    _ => sim.fail(Fault::Terminate).await,
                }
            }
        };
        tokio::join!(cluster.assert_serves(Api::Chat, stream), shut_down);
        cluster.until_settled().await;
        assert_eq!(
            cluster
                .proxy
                .metric("pdproxy_retries_total fault=stopped")
                .await,
            1.0
        );
    };
    tokio::join!(
        case(pairs(), Role::Prefill, true),
        case(pairs(), Role::Decode, true),
        case(pairs(), Role::Decode, false),
        case(two_plain_workers, Role::Regular, false),
    );
}

#[tokio::test]
async fn after_a_worker_shuts_down_only_its_silent_streams_are_ended() {
    let cluster = cluster(Mode::Read, &[""], &["--step-ms 100"], "").await;
    let (proxy, decode) = (&cluster.proxy, &cluster.decode[0]);
    decode.fail_once(Fault::StallMidStream);
    let silent = cluster.complete(true).await;
    let body = request_body(Api::Completions, "hello", 100, true);
    let flowing = proxy.post("/v1/completions", &body).await;
    decode.fail(Fault::Terminate).await;
    let Ending::Error(event) = silent.generated().await.ending else {
        panic!("the silent stream has no error");
    };
    assert!(event.to_string().contains("shut down"), "{event}");
    assert_eq!(flowing.generated().await.ending, Ending::Finished);
}

#[tokio::test]
async fn a_leg_is_still_watched_after_its_worker_has_expired() {
    let cluster = cluster(Mode::Read, &[""], &["--step-ms 600000"], "").await;
    let stream = cluster.complete(true).await;
    cluster.decode[0].fail(Fault::NoHeartbeat).await;
    cluster.proxy.process.logs("expired").await;
    cluster.decode[0].fail(Fault::Terminate).await;
    assert!(stream.text().await.contains("shut down"));
}

#[tokio::test]
async fn keep_alive_comments_do_not_hide_that_a_worker_has_shut_down() {
    let cluster = cluster(Mode::Read, &[SHORT_HOLD], &["--keep-alive-ms 100"], "").await;
    let decode = &cluster.decode[0];
    decode.fail_once(Fault::StallMidStream);
    let begun = cluster.complete(true).await;
    decode.fail_once(Fault::StallAfterHeaders);
    let shut_down = async {
        until_legs(decode, 2).await;
        decode.fail(Fault::Terminate).await;
    };
    let (waiting, ()) = tokio::join!(cluster.complete(true), shut_down);
    assert!(waiting.error(502).await.contains("shut down"));
    assert!(begun.text().await.contains("shut down"));
}

#[tokio::test]
async fn blocks_are_not_fetched_from_a_prefill_that_died_with_its_decode() {
    let flags = format!("{NO_PROBES} --kv-hold-secs 60 --retry-initial-backoff-ms 1000");
    let mut cluster = cluster(Mode::Read, &["", ""], &["", ""], &flags).await;
    cluster.decode[0].fail(Fault::Refuse).await;
    let (proxy, body) = (&cluster.proxy, request_body(Api::Chat, "hello", 5, true));
    // Round robin gives one of two requests the decode worker that refuses.
    for _ in 0..2 {
        let before = cluster
            .prefill
            .iter()
            .map(|sim| legs(sim).len())
            .collect::<Vec<_>>();
        let kill_its_prefill = async {
            proxy.process.logs("could not be reached").await;
            for (sim, before) in cluster.prefill.iter_mut().zip(before) {
                if legs(sim).len() > before {
                    sim.kill();
                }
            }
            std::future::pending().await
        };
        let generated = tokio::select! {
            reply = proxy.post("/v1/chat/completions", &body) => reply.generated().await,
            never = kill_its_prefill => never,
        };
        assert_eq!(generated.text, expected_text(Api::Chat, &body, 5));
        if proxy.metric("pdproxy_retries_total").await > 0.0 {
            break;
        }
    }
    assert_eq!(proxy.metric("pdproxy_retries_total").await, 1.0);
}
