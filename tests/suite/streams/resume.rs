//! Streams that go on after their worker has broken them off.

use futures_util::{StreamExt, stream};

use crate::support::*;

/// Streams are cut again and again here, which would otherwise eject the worker.
const RESUME: &str = "--resume-streams --disable-circuit-breaker";
const SECRET: &str = "The password is swordfish.";
const APIS: [Api; 2] = [Api::Completions, Api::Chat];

fn body_with(api: Api, prompt: &str, tokens: u64, more: Value) -> Value {
    let usage = json!({"stream_options": {"include_usage": true}});
    with(with(request_body(api, prompt, tokens, true), usage), more)
}

/// Decode cuts the request's streams after these numbers of bytes.
async fn cut(proxy: &Proxy, api: Api, body: &Value, cuts: &[usize]) -> Generated {
    let cuts: Vec<_> = cuts.iter().map(usize::to_string).collect();
    let cuts = format!("{} case-{}", cuts.join(" "), fastrand::u64(..));
    let line = format!("POST {}", api.path());
    let headers = [("x-sim-cuts", cuts.trim())];
    proxy
        .send(&line, &headers, body.to_string())
        .await
        .generated()
        .await
}

/// The stream as decode would send it to the proxy.
async fn with_ids(cluster: &Cluster, api: Api, body: &Value) -> String {
    let mut body = body.clone();
    body["return_token_ids"] = true.into();
    cluster.proxy.post(api.path(), &body).await.text().await
}

fn after_events(stream: &str, count: usize) -> usize {
    stream
        .split_inclusive("\n\n")
        .take(count)
        .map(str::len)
        .sum()
}

/// All that a client can tell about a stream, apart from how its text is divided.
fn summary(generated: &Generated) -> Value {
    let all = |path| -> Vec<_> {
        let values = generated.parts.iter().filter_map(|part| part.pointer(path));
        values.filter(|value| !value.is_null()).collect()
    };
    let mut ids = all("/id");
    ids.dedup();
    let token_ids = all("/choices/0/token_ids")
        .into_iter()
        .flat_map(|ids| ids.as_array().unwrap());
    json!({
        "text": generated.text, "ids": ids.len(), "is_whole": generated.ending == Ending::Finished,
        "roles": all("/choices/0/delta/role"), "finish_reasons": all("/choices/0/finish_reason"),
        "usage": (["/usage/prompt_tokens", "/usage/completion_tokens", "/usage/total_tokens"].map(all)),
        "prompt_ids": (["/prompt_token_ids", "/choices/0/prompt_token_ids"].map(all)),
        "token_ids": token_ids.collect::<Vec<_>>(),
    })
}

async fn results(proxy: &Proxy, result: &str) -> f64 {
    proxy
        .metric(&format!("pdproxy_stream_resumes_total result={result}"))
        .await
}

/// Returns how many of the streams were cut, and how many of those ended in an error.
async fn cut_at_every_byte(api: Api, seed: u64, has_stop: bool) -> (usize, usize) {
    // Each shard's retry budget covers 512 resumes.
    let flags = format!("{RESUME} --shards 8");
    let cluster = cluster(Mode::NixlPull, &[""], &["--multibyte"], &flags).await;
    let (proxy, mut rng) = (&cluster.proxy, fastrand::Rng::with_seed(seed));
    let mut body = body_with(api, &format!("{SECRET} {}", rng.u32(..)), 10, json!({}));
    if has_stop {
        let text: Vec<_> = cut(proxy, api, &body, &[]).await.text.chars().collect();
        let start = text.len() - rng.usize(3..5);
        body["stop"] = json!(["never", text[start..start + 3].iter().collect::<String>()]);
    }
    let unbroken = cut(proxy, api, &body, &[]).await;
    assert!(!unbroken.text.is_ascii(), "{unbroken:?}");
    let length = with_ids(&cluster, api, &body).await.len();
    let check = async |byte| {
        let generated = cut(proxy, api, &body, &[byte]).await;
        let has_failed = matches!(generated.ending, Ending::Error(_));
        match has_failed {
            true => assert!(unbroken.text.starts_with(&generated.text), "{generated:?}"),
            false => assert_eq!(summary(&generated), summary(&unbroken), "cut at {byte}"),
        }
        usize::from(has_failed)
    };
    let errors: Vec<_> = stream::iter(0..length)
        .map(&check)
        .buffered(16)
        .collect()
        .await;
    let errors = errors.iter().sum();
    assert_eq!(results(proxy, "no_safe_cut").await, errors as f64);
    cluster.until_settled().await;
    (length, errors)
}

