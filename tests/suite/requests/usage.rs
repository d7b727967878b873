//! `usage` gives prefill's cache hits, whatever decode was told.

use crate::support::*;

const HITS: u64 = 256;

/// Asserts the hits and the prompt's length that the client is told, in every API.
async fn assert_usage(cluster: &Cluster, case: &str) {
    let prompt = "word ".repeat(400);
    for (api, stream) in Api::ALL
        .into_iter()
        .flat_map(|api| [(api, false), (api, true)])
    {
        // The longer answer is not expected within the hold, so READ warms decode for it.
        for tokens in [1, 700] {
            let mut body = request_body(api, &prompt, tokens, stream);
            if stream {
                body["stream_options"] = json!({"include_usage": true});
            }
            let generated = right_answer(&cluster.proxy, api, &body, tokens).await;
            let mut parts = generated.parts.iter();
            let usage =
                parts.find_map(|part| part.get("usage").or(part.pointer("/response/usage")));
            let number = |path| {
                usage
                    .and_then(|usage| usage.pointer(path)?.as_u64())
                    .unwrap()
            };
            let (cached, total) = match api {
                Api::Messages => {
                    let cached = number("/cache_read_input_tokens");
                    (cached, cached + number("/input_tokens"))
                }
                Api::Responses => (
                    number("/input_tokens_details/cached_tokens"),
                    number("/input_tokens"),
                ),
                _ => (
                    number("/prompt_tokens_details/cached_tokens"),
                    number("/prompt_tokens"),
                ),
            };
            let expected_total = match api {
                Api::Generate | Api::NativeGenerate => 2000,
                Api::Chat | Api::Messages => 501,
                Api::Completions | Api::Responses => 500,
            };
            assert_eq!(
                (cached, total),
                (HITS, expected_total),
                "{case} {api:?} {stream} {tokens}"
            );
        }
    }
}

#[tokio::test]
async fn cached_tokens_are_prefills_with_every_connector_and_release() {
    for mode in ALL_MODES {
        for version in ["0.35.0", "0.26.0"] {
            let decode = format!("--vllm-version {version}");
            let prefill = format!("{decode} --cached-tokens {HITS}");
            let cluster = cluster(mode, &[&prefill], &[&decode], "").await;
            assert_usage(&cluster, &format!("{mode:?} {version}")).await;
        }
    }
}

#[tokio::test]
async fn usage_waits_for_a_prefill_that_answers_after_decode() {
    let prefill = format!("--cached-tokens {HITS} --answer-ms 100");
    assert_usage(&cluster(Mode::Write, &[&prefill], &[""], "").await, "late").await;
}

#[tokio::test]
async fn a_prefill_that_never_answers_holds_up_neither_the_tokens_nor_the_end() {
    let cluster = cluster(Mode::Write, &["--answer-ms 600000"], &[""], "").await;
    cluster.assert_serves(Api::Messages, true).await;
    cluster.assert_serves(Api::Chat, false).await;
}
