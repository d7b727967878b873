//! Requests as coding agents and other real clients send them, on vLLM as it is now.

use futures_util::future::join_all;

use crate::support::*;

#[tokio::test]
async fn only_a_tool_that_vllm_runs_itself_keeps_a_response_on_decode() {
    let cluster = pair(Mode::NixlPull, "").await;
    for (kind, prefills) in [
        ("web_search", 1),
        ("custom", 2),
        ("namespace", 3),
        ("mcp", 3),
        ("code_interpreter", 3),
    ] {
        let body = with(
            request_body(Api::Responses, "hello", 5, true),
            json!({"tools": [{"type": kind}]}),
        );
        right_answer(&cluster.proxy, Api::Responses, &body, 5).await;
        assert_eq!(leg_count(&cluster.prefill), prefills, "{kind}");
    }
}

#[tokio::test]
async fn a_turn_finds_its_cache_although_the_billing_header_and_the_cache_mark_have_changed() {
    let cluster = routed(Mode::NixlPull, &[""; 4], &[""], "").await;
    let turn = |number: usize| {
        let header = format!("x-anthropic-billing-header: cc_version=2; cch={number:05};");
        let message = |index| {
            let mut part = json!({"type": "text", "text": format!("turn {index} ").repeat(200)});
            if index == number {
                part["cache_control"] = json!({"type": "ephemeral"});
            }
            json!({"role": "user", "content": [part]})
        };
        let system =
            json!([{"type": "text", "text": header}, {"type": "text", "text": "Be an agent."}]);
        json!({"system": system, "messages": (0..=number).map(message).collect::<Value>(), "max_tokens": 5})
    };
    let (home, _) = prefill_of(&cluster, Api::Messages, &turn(0)).await;
    for number in 1..8 {
        let placement = prefill_of(&cluster, Api::Messages, &turn(number)).await;
        assert_eq!(placement, (home.clone(), "cached_prefix".into()));
    }
}

#[tokio::test]
async fn a_response_with_min_tokens_is_handed_off() {
    let new = ["--vllm-version 0.36.0"];
    let cluster = cluster(Mode::Read, &new, &new, "").await;
    let body = with(
        request_body(Api::Responses, "hello", 5, true),
        json!({"min_tokens": 3}),
    );
    right_answer(&cluster.proxy, Api::Responses, &body, 5).await;
    assert_eq!(last_leg(&cluster.decode[0]).json()["min_tokens"], 3);
    assert_eq!(cluster.decode[0].observed().transfers.get(), 1);
}

#[tokio::test]
async fn usage_equals_one_servers_member_by_member_for_a_cold_prompt_and_a_warm_one() {
    let plain = Layout(vec![worker(Role::Regular, Mode::NixlPull, CACHE)]);
    let plain = Cluster::launch(binary(), plain, "").await.ready().await;
    let usage = async |cluster: &Cluster, api: Api, body: &Value| {
        let mut parts = cluster
            .proxy
            .post(api.path(), body)
            .await
            .generated()
            .await
            .parts;
        let places = ["/usage", "/response/usage"];
        let last = parts
            .iter_mut()
            .rev()
            .find_map(|part| places.iter().find_map(|place| part.pointer(place).cloned()));
        last.unwrap()
    };
    for mode in [Mode::Read, Mode::Write, Mode::NixlPull] {
        let cluster = cluster(mode, &[CACHE], &[CACHE], "").await;
        for (api, stream) in Api::ALL
            .into_iter()
            .flat_map(|api| [(api, true), (api, false)])
        {
            let prompt = format!("{mode:?} {api:?} {stream} ").repeat(100);
            let mut body = request_body(api, &prompt, 5, stream);
            if stream {
                body["stream_options"] = json!({"include_usage": true});
            }
            for turn in ["cold", "warm"] {
                let expected = usage(&plain, api, &body).await;
                assert_eq!(
                    usage(&cluster, api, &body).await,
                    expected,
                    "{mode:?} {api:?} {stream} {turn}"
                );
            }
        }
    }
}

#[tokio::test]
async fn workers_that_are_shutting_down_cost_no_request_while_a_healthy_one_is_left() {
    let leaving = "--fault 5xx";
    let decode = [leaving, leaving, leaving, ""];
    let cluster = cluster(Mode::NixlPull, &[""], &decode, "--disable-circuit-breaker").await;
    join_all((0..24).map(|index| cluster.assert_serves(Api::Chat, index % 2 == 0))).await;
}

