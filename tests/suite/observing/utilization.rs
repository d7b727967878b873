//! The signal that tells an autoscaler which role is short.

use std::convert::Infallible;

use futures_util::future::join_all;

use crate::support::*;

/// Prefill takes 100 ms for a long prompt, and decode has room for eight of them.
const PREFILL: &str = "--cache-tokens 100000 --token-us 50";
const DECODE: &str = "--blocks 1024 --step-ms 5";
const CLIENTS: usize = 16;
/// The threshold in `deploy/keda.yaml`.
const TARGET: f64 = 0.7;

async fn keep_busy(proxy: &Proxy, prompt_tokens: usize, output_tokens: u64) {
    let client = async || -> Infallible {
        loop {
            let prompt: String = (0..4 * prompt_tokens)
                .map(|_| fastrand::lowercase())
                .collect();
            let body = request_body(Api::Completions, &prompt, output_tokens, true);
            proxy.post("/v1/completions", &body).await.text().await;
        }
    };
    join_all((0..CLIENTS).map(|_| client())).await;
}

/// The utilization of prefill and of decode, once either has passed the target.
async fn first_over_target(cluster: &Cluster) -> [f64; 2] {
    let mut ratios = [0.0; 2];
    eventually("a role is over its target", async || {
        let metrics = cluster.proxy.metrics().await;
        let ratio = |role| {
            metrics.find(&format!(
                "pdproxy_role_utilization_ratio model=sim role={role}"
            ))
        };
        ratios = ["prefill", "decode"].map(|role| ratio(role).unwrap_or(0.0));
        ratios.iter().any(|&ratio| ratio > TARGET)
    })
    .await;
    ratios
}

/// Also returns the share of decode's cache that it then reports as used.
async fn measure(
    mode: Mode,
    prompt_tokens: usize,
    output_tokens: u64,
    flags: &str,
) -> ([f64; 2], f64) {
    let cluster = cluster(mode, &[PREFILL], &[DECODE], flags).await;
    cluster
        .proxy
        .until_metric("pdproxy_role_utilization_ratio", 0.0)
        .await;
    tokio::select! {
        ratios = first_over_target(&cluster) => (ratios, cluster.decode[0].observed().blocks_used.get() as f64 / 1024.0),
        () = keep_busy(&cluster.proxy, prompt_tokens, output_tokens) => unreachable!(),
    }
}

#[tokio::test]
async fn long_prompts_call_for_prefill_although_decode_looks_full() {
    // The scheduler keeps most of these requests off decode, which then does not look full.
    let (write, read, scheduled) = tokio::join!(
        measure(Mode::Write, 2000, 2, "--place-at-once"),
        measure(Mode::Read, 2000, 2, ""),
        measure(Mode::Write, 2000, 2, "")
    );
    for ([prefill, decode], _) in [write, read, scheduled] {
        assert!(
            prefill > TARGET && decode < TARGET / 2.0,
            "{write:?} {read:?} {scheduled:?}"
        );
    }
    assert!(write.1 > TARGET, "{write:?}");
}

#[tokio::test]
async fn long_answers_call_for_decode() {
    let (write, read) = tokio::join!(
        measure(Mode::Write, 100, 1500, ""),
        measure(Mode::Read, 100, 1500, "")
    );
    for ([prefill, decode], _) in [write, read] {
        assert!(
            decode > TARGET && prefill < TARGET / 2.0,
            "{write:?} {read:?}"
        );
    }
}
