//! Each of SGLang's legs waits for the other, here for a minute, so a failure must close both.

use crate::support::*;

async fn assert_nothing_waited_out_its_partner(cluster: &Cluster) {
    cluster.until_settled().await;
    assert!(
        cluster
            .workers()
            .all(|sim| sim.observed().expired_holds.get() == 0)
    );
}

#[tokio::test]
async fn a_leg_that_fails_has_its_partner_closed_and_is_retried_in_a_new_room() {
    let cluster = cluster(Mode::Sglang, &[""], &[""], "--disable-circuit-breaker").await;
    for sim in cluster.workers() {
        for fault in [Fault::Reset, Fault::InternalError, Fault::ErrorBeforeOutput] {
            for api in Api::of(Mode::Sglang) {
                sim.fail_once(fault);
                cluster.assert_serves(api, true).await;
                assert_nothing_waited_out_its_partner(&cluster).await;
            }
        }
    }
}

#[tokio::test]
async fn a_refusal_by_either_worker_reaches_the_client_and_frees_the_other() {
    let cluster = pair(Mode::Sglang, "").await;
    for (sim, stream) in cluster
        .workers()
        .flat_map(|sim| [(sim, true), (sim, false)])
    {
        sim.fail_once(Fault::BadRequest);
        assert!(
            cluster
                .complete(stream)
                .await
                .error(400)
                .await
                .ends_with("a simulated fault")
        );
        assert_nothing_waited_out_its_partner(&cluster).await;
    }
}

#[tokio::test]
async fn a_client_that_leaves_or_a_partner_that_dies_frees_both_workers() {
    let mut cluster = cluster(Mode::Sglang, &["--prefill-ms 3600000"], &[""], "").await;
    let client = begin(&cluster.proxy, 5, true).await;
    until_blocks_held(&cluster.prefill[0]).await;
    drop(client);
    assert_nothing_waited_out_its_partner(&cluster).await;

    for kills_prefill in [true, false] {
        let _client = begin(&cluster.proxy, 5, false).await;
        until_blocks_held(&cluster.prefill[0]).await;
        let victim = if kills_prefill {
            &mut cluster.prefill[0]
        } else {
            &mut cluster.decode[0]
        };
        victim.kill();
        assert_nothing_waited_out_its_partner(&cluster).await;
        let victim = if kills_prefill {
            &mut cluster.prefill[0]
        } else {
            &mut cluster.decode[0]
        };
        until_state(&cluster.proxy, victim, "down").await;
        victim.restart().unwrap();
        cluster.until_all_serve().await;
    }
}

#[tokio::test]
async fn a_hung_decode_is_taken_out_by_its_own_test_and_prefill_is_not_blamed_for_waiting() {
    let cluster = pair(
        Mode::Sglang,
        "--first-token-timeout-secs 0.3 --cb-failure-threshold 1",
    )
    .await;
    let (proxy, decode) = (&cluster.proxy, &cluster.decode[0]);
    decode.fail(Fault::Hung).await;
    cluster.complete(true).await.error(504).await;
    until_state(proxy, decode, "down").await;
    assert_eq!(proxy.metric("pdproxy_worker_ejections_total").await, 0.0);
    decode.heal();
    until_state(proxy, decode, "healthy").await;
    cluster.assert_serves(Api::Chat, false).await;
}

#[tokio::test]
async fn a_failure_in_the_middle_of_generate_is_an_error_event() {
    let cluster = pair(Mode::Sglang, "").await;
    cluster.decode[0].fail_once(Fault::ErrorMidStream);
    let body = request_body(Api::NativeGenerate, "a", 5, true);
    let generated = cluster
        .proxy
        .post("/generate", &body)
        .await
        .generated()
        .await;
    assert_eq!(generated.text, expected_text(Api::NativeGenerate, &body, 2));
    assert_eq!(
        generated.ending,
        Ending::Error(json!({"error": {"code": 500, "message": "Internal server error"}}))
    );
    cluster
        .proxy
        .until_metric(
            "pdproxy_requests_total outcome=worker_error route=/generate",
            1.0,
        )
        .await;
}

#[tokio::test]
async fn a_completion_is_resumed_unless_a_setting_goes_by_its_output_and_a_chat_is_not() {
    let cluster = cluster(
        Mode::Sglang,
        &["--cached-tokens 1"],
        &[""],
        "--resume-streams --disable-circuit-breaker",
    )
    .await;
    let usage = json!({"stream_options": {"include_usage": true}});
    for (api, more, result) in [
        (Api::Completions, json!({}), "ok"),
        (
            Api::Completions,
            json!({"regex": "a+", "return_token_ids": true}),
            "other_setting",
        ),
        (Api::Chat, json!({}), "no_ids"),
    ] {
        let mut body = with(
            with(request_body(api, "hello there", 20, true), usage.clone()),
            more,
        );
        body.as_object_mut().unwrap().remove("model");
        let unbroken = right_answer(&cluster.proxy, api, &body, 20).await;
        let cuts = format!("900 {result}");
        let reply = cluster
            .proxy
            .send(
                &format!("POST {}", api.path()),
                &[("x-sim-cuts", &cuts)],
                body.to_string(),
            )
            .await;
        let broken = reply.generated().await;
        assert_eq!(broken.ending == Ending::Finished, result == "ok");
        if result == "ok" {
            assert_eq!(broken.text, unbroken.text);
            assert_eq!(
                broken.parts.last().unwrap()["usage"],
                unbroken.parts.last().unwrap()["usage"]
            );
        }
        cluster
            .proxy
            .until_metric(
                &format!("pdproxy_stream_resumes_total result={result}"),
                1.0,
            )
            .await;
    }
}
