//! In MoRI-IO READ, a decode worker must never read blocks after prefill's hold has ended.

use futures_util::future::join_all;

use crate::support::*;

const HOLD_ENDED: &str = "pdproxy_decode_only_total reason=hold_ended";
/// With a hold of 2 s, an answer of this many tokens counts as long.
const LONG: u64 = 30;
/// Makes such an answer take 3 s.
const SLOW: &str = "--step-ms 100";

async fn assert_whole_answer(cluster: &Cluster, api: Api, tokens: u64) {
    let body = request_body(api, "hello", tokens, false);
    right_answer(&cluster.proxy, api, &body, tokens).await;
}

#[tokio::test]
async fn a_request_that_decode_queues_past_the_hold_still_gets_the_right_text() {
    let (prefill, decode) = ("--defer-timeout-ms 2000", "--queue-ms 4000");
    let flags = "--kv-hold-secs 2 --disable-retries --cb-failure-threshold 1";
    let cluster = cluster(Mode::Read, &[prefill], &[decode], flags).await;
    let cases = Api::ALL.into_iter().flat_map(|api| [(api, 5), (api, LONG)]);
    join_all(cases.map(|(api, tokens)| assert_whole_answer(&cluster, api, tokens))).await;
    cluster.until_settled().await;
    let metrics = cluster.proxy.metrics().await;
    assert_eq!(metrics.sum(HOLD_ENDED), 10.0);
    assert_eq!(metrics.sum("pdproxy_worker_ejections_total"), 0.0);
    assert_eq!(cluster.decode[0].observed().transfers.get(), 0);
}

#[tokio::test]
async fn a_long_answer_follows_a_one_token_leg_on_the_same_rank_and_may_outlast_the_hold() {
    let decode = format!("{SLOW} --dp 3");
    let cluster = cluster(Mode::Read, &[""], &[&decode], "--kv-hold-secs 2").await;
    join_all(Api::ALL.map(|api| assert_whole_answer(&cluster, api, LONG))).await;
    cluster.until_settled().await;
    assert_eq!(cluster.proxy.metrics().await.sum(HOLD_ENDED), 0.0);
    assert_eq!(cluster.decode[0].observed().transfers.get(), 5);
    for api in Api::ALL {
        let mut legs = legs(&cluster.decode[0]);
        legs.retain(|leg| leg.target == api.path());
        let [fetch, request] = &legs[..] else {
            panic!("{api:?} had {} legs", legs.len());
        };
        let rank = |leg: &Leg| leg.headers["x-data-parallel-rank"].clone();
        assert_eq!(rank(fetch), rank(request));
        assert!(request.json().get("kv_transfer_params").is_none());
    }
}

#[tokio::test]
async fn a_decode_worker_without_a_prefix_cache_is_not_warmed() {
    let decode = "--no-prefix-caching";
    let cluster = cluster(Mode::Read, &[""], &[decode], "--load-check-interval-secs 1").await;
    // The proxy learns of it from the worker's metrics.
    eventually("a long answer takes one decode leg", async || {
        let before = leg_count(&cluster.decode);
        assert_whole_answer(&cluster, Api::Chat, 1000).await;
        leg_count(&cluster.decode) == before + 1
    })
    .await;
}

#[tokio::test]
async fn an_old_decode_worker_gives_an_error_where_the_hold_expires_and_else_the_answer() {
    let start = async |version, decode| {
        let [prefill, decode] =
            ["", decode].map(|flags| format!("--vllm-version {version} {flags}"));
        cluster(Mode::Read, &[&prefill], &[&decode], "--kv-hold-secs 2").await
    };
    let expires = async {
        let cluster = start("0.26.0", "--queue-ms 4000").await;
        let message = cluster.complete(false).await.error(504).await;
        assert!(message.contains("--kv-hold-secs"), "{message}");
        cluster.until_settled().await;
    };
    let holds_for_good = async {
        assert_whole_answer(&start("0.20.0", SLOW).await, Api::Chat, LONG).await;
    };
    tokio::join!(expires, holds_for_good);
}

#[tokio::test]
async fn a_read_stream_is_given_up_when_prefills_hold_runs_out() {
    let cluster = cluster(
        Mode::Read,
        &["--defer-timeout-ms 1000"],
        &["--queue-ms 600000"],
        "--kv-hold-secs 1",
    )
    .await;
    assert!(
        cluster
            .complete(true)
            .await
            .error(504)
            .await
            .contains("--kv-hold-secs")
    );
    cluster.until_settled().await;
}

#[tokio::test]
async fn a_read_stream_may_stay_quiet_past_the_hold_once_its_engine_has_begun() {
    let flags = "--kv-hold-secs 2 --cb-failure-threshold 1";
    let cluster = cluster(Mode::Read, &[""], &["--reasoning-ms 3000"], flags).await;
    let hidden_response = async {
        let mut body = request_body(Api::Responses, "hello", 5, true);
        body["include_reasoning"] = false.into();
        let reply = cluster.proxy.post("/v1/responses", &body).await;
        let text = reply.generated().await.text;
        assert_eq!(text, expected_text(Api::Responses, &body, 5));
    };
    // This stream never shows that the KV has arrived, which is not the worker's fault.
    let quiet_response = cluster.assert_serves(Api::Responses, true);
    tokio::join!(
        cluster.assert_serves(Api::Chat, true),
        cluster.assert_serves(Api::Messages, true),
        hidden_response,
        quiet_response,
    );
    cluster.until_settled().await;
    let metrics = cluster.proxy.metrics().await;
    assert_eq!(metrics.sum("pdproxy_worker_ejections_total"), 0.0);
    let alone = metrics.sum("pdproxy_decode_only_total reason=hidden_reasoning");
    assert_eq!(metrics.sum(HOLD_ENDED), 1.0);
    assert_eq!((alone, leg_count(&cluster.prefill)), (1.0, 3));
}