#[tokio::test]
async fn a_stream_that_is_cut_at_any_byte_reads_as_an_unbroken_one() {
    for (api, seed) in APIS.into_iter().zip(1..) {
        assert_eq!(cut_at_every_byte(api, seed, false).await.1, 0, "{api:?}");
    }
}

#[tokio::test]
async fn with_stop_strings_a_cut_at_any_byte_loses_no_text_and_misses_no_stop() {
    for (api, seed) in APIS.into_iter().zip(3..) {
        let (cuts, errors) = cut_at_every_byte(api, seed, true).await;
        assert!(errors * 5 < cuts, "{api:?}: {errors} of {cuts}");
    }
}

/// Without this, the tests above could not notice a leak.
#[tokio::test]
async fn the_simulator_leaks_a_prompt_that_ends_inside_a_character() {
    let cluster = cluster(Mode::NixlPull, &[""], &["--multibyte"], "").await;
    let mut body = body_with(
        Api::Completions,
        SECRET,
        20,
        json!({"return_token_ids": true}),
    );
    let parts = cut(&cluster.proxy, Api::Completions, &body, &[])
        .await
        .parts;
    let choices: Vec<_> = parts.iter().map(|part| &part["choices"][0]).collect();
    let mut ids = choices[0]["prompt_token_ids"].as_array().unwrap().clone();
    let silent = choices
        .iter()
        .position(|choice| choice["text"] == "")
        .unwrap();
    ids.extend(
        choices[..=silent]
            .iter()
            .map(|choice| choice["token_ids"][0].clone()),
    );
    body["prompt"] = ids.into();
    assert!(
        cut(&cluster.proxy, Api::Completions, &body, &[])
            .await
            .text
            .contains(SECRET)
    );
}

#[tokio::test]
async fn every_kind_of_break_is_resumed_on_another_worker_with_every_connector() {
    for mode in ALL_MODES {
        let flags = format!("{RESUME} --stream-idle-timeout-secs 1");
        let cluster = cluster(mode, &["--cached-tokens 3"], &["", ""], &flags).await;
        let faults = [
            Fault::CutMidEvent,
            Fault::EndEarly,
            Fault::ErrorMidStream,
            Fault::StallMidStream,
        ];
        for (fault, api) in faults.into_iter().zip(APIS.into_iter().cycle()) {
            let body = body_with(api, SECRET, 6, json!({"min_tokens": 5}));
            cluster.decode[0].fail(fault).await;
            let before = results(&cluster.proxy, "ok").await;
            while results(&cluster.proxy, "ok").await == before {
                let generated = cut(&cluster.proxy, api, &body, &[]).await;
                assert_eq!(
                    generated.text,
                    expected_text(api, &body, 6),
                    "{mode:?} {fault:?}"
                );
                let usage = &generated.parts.last().unwrap()["usage"];
                assert_eq!(usage["completion_tokens"], 6);
                assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], 3);
            }
            assert_eq!(last_leg(&cluster.decode[1]).json()["min_tokens"], 3);
            cluster.decode[0].heal();
        }
        cluster.until_settled().await;
    }
}

