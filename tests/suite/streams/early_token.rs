//! `--early-first-token`.

use crate::support::*;

const FLAG: &str = "--early-first-token";
const RESULTS: &str = "pdproxy_early_first_tokens_total";
const APIS: [Api; 2] = [Api::Completions, Api::Chat];

async fn count(cluster: &Cluster, result: &str) -> f64 {
    cluster
        .proxy
        .metric(&format!("{RESULTS} result={result}"))
        .await
}

/// All that a client can tell of a stream, however its text was divided.
fn gist(stream: &Generated) -> Value {
    let parts = &stream.parts;
    let all = |pointer| {
        let values = parts.iter().filter_map(|part| part.pointer(pointer));
        values.filter(|value| !value.is_null()).collect::<Vec<_>>()
    };
    assert!(
        parts
            .iter()
            .all(|part| part["id"] == parts[0]["id"] && part["object"] == parts[0]["object"])
    );
    assert!(!parts[0]["id"].as_str().unwrap().contains("addr"));
    let places = [
        "/usage",
        "/choices/0/delta/role",
        "/choices/0/finish_reason",
        "/choices/0/token_ids",
        "/choices/0/prompt_token_ids",
        "/prompt_token_ids",
    ];
    json!([
        stream.text,
        stream.ending == Ending::Finished,
        parts[0]["object"],
        places.map(all)
    ])
}

#[tokio::test]
async fn the_first_token_comes_while_decode_has_not_begun() {
    for (mode, api) in [Mode::NixlPull, Mode::Read].into_iter().zip(APIS) {
        let cluster = routed(mode, &[""], &["--queue-ms 600000"], FLAG).await;
        let body = request_body(api, "hello", 5, true);
        let mut reply = cluster.proxy.post(api.path(), &body).await;
        assert!(
            placed(&reply, "decode")
                .0
                .starts_with(&cluster.decode[0].config.address().to_string())
        );
        let first = reply.chunk().await.unwrap().unwrap();
        let first = Generated::parse(str::from_utf8(&first).unwrap(), true);
        assert_eq!(first.text, expected_text(api, &body, 1));
        until_legs(&cluster.decode[0], 1).await;
        assert_eq!(last_leg(&cluster.decode[0]).json()["max_tokens"], 4);
        drop(reply);
        cluster.until_settled().await;
    }
}

#[tokio::test]
async fn serial_write_sends_the_token_unless_it_would_fill_a_block() {
    let cluster = pair(Mode::Write, &format!("{FLAG} --write-order serial")).await;
    let block = u64::from(cluster.decode[0].config.format.block_size);
    for length in block..2 * block {
        let body = json!({"prompt": Vec::from_iter(1..=length), "max_tokens": 5, "stream": true});
        right_answer(&cluster.proxy, Api::Completions, &body, 5).await;
    }
    cluster.assert_serves(Api::Chat, false).await;
    assert_eq!(
        [
            count(&cluster, "ok").await,
            count(&cluster, "workers").await
        ],
        [block as f64 - 1.0, 1.0]
    );
    cluster.until_settled().await;
}

#[tokio::test]
async fn streams_equal_the_ordinary_ones() {
    let settings = [
        json!({}),
        json!({"stream_options": {"include_usage": true}}),
        json!({"return_token_ids": true}),
        json!({"min_tokens": 3, "temperature": 0, "seed": 1}),
    ];
    for (mode, workers, flags) in [
        (Mode::NixlPull, "", ""),
        (Mode::NixlPull, "--multibyte", "--resume-streams"),
        (Mode::Read, "--multibyte", "--sse-keep-alive-secs 100"),
    ] {
        let ordinary = cluster(mode, &[workers], &[workers], "").await;
        let early = cluster(mode, &[workers], &[workers], &format!("{FLAG} {flags}")).await;
        for number in 0..64 {
            let (api, more) = (
                APIS[number % 2],
                settings[number / 2 % settings.len()].clone(),
            );
            let mut body = with(
                request_body(api, &format!("prompt {number}"), 12, true),
                more,
            );
            let ask = async |cluster: &Cluster, body: &Value| {
                cluster.proxy.post(api.path(), body).await.generated().await
            };
            let text = ask(&ordinary, &body).await.text;
            if number % 3 == 0 {
                // Some of these begin in the first token.
                body["stop"] = text
                    .chars()
                    .skip(number % 9)
                    .take(4)
                    .collect::<String>()
                    .into();
            }
            assert_eq!(
                gist(&ask(&early, &body).await),
                gist(&ask(&ordinary, &body).await),
                "{body}"
            );
        }
        assert!(count(&early, "ok").await >= 8.0);
        let other = if workers.is_empty() {
            "stop"
        } else {
            "partial_character"
        };
        assert!(count(&early, other).await > 0.0);
        assert_eq!(
            early
                .proxy
                .metric("pdproxy_time_to_second_token_seconds_count")
                .await,
            count(&early, "ok").await
        );
        assert_eq!(
            early.proxy.metric("pdproxy_caches_abandoned_total").await,
            0.0
        );
        early.until_settled().await;
    }
}