#[tokio::test]
async fn a_generation_that_the_engine_aborts_is_counted_so_and_not_resumed() {
    let cluster = cluster(Mode::Read, &[""], &["--fault abort"], "--resume-streams").await;
    for stream in [true, false] {
        let text = cluster.complete(stream).await.text().await;
        assert!(text.contains(r#""finish_reason":"abort""#), "{text}");
    }
    let series = "pdproxy_requests_total outcome=engine_aborted";
    cluster.proxy.until_metric(series, 2.0).await;
    assert_eq!(leg_count(&cluster.decode), 2);
}

#[tokio::test]
async fn a_plain_worker_that_ignores_prompt_ids_is_named_once_and_then_passed_over() {
    let start = async |flags: &str| {
        let workers = [(); 2].map(|()| worker(Role::Regular, Mode::NixlPull, flags));
        Cluster::launch(
            binary(),
            Layout(workers.into()),
            "--resume-streams --disable-circuit-breaker",
        )
        .await
        .ready()
        .await
    };
    let body = request_body(Api::Chat, "hello", 5, true);
    let broken = async |cluster: &Cluster| {
        let cut = format!("900 case-{}", fastrand::u64(..));
        let body = with(body.clone(), json!({"max_completion_tokens": 50})).to_string();
        let reply = cluster
            .proxy
            .send("POST /v1/chat/completions", &[("x-sim-cuts", &cut)], body)
            .await;
        reply.generated().await.ending
    };
    let able = start("--vllm-version 0.36.0 --enable-prompt-token-ids").await;
    assert_eq!(broken(&able).await, Ending::Finished);

    let unable = start("--vllm-version 0.36.0").await;
    assert_ne!(broken(&unable).await, Ending::Finished);
    unable
        .proxy
        .process
        .logs("needs --enable-prompt-token-ids")
        .await;
    eventually("a broken stream takes no second leg", async || {
        let generations = || {
            unable
                .decode
                .iter()
                .flat_map(legs)
                .filter(|leg| leg.target == Api::Chat.path())
                .count()
        };
        let before = generations();
        broken(&unable).await;
        generations() == before + 1
    })
    .await;
}

#[tokio::test]
async fn an_adapter_spreads_as_soon_as_one_worker_has_loaded_it_on_demand() {
    let workers =
        [(); 4].map(|()| worker(Role::Regular, Mode::NixlPull, "--resolvable-lora tuned"));
    let cluster = Cluster::launch(binary(), Layout(workers.into()), "")
        .await
        .ready()
        .await;
    let body = json!({"model": "tuned", "prompt": "a"});
    cluster
        .proxy
        .post("/v1/completions", &body)
        .await
        .generated()
        .await;
    for sim in cluster.workers() {
        until_entry(&cluster.proxy, sim, "models", json!(["sim", "tuned"])).await;
    }
}

#[tokio::test]
async fn a_worker_gets_one_cookie_line_and_the_length_of_an_empty_post() {
    let cluster = pair(Mode::Read, "").await;
    let cookies = [("cookie", "a=1"), ("cookie", "b=2")];
    cluster
        .proxy
        .send("POST /start_profile", &cookies, "")
        .await
        .text()
        .await;
    let leg = last_leg(&cluster.decode[0]);
    assert_eq!(
        (leg.header("cookie"), leg.header("content-length")),
        (Some("a=1; b=2"), Some("0"))
    );
}

#[tokio::test]
async fn a_launch_script_finds_vllm_routers_series() {
    let cluster = cluster(Mode::Read, &["--dp 2"], &[""], "").await;
    cluster.assert_serves(Api::Chat, true).await;
    for (series, value) in [
        ("vllm_router_active_workers", 3.0),
        ("vllm_router_worker_health", 2.0),
        ("vllm_router_requests_total route=/v1/chat/completions", 1.0),
        ("vllm_router_generate_duration_seconds_count", 1.0),
        ("vllm_router_processed_requests_total", 2.0),
        ("vllm_router_policy_decisions_total policy=round_robin", 2.0),
        ("vllm_router_max_load", 0.0),
    ] {
        cluster.proxy.until_metric(series, value).await;
    }
}