#[tokio::test]
async fn a_stream_outlives_its_worker_and_is_logged_and_counted_once() {
    let flags = "--resume-streams --access-log";
    let mut cluster = cluster(Mode::Read, &[""], &["--step-ms 3600000", ""], flags).await;
    drain_by_api(&cluster.proxy, &cluster.decode[1]).await;
    let body = request_body(Api::Chat, SECRET, 9, true);
    let reply = cluster.proxy.post(Api::Chat.path(), &body).await;
    let id = reply.header("x-request-id").unwrap().to_owned();
    undrain(&cluster.proxy, &cluster.decode[1]).await;
    cluster.decode[0].kill();
    assert_eq!(
        reply.generated().await.text,
        expected_text(Api::Chat, &body, 9)
    );

    cluster.proxy.process.logs("resumes=1").await;
    let log = cluster.proxy.process.log();
    let lines: Vec<_> = log
        .lines()
        .filter(|line| line.contains("/v1/chat"))
        .collect();
    assert!(
        matches!(lines[..], [line] if line.contains(&id) && line.contains("attempts=2")),
        "{log}"
    );
    assert!(!log.contains("swordfish"));
    let metrics = cluster.proxy.metrics().await;
    for series in [
        "pdproxy_requests_total route=/v1/chat/completions",
        "pdproxy_requests_total route=/v1/chat/completions outcome=ok",
        "pdproxy_time_to_first_token_seconds_count",
        "pdproxy_stream_pause_seconds_count",
        "vllm_router_pd_requests_total",
    ] {
        assert_eq!(metrics.sum(series), 1.0, "{series}");
    }
}

#[tokio::test]
async fn a_request_is_resumed_twice_and_no_more() {
    let cluster = pair(Mode::NixlPull, RESUME).await;
    let (api, body) = (Api::Chat, body_with(Api::Chat, SECRET, 30, json!({})));
    let byte = after_events(&with_ids(&cluster, api, &body).await, 5);
    let unbroken = cut(&cluster.proxy, api, &body, &[]).await;
    assert_eq!(
        summary(&cut(&cluster.proxy, api, &body, &[byte; 2]).await),
        summary(&unbroken)
    );
    let generated = cut(&cluster.proxy, api, &body, &[byte; 3]).await;
    assert!(
        matches!(generated.ending, Ending::Error(_)) && unbroken.text.starts_with(&generated.text)
    );
    assert_eq!(results(&cluster.proxy, "limit").await, 1.0);
    cluster.until_settled().await;
}

#[tokio::test]
async fn a_client_that_asks_for_ids_gets_each_once_and_the_default_limit_holds() {
    let cluster = pair(Mode::NixlPull, RESUME).await;
    for api in APIS {
        let more = json!({"return_token_ids": true, "max_tokens": null});
        let body = body_with(api, SECRET, 16, more);
        let byte = after_events(&with_ids(&cluster, api, &body).await, 4);
        let resumed = summary(&cut(&cluster.proxy, api, &body, &[byte]).await);
        assert_eq!(resumed["token_ids"].as_array().unwrap().len(), 16);
        assert_eq!(
            resumed,
            summary(&cut(&cluster.proxy, api, &body, &[]).await)
        );
    }
    assert_eq!(results(&cluster.proxy, "ok").await, 2.0);
}

#[tokio::test]
async fn what_cannot_be_resumed_exactly_ends_in_an_error_that_is_counted_by_reason() {
    let cluster = pair(Mode::NixlPull, RESUME).await;
    for (api, more, reason) in [
        (Api::Messages, json!({}), "api"),
        (Api::Chat, json!({"n": 2}), "several_sequences"),
        (Api::Chat, json!({"presence_penalty": 0.5}), "penalty"),
        (
            Api::Chat,
            json!({"response_format": {"type": "json_object"}}),
            "grammar",
        ),
        (Api::Completions, json!({"logprobs": 0}), "other_setting"),
    ] {
        cluster.decode[0].fail_once(Fault::CutMidEvent);
        let generated = cut(&cluster.proxy, api, &body_with(api, SECRET, 9, more), &[]).await;
        assert!(matches!(generated.ending, Ending::Error(_)), "{reason}");
        assert_eq!(results(&cluster.proxy, reason).await, 1.0, "{reason}");
        assert!(last_leg(&cluster.decode[0]).json()["return_token_ids"].is_null());
    }
}