#[tokio::test]
async fn workers_whose_token_may_be_wrong_serve_as_usual() {
    let fleets = [
        (Mode::NixlPull, "--drops-last-token", "shortened_prompt"),
        (Mode::NixlPull, "--hybrid", "shortened_prompt"),
        (Mode::Read, "--hybrid", "shortened_prompt"),
        (
            Mode::Read,
            "--hybrid --disable-log-stats",
            "shortened_prompt",
        ),
        (Mode::NixlPull, "--rust-frontend", "workers"),
        (Mode::NixlPush, "", "workers"),
        (Mode::Write, "", "workers"),
        (Mode::Mooncake, "", "workers"),
    ];
    for (mode, workers, reason) in fleets {
        let cluster = cluster(mode, &[workers], &[workers], FLAG).await;
        for api in APIS {
            cluster.assert_serves(api, true).await;
        }
        assert_eq!(count(&cluster, reason).await, 2.0, "{mode:?} {workers}");
    }
}

#[tokio::test]
async fn requests_that_decode_could_not_go_on_with_are_served_as_usual() {
    let cluster = cluster(Mode::NixlPull, &[""], &["--max-model-len 100"], FLAG).await;
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    let cases = [
        (Api::Messages, json!({}), "unresumable"),
        (Api::Chat, json!({"frequency_penalty": 1}), "unresumable"),
        (Api::Chat, json!({"tools": tools}), "tools"),
        (Api::Chat, json!({"logprobs": true}), "logprobs"),
        (Api::Chat, json!({"seed": 7}), "seed"),
    ];
    for (api, more, reason) in cases {
        let before = count(&cluster, reason).await;
        right_answer(
            &cluster.proxy,
            api,
            &with(request_body(api, "hello", 5, true), more),
            5,
        )
        .await;
        assert_eq!(count(&cluster, reason).await, before + 1.0);
    }
    for (tokens, status) in [(1, 200), (99, 400)] {
        let body = request_body(Api::Completions, "hello", tokens, true);
        assert_eq!(
            cluster
                .proxy
                .post(Api::Completions.path(), &body)
                .await
                .status,
            status
        );
    }
    assert_eq!(
        [count(&cluster, "length").await, count(&cluster, "ok").await],
        [2.0, 0.0]
    );
}

/// Otherwise the tokens that are turned down would be rarer than the model makes them.
#[tokio::test]
async fn decode_draws_a_token_that_was_turned_down_from_the_same_seed() {
    let cluster = pair(Mode::NixlPull, FLAG).await;
    let body = request_body(Api::Completions, "hello", 5, true);
    let stop = expected_text(Api::Completions, &body, 1) + "never";
    for (more, is_turned_down) in [(json!({"stop": stop}), true), (json!({}), false)] {
        right_answer(
            &cluster.proxy,
            Api::Completions,
            &with(body.clone(), more),
            5,
        )
        .await;
        let [prefill, decode] =
            [&cluster.prefill, &cluster.decode].map(|sims| last_leg(&sims[0]).json());
        assert!(prefill["seed"].is_u64() && prefill["min_tokens"].is_null());
        assert_eq!(decode.get("seed"), is_turned_down.then(|| &prefill["seed"]));
    }
}

#[tokio::test]
async fn a_decode_that_fails_after_the_token_is_retried_unseen() {
    let flags = format!("{FLAG} --resume-streams --disable-circuit-breaker --count-tokens");
    for mode in [Mode::NixlPull, Mode::Read] {
        let cluster = cluster(mode, &[""], &["", ""], &flags).await;
        for fault in [
            Fault::Busy,
            Fault::Reset,
            Fault::ErrorBeforeOutput,
            Fault::CutMidEvent,
        ] {
            cluster.decode[0].fail_once(fault);
            for api in APIS {
                let body = with(
                    request_body(api, "12345678", 9, true),
                    json!({"stream_options": {"include_usage": true}}),
                );
                let stream = right_answer(&cluster.proxy, api, &body, 9).await;
                assert_eq!(gist(&stream)[3][0][0]["completion_tokens"], 9, "{fault:?}");
            }
        }
        assert_eq!(count(&cluster, "ok").await, 8.0);
        assert_eq!(
            cluster
                .proxy
                .metric("pdproxy_tenant_tokens_total kind=output")
                .await,
            72.0
        );
        assert_eq!(
            cluster.proxy.metric("pdproxy_worker_failures_total").await,
            4.0
        );
    }
}

#[tokio::test]
async fn if_no_decode_goes_on_the_stream_ends_with_an_error() {
    let cluster = pair(Mode::NixlPull, FLAG).await;
    cluster.decode[0].fail(Fault::ErrorBeforeOutput).await;
    let stream = cluster.complete(true).await.generated().await;
    assert!(matches!(stream.ending, Ending::Error(_)) && !stream.text.is_empty());
}
