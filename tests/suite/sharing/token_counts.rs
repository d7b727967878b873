//! Who used what: tokens by tenant and model.

use crate::support::*;

const COUNTED: &str = "pdproxy_tenant_tokens_total";
const ESTIMATED: &str = "pdproxy_tenant_estimated_tokens_total";
const PROMPT: &str = "a prompt that is long enough to be partly cached";

/// Prompt, cached and output tokens, once no request is open.
async fn totals(proxy: &Proxy, series: &str) -> [f64; 3] {
    proxy
        .until_metric("pdproxy_tenant_open_requests", 0.0)
        .await;
    let metrics = proxy.metrics().await;
    ["prompt", "cached", "output"].map(|kind| {
        let selector = format!("{series} tenant=default model=sim kind={kind}");
        metrics.find(&selector).unwrap_or(0.0)
    })
}

/// What one worker alone counts for this prompt.
async fn prompt_tokens(sim: &Sim, api: Api, prompt: &str) -> f64 {
    let (mut client, body) = (
        Client::connect(sim.config.address()).await.unwrap(),
        request_body(api, prompt, 1, false),
    );
    let reply = client
        .send(&format!("POST {}", api.path()), &[], body.to_string())
        .await;
    let usage = &reply.unwrap().json().await["usage"];
    usage["prompt_tokens"]
        .as_f64()
        .or(usage["input_tokens"].as_f64())
        .unwrap()
}

#[tokio::test]
async fn every_api_is_counted_from_the_workers_own_figures_streamed_or_not() {
    for (mode, decode) in [
        (Mode::Write, ""),
        (Mode::NixlPull, "--no-prompt-tokens-details"),
    ] {
        let cluster = cluster(mode, &["--cached-tokens 3"], &[decode], "--count-tokens").await;
        let mut expected = [0.0; 3];
        for (api, stream) in Api::ALL
            .into_iter()
            .flat_map(|api| [(api, true), (api, false)])
        {
            let body = request_body(api, PROMPT, 7, stream);
            right_answer(&cluster.proxy, api, &body, 7).await;
            let more = [
                prompt_tokens(&cluster.decode[0], api, PROMPT).await,
                3.0,
                7.0,
            ];
            expected = [0, 1, 2].map(|kind| expected[kind] + more[kind]);
            assert_eq!(
                totals(&cluster.proxy, COUNTED).await,
                expected,
                "{mode:?} {api:?} {stream}"
            );
        }
        assert_eq!(totals(&cluster.proxy, ESTIMATED).await, [0.0; 3]);
    }
}

#[tokio::test]
async fn a_client_gets_usage_only_if_it_asked_and_a_list_or_a_resumed_stream_counts_once() {
    let cluster = pair(
        Mode::NixlPull,
        "--count-tokens --resume-streams --disable-circuit-breaker",
    )
    .await;
    let one = prompt_tokens(&cluster.decode[0], Api::Completions, PROMPT).await;
    let mut prompts = 0.0;
    for (options, is_asked) in [
        (Value::Null, false),
        (json!({}), false),
        (json!({"include_usage": false}), false),
        (json!({"include_usage": true}), true),
    ] {
        for (prompt, count) in [(json!(PROMPT), 1.0), (json!([PROMPT, PROMPT]), 2.0)] {
            cluster.decode[0].fail_once(Fault::CutMidEvent);
            let body = json!({"prompt": prompt, "max_tokens": 6, "stream": true, "stream_options": options});
            let generated = cluster
                .proxy
                .post("/v1/completions", &body)
                .await
                .generated()
                .await;
            let has_usage = generated.parts.iter().any(|part| part["usage"].is_object());
            assert_eq!(
                (has_usage, generated.ending),
                (is_asked, Ending::Finished),
                "{body}"
            );
            prompts += count;
            assert_eq!(
                totals(&cluster.proxy, COUNTED).await,
                [prompts * one, 0.0, prompts * 6.0],
                "{body}"
            );
        }
    }
}

#[tokio::test]
async fn a_stream_without_an_end_is_estimated_and_no_label_comes_from_a_client() {
    let cluster = pair(Mode::Read, "--count-tokens").await;
    let unknown = json!({"prompt": "a", "model": "my-secret"});
    assert_eq!(
        cluster.proxy.post("/v1/completions", &unknown).await.status,
        404
    );
    cluster.until_settled().await;

    cluster.decode[0].fail_once(Fault::StallMidStream);
    let body = json!({"prompt": "word".repeat(100), "max_tokens": 9, "stream": true});
    let (mut reply, mut events) = (
        cluster.proxy.post("/v1/completions", &body).await,
        String::new(),
    );
    while events.matches("data:").count() < 2 {
        events += str::from_utf8(&reply.chunk().await.unwrap().unwrap()).unwrap();
    }
    drop(reply);
    assert_eq!(totals(&cluster.proxy, ESTIMATED).await, [100.0, 0.0, 2.0]);
    assert_eq!(totals(&cluster.proxy, COUNTED).await, [0.0; 3]);
    assert!(!cluster.proxy.metrics().await.0.contains("my-secret"));
}