#[tokio::test]
async fn nothing_is_relayed_from_a_worker_that_ignores_the_ids() {
    let old = &["--vllm-version 0.26.0"];
    let cluster = cluster(Mode::NixlPull, old, old, RESUME).await;
    cluster.decode[0].fail_once(Fault::ErrorMidStream);
    let body = body_with(Api::Chat, SECRET, 9, json!({}));
    let generated = cut(&cluster.proxy, Api::Chat, &body, &[]).await;
    assert_eq!(generated.text, expected_text(Api::Chat, &body, 2));
    let is_workers_own = |error: &Value| error["error"]["message"] == "Internal server error";
    assert!(matches!(&generated.ending, Ending::Error(error) if is_workers_own(error)));
    assert_eq!(results(&cluster.proxy, "ids_ignored").await, 1.0);
    cluster.until_settled().await;
}

#[tokio::test]
async fn other_weights_never_finish_an_answer() {
    let (old, new) = ("--root /v1 --step-ms 3600000", "--root /v2 --weights 2");
    let mut cluster = cluster(Mode::Read, &[old, new], &[old, new], RESUME).await;
    until_entry(&cluster.proxy, &cluster.decode[0], "group", "/v1").await;
    until_entry(&cluster.proxy, &cluster.decode[1], "group", "/v2").await;
    drain_by_api(&cluster.proxy, &cluster.decode[1]).await;
    let reply = cluster.complete(true).await;
    undrain(&cluster.proxy, &cluster.decode[1]).await;
    cluster.decode[0].kill();
    assert!(matches!(reply.generated().await.ending, Ending::Error(_)));
    assert_eq!(results(&cluster.proxy, "no_answer").await, 1.0);
}

#[tokio::test]
async fn kept_ids_count_against_the_budget_and_yield_to_new_requests() {
    let flags = format!("{RESUME} --max-buffered-bytes 4000");
    let cluster = cluster(Mode::NixlPull, &[""], &[""], &flags).await;
    let body = body_with(Api::Completions, SECRET, 1000, json!({}));
    let stream = with_ids(&cluster, Api::Completions, &body).await;
    for (events, result) in [(990, "memory"), (10, "ok")] {
        let mut body = body.clone();
        body["max_tokens"] = (events + 5).into();
        let generated = cut(
            &cluster.proxy,
            Api::Completions,
            &body,
            &[after_events(&stream, events)],
        )
        .await;
        assert_eq!(summary(&generated)["token_ids"], json!([]));
        assert_eq!(results(&cluster.proxy, result).await, 1.0, "{result}");
    }
    cluster.until_settled().await;
}

#[tokio::test]
async fn a_client_that_leaves_during_the_pause_leaves_nothing_behind() {
    for mode in MODES {
        let cluster = cluster(mode, &["--prefill-ms 300"], &[""], RESUME).await;
        cluster.decode[0].fail_once(Fault::EndEarly);
        let client = begin(&cluster.proxy, 9, true).await;
        let is_resumed = |leg: &Leg| leg.json()["prompt"].is_array();
        eventually("prefill has the new leg", async || {
            legs(&cluster.prefill[0]).iter().any(is_resumed)
        })
        .await;
        drop(client);
        cluster.until_settled().await;
    }
}

#[tokio::test]
async fn a_fleet_without_disaggregation_resumes_too() {
    let layout = Layout(vec![worker(Role::Regular, Mode::NixlPull, "")]);
    let cluster = Cluster::launch(binary(), layout, RESUME)
        .await
        .ready()
        .await;
    for api in APIS {
        cluster.decode[0].fail_once(Fault::CutMidEvent);
        cluster.assert_serves(api, true).await;
    }
    assert_eq!(results(&cluster.proxy, "ok").await, 2.0);
}
