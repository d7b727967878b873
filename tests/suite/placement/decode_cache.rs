//! What the proxy does with its knowledge of decode's caches, and of prefill's speed.

use futures_util::future::join_all;

use crate::support::*;

const SKIPPED: &str = "pdproxy_decode_only_total reason=cached_on_decode";

async fn start(prefill: &[&str], decode: &[&str], flags: &str) -> Cluster {
    let layout = Layout::new(Mode::NixlPull, prefill, decode);
    Cluster::launch(binary_with_default_policies(), layout, flags)
        .await
        .ready()
        .await
}

/// Has about this many tokens. A longer prompt on the same topic begins with a shorter one.
async fn complete(cluster: &Cluster, topic: u64, tokens: usize) {
    let mut rng = fastrand::Rng::with_seed(topic);
    let prompt: String = (0..4 * tokens).map(|_| rng.lowercase()).collect();
    let body = request_body(Api::Completions, &prompt, 5, true);
    let generated = cluster
        .proxy
        .post("/v1/completions", &body)
        .await
        .generated()
        .await;
    assert_eq!(generated.text, expected_text(Api::Completions, &body, 5));
}

#[tokio::test]
async fn a_follow_up_skips_the_transfer_only_if_decode_lacks_little() {
    for policy in ["", "--decode-policy cache_aware"] {
        let cluster = start(
            &[""],
            &[CACHE; 3],
            &format!("--min-prefill-tokens 500 {policy}"),
        )
        .await;
        for (tokens, transfers, skipped) in [(3000, 1, 0.0), (3200, 1, 1.0), (4500, 2, 1.0)] {
            complete(&cluster, 1, tokens).await;
            assert_eq!(leg_count(&cluster.prefill), transfers, "{policy} {tokens}");
            assert_eq!(cluster.proxy.metric(SKIPPED).await, skipped);
        }
        assert!(cluster.decode.iter().any(|sim| legs(sim).len() == 3));
    }
}

#[tokio::test]
async fn a_prompt_that_is_still_in_prefill_does_not_count_as_cached_on_decode() {
    let cluster = start(
        &["--prefill-ms 600000"],
        &[CACHE],
        "--min-prefill-tokens 500",
    )
    .await;
    tokio::select! {
        () = until_legs(&cluster.prefill[0], 3) => {}
        _ = join_all([(); 3].map(|()| complete(&cluster, 1, 3000))) => panic!("prefill was skipped"),
    }
    assert_eq!(leg_count(&cluster.decode), 0);
}

#[tokio::test]
async fn with_events_a_follow_up_goes_to_the_decode_slot_that_need_fetch_least() {
    let decode = format!("{CACHE} --kv-events");
    let cluster = start(&[""], &[&*decode; 4], "").await;
    cluster
        .proxy
        .until_metric("pdproxy_kv_event_sources_connected", 4.0)
        .await;
    for tokens in [2000, 2500] {
        for topic in 0..5 {
            complete(&cluster, topic, tokens).await;
        }
    }
    let fetched = cluster
        .decode
        .iter()
        .map(|sim| sim.observed().tokens_fetched.get());
    let fetched: u64 = fetched.sum();
    assert!((5 * 2400..5 * 2700).contains(&fetched), "{fetched}");
}

#[tokio::test]
async fn a_slow_prefill_worker_is_not_chosen_while_a_fast_one_is_idle() {
    let slow = "--prefill-ms 500";
    let cluster = start(&["", slow], &[""], "").await;
    let topics = std::cell::Cell::new(0);
    // By chance alone, twenty prompts in a row would miss it once in a million times.
    eventually("new prompts avoid the slow worker", async || {
        let before = legs(&cluster.prefill[1]).len();
        for _ in 0..20 {
            complete(&cluster, topics.replace(topics.get() + 1), 10_000).await;
        }
        legs(&cluster.prefill[1]).len() == before
    })
    .await;
}
