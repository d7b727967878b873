//! The cache hits that the proxy predicted, beside those that prefill really had.

use crate::support::*;

const FLAGS: &str = "--policy cache_aware --routing-headers";
const HITS: &str = "pdproxy_prefill_cached_tokens_total";

/// Sends the same long prompt each time, and returns the prediction.
async fn predict(cluster: &Cluster) -> f64 {
    let body = request_body(Api::Completions, &"word ".repeat(1000), 2, false);
    let reply = cluster.proxy.post("/v1/completions", &body).await;
    assert_eq!(reply.status, 200);
    let header = reply.header("x-pdproxy-predicted-cached-tokens");
    header.unwrap().parse().unwrap()
}

#[tokio::test]
async fn predicted_hits_are_exported_beside_prefills_own_count() {
    for mode in [Mode::NixlPull, Mode::Write, Mode::Mooncake] {
        let cluster = cluster(mode, &["--cached-tokens 48"], &[""], FLAGS).await;
        assert_eq!(predict(&cluster).await, 0.0);
        let predicted = predict(&cluster).await;
        assert!(predicted > 500.0, "{mode:?}: {predicted}");
        for (source, tokens) in [("actual", 96.0), ("predicted", predicted)] {
            let selector = format!("{HITS} source={source}");
            cluster.proxy.until_metric(&selector, tokens).await;
        }
    }
}

#[tokio::test]
async fn a_prefill_that_gives_no_count_adds_to_neither_side() {
    let old = ["--vllm-version 0.26.0 --no-prompt-tokens-details"];
    let cluster = cluster(Mode::NixlPull, &old, &old, FLAGS).await;
    predict(&cluster).await;
    assert!(predict(&cluster).await > 500.0);
    assert_eq!(cluster.proxy.metrics().await.find(HITS), None);
}
