//! Whatever an engine did for a tenant is charged, and no tenant can avoid its limit.

use crate::{
    sharing::tenants::{TenantsFile, ask_as},
    support::*,
};

const ESTIMATED: &str = "pdproxy_tenant_estimated_tokens_total";
const OPEN: &str = "pdproxy_tenant_open_requests";

async fn estimated(proxy: &Proxy, kind: &str) -> f64 {
    proxy.until_metric(OPEN, 0.0).await;
    proxy.metric(&format!("{ESTIMATED} kind={kind}")).await
}

#[tokio::test]
async fn stream_options_that_could_hide_the_usage_are_refused() {
    let cluster = pair(Mode::Read, "--count-tokens").await;
    for options in [
        json!({"include_usage": 0}),
        json!({"padding": "x".repeat(5000)}),
    ] {
        let body = with(
            request_body(Api::Chat, "hello", 5, true),
            json!({"stream_options": options}),
        );
        let message = cluster
            .proxy
            .post(Api::Chat.path(), &body)
            .await
            .error(400)
            .await;
        assert!(message.contains("stream_options"), "{message}");
    }
    assert_eq!(leg_count(&cluster.prefill), 0);
}

#[tokio::test]
async fn of_many_prompts_that_upload_at_once_only_one_overdraws_the_bucket() {
    let file = TenantsFile::new("[tenants.a]\nkeys = ['a']\nmax_tokens_per_minute = 1000");
    let cluster = pair(Mode::Read, &file.flag()).await;
    let body = request_body(Api::Completions, &"word ".repeat(3000), 1, false).to_string();
    let head = format!(
        "{COMPLETIONS} HTTP/1.1\r\nx-api-key: a\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
        body.len()
    );
    let mut clients = Vec::new();
    for _ in 0..20 {
        clients.push(raw(cluster.proxy.ports.clients, &head).await);
    }
    cluster.proxy.until_metric(OPEN, 20.0).await;
    let mut served = 0;
    for mut client in clients {
        client.write_all(body.as_bytes()).await.unwrap();
        served += u32::from(until_closed(client).await.starts_with("HTTP/1.1 200"));
    }
    assert_eq!(served, 1);
}

#[tokio::test]
async fn a_background_response_is_open_until_it_ends_and_is_then_charged() {
    let file = TenantsFile::new("[tenants.a]\nkeys = ['a']\nmax_concurrent_requests = 1");
    let cluster = cluster(Mode::Read, &[""], &["--step-ms 5"], &file.flag()).await;
    let (proxy, api) = (&cluster.proxy, Api::Responses);
    let body = |tokens| {
        with(
            request_body(api, "hello", tokens, false),
            json!({"background": true}),
        )
    };
    assert_eq!(
        ask_as(proxy, "a", api, &body(30)).await.json().await["status"],
        "queued"
    );
    proxy
        .until_metric("pdproxy_tenant_tokens_total tenant=a kind=output", 30.0)
        .await;
    proxy.until_metric(OPEN, 0.0).await;

    let endless = ask_as(proxy, "a", api, &body(500_000)).await.json().await;
    assert_eq!(ask_as(proxy, "a", api, &body(1)).await.status, 429);
    let get = format!("GET /v1/responses/{}", endless["id"].as_str().unwrap());
    assert_eq!(
        proxy.send(&get, &[("x-api-key", "a")], "").await.status,
        200
    );
}

#[tokio::test]
async fn the_prompts_of_a_list_are_charged_although_its_last_one_fails() {
    let cluster = cluster(
        Mode::Read,
        &["--max-model-len 2000"],
        &[""],
        "--count-tokens",
    )
    .await;
    let prompts = [
        "word ".repeat(400),
        "word ".repeat(400),
        "word ".repeat(4000),
    ];
    let reply = cluster
        .proxy
        .post(
            "/v1/completions",
            &json!({"prompt": prompts, "max_tokens": 5}),
        )
        .await;
    assert_eq!(reply.status, 400);
    let estimated = estimated(&cluster.proxy, "prompt").await;
    let charged = estimated
        + cluster
            .proxy
            .metric("pdproxy_tenant_tokens_total kind=prompt")
            .await;
    assert!((1000.0..1100.0).contains(&charged), "{charged}");
}

#[tokio::test]
async fn an_aborted_prompt_that_looks_like_base64_is_charged_as_text() {
    let cluster = pair(Mode::Read, "--count-tokens").await;
    cluster.prefill[0].fail_once(Fault::StallBeforeHeaders);
    let body = request_body(Api::Chat, &"QUJD".repeat(10_000), 5, true);
    tokio::select! {
        _ = cluster.proxy.post(Api::Chat.path(), &body) => panic!("it was answered"),
        () = until_legs(&cluster.prefill[0], 1) => {}
    }
    assert!(estimated(&cluster.proxy, "prompt").await >= 10_000.0);
}

#[tokio::test]
async fn a_client_that_leaves_an_answer_that_is_no_stream_pays_for_the_time_that_decode_ran() {
    let cluster = cluster(Mode::NixlPull, &[""], &["--step-ms 2"], "--count-tokens").await;
    let client = begin(&cluster.proxy, 500_000, false).await;
    until_legs(&cluster.decode[0], 1).await;
    // This one shows the worker's pace, and runs for less time than the first.
    let body = request_body(Api::Completions, "hello", 100, false);
    right_answer(&cluster.proxy, Api::Completions, &body, 100).await;
    drop(client);
    assert!(estimated(&cluster.proxy, "output").await >= 99.0);
}

#[tokio::test]
async fn a_stream_that_shows_no_progress_is_charged_by_its_time_too() {
    let cluster = cluster(Mode::NixlPull, &[""], &["--step-ms 2"], "--count-tokens").await;
    cluster.decode[0].fail_once(Fault::StallMidStream);
    let silent = with(
        request_body(Api::Chat, "hello", 500_000, true),
        json!({"stream_interval": 500_000}),
    );
    let client = cluster.proxy.post(Api::Chat.path(), &silent).await;
    right_answer(
        &cluster.proxy,
        Api::Chat,
        &request_body(Api::Chat, "hello", 100, false),
        100,
    )
    .await;
    drop(client);
    assert!(estimated(&cluster.proxy, "output").await >= 99.0);
}
