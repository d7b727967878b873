//! Requests for several sequences, which keep their transfer.

use std::collections::BTreeMap;

use crate::support::*;

/// The text of each choice, in the order of their numbers, which must begin at 0.
fn texts(generated: &Generated) -> Vec<String> {
    let mut texts = BTreeMap::<_, String>::new();
    for choice in generated
        .parts
        .iter()
        .flat_map(|part| part["choices"].as_array().unwrap())
    {
        *texts.entry(choice["index"].as_u64().unwrap()).or_default() +=
            choice["text"].as_str().unwrap();
    }
    assert!(texts.keys().copied().eq(0..texts.len() as u64), "{texts:?}");
    texts.into_values().collect()
}

fn body(prompt: Value, choices: usize, stream: bool) -> Value {
    let options = stream.then(|| json!({"include_usage": true}));
    json!({"prompt": prompt, "n": choices, "max_tokens": 3, "stream": stream, "stream_options": options})
}

fn expected(prompts: &[Value], choices: usize) -> Vec<String> {
    let text = |prompt| expected_text(Api::Completions, &json!({"prompt": prompt}), 3);
    prompts
        .iter()
        .flat_map(|prompt| vec![text(prompt); choices])
        .collect()
}

#[tokio::test]
async fn several_choices_share_one_hand_off_on_one_rank() {
    for mode in ALL_MODES {
        let cluster = cluster(mode, &[""], &[&format!("{CACHE} --dp 2")], "").await;
        let decode = cluster.decode[0].observed();
        for stream in [true, false] {
            let prompt = json!(format!("{stream} ").repeat(1000));
            let reply = cluster
                .proxy
                .post("/v1/completions", &body(prompt.clone(), 4, stream))
                .await;
            assert_eq!(
                texts(&reply.generated().await),
                expected(&[prompt], 4),
                "{mode:?}"
            );
            let [.., warming, whole] = &legs(&cluster.decode[0])[..] else {
                panic!("decode has had no two legs")
            };
            assert_eq!(
                warming.header("x-data-parallel-rank"),
                whole.header("x-data-parallel-rank")
            );
        }
        assert_eq!(decode.transfers.get(), 2, "{mode:?}");
        assert!(decode.tokens_computed.get() < 50, "{mode:?}");
        cluster.until_settled().await;
    }
}

#[tokio::test]
async fn decode_serves_several_choices_alone_where_a_hand_off_would_not_help() {
    for (decode_flags, words, has_prefill) in [
        ("", 10, true),
        ("--no-prefix-caching", 1000, true),
        ("", 1000, false),
    ] {
        let cluster = cluster(Mode::Read, &[""], &[decode_flags], "").await;
        until_read_again(&cluster.decode[0]).await;
        if !has_prefill {
            drain_by_api(&cluster.proxy, &cluster.prefill[0]).await;
        }
        let prompt = json!("word ".repeat(words));
        let reply = cluster
            .proxy
            .post("/v1/completions", &body(prompt.clone(), 2, false))
            .await;
        assert_eq!(texts(&reply.generated().await), expected(&[prompt], 2));
        assert_eq!(
            cluster
                .proxy
                .metric("pdproxy_decode_only_total reason=n")
                .await,
            1.0
        );
    }
}

#[tokio::test]
async fn each_prompt_of_a_list_gets_a_hand_off_and_the_answers_are_merged() {
    let texts_of = ["one", "a \"second\", [two]", "三"]
        .map(Value::from)
        .to_vec();
    let ids = vec![json!([1, 2, 3]), json!([4]), json!([5, 6])];
    for mode in ALL_MODES {
        let cluster = cluster(mode, &["", ""], &["", "--step-ms 5"], "").await;
        for (prompts, prompt_tokens) in [(&texts_of, 7), (&ids, 6)] {
            for (choices, stream) in [(1, false), (1, true), (2, false), (2, true)] {
                let reply = cluster
                    .proxy
                    .post("/v1/completions", &body(json!(prompts), choices, stream))
                    .await;
                let generated = reply.generated().await;
                assert_eq!(generated.ending, Ending::Finished);
                assert_eq!(texts(&generated), expected(prompts, choices), "{mode:?}");
                let (last, others) = generated.parts.split_last().unwrap();
                assert!(
                    others
                        .iter()
                        .all(|part| part["id"] == last["id"] && part["usage"].is_null())
                );
                assert_eq!(last["usage"]["prompt_tokens"], prompt_tokens);
                assert_eq!(last["usage"]["completion_tokens"], 9 * choices);
            }
        }
        let transfers = cluster
            .decode
            .iter()
            .map(|sim| sim.observed().transfers.get());
        assert_eq!(transfers.sum::<u64>(), 12);
        cluster.until_settled().await;
        let requests = "pdproxy_requests_total route=/v1/completions";
        cluster
            .proxy
            .until_metric(&format!("{requests} outcome=ok"), 8.0)
            .await;
        assert_eq!(cluster.proxy.metric(requests).await, 8.0);
    }
}

#[tokio::test]
async fn at_most_64_prompts_run_at_once_and_all_end_when_the_client_leaves() {
    let cluster = cluster(Mode::Read, &[""], &["--step-ms 3600000"], "").await;
    let prompts: Vec<_> = (0..200).map(|index| format!("prompt {index}")).collect();
    let reply = cluster
        .proxy
        .post("/v1/completions", &body(json!(prompts), 1, true))
        .await;
    let decode = cluster.decode[0].observed();
    eventually("64 are running", async || {
        decode.tokens_generated.get() >= 64
    })
    .await;
    drop(reply);
    cluster.until_settled().await;
    assert_eq!(leg_count(&cluster.prefill), 64);
}

#[tokio::test]
async fn one_prompt_that_fails_fails_the_list() {
    let cluster = cluster(Mode::Read, &["--max-model-len 50"], &[""], "").await;
    let too_long = body(json!(["short", "long ".repeat(100)]), 1, false);
    let message = cluster
        .proxy
        .post("/v1/completions", &too_long)
        .await
        .error(400)
        .await;
    assert!(message.contains("max_model_len"), "{message}");

    // A clean-up's leg could otherwise draw the fault.
    cluster.until_settled().await;
    cluster.decode[0].fail_once(Fault::CutMidEvent);
    let reply = cluster
        .proxy
        .post("/v1/completions", &body(json!(["a", "b"]), 1, true))
        .await;
    assert!(matches!(reply.generated().await.ending, Ending::Error(_)));
    cluster.until_settled().await;
}

#[tokio::test]
async fn a_prompt_of_a_list_is_resumed_by_itself() {
    let cluster = pair(Mode::Write, "--resume-streams").await;
    cluster.decode[0].fail_once(Fault::CutMidEvent);
    let prompts = ["a", "b"].map(Value::from);
    let reply = cluster
        .proxy
        .post("/v1/completions", &body(json!(prompts), 1, true))
        .await;
    assert_eq!(texts(&reply.generated().await), expected(&prompts, 1));
    assert_eq!(
        cluster
            .proxy
            .metric("pdproxy_stream_resumes_total result=ok")
            .await,
        1.0
    );
}
