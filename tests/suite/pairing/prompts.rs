//! Both legs must have the same prompt, and a transfer must be of some use.

use super::*;

/// Asserts that decode gave the right answer alone, and that this was counted once.
async fn assert_served_alone(cluster: &Cluster, api: Api, body: &Value, reason: &str) -> Generated {
    let series = format!("pdproxy_decode_only_total reason={reason}");
    let (before, legs) = (
        cluster.proxy.metric(&series).await,
        leg_count(&cluster.prefill),
    );
    let generated = cluster.proxy.post(api.path(), body).await.generated().await;
    assert_eq!(leg_count(&cluster.prefill), legs, "{body}");
    cluster.proxy.until_metric(&series, before + 1.0).await;
    generated
}

fn chat_with(part: Value, text: &str) -> Value {
    let content = json!([{"type": "text", "text": text}, part]);
    json!({"messages": [{"role": "user", "content": content}], "max_tokens": 5})
}

#[tokio::test]
async fn a_chat_keeps_its_truncation_and_gets_no_ids_if_any_part_is_not_plain_text() {
    let (cluster, long) = (pair(Mode::NixlPull, "").await, "word".repeat(20_000));
    for (part, gets_ids) in [
        (json!({"type": "text", "text": "a"}), true),
        (
            json!({"type": "text", "text": "a", "image_url": null}),
            false,
        ),
        (
            json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}),
            false,
        ),
    ] {
        let body = with(
            chat_with(part, &long),
            json!({"truncate_prompt_tokens": -1}),
        );
        right_answer(&cluster.proxy, Api::Chat, &body, 5).await;
        let leg = last_leg(&cluster.decode[0]);
        assert_eq!(leg.json()["truncate_prompt_tokens"], -1);
        assert_eq!(leg.params()["prompt_token_ids"].is_array(), gets_ids);
    }
}

#[tokio::test]
async fn media_at_a_url_is_fetched_by_one_worker_only() {
    let (cluster, url) = (pair(Mode::Read, "").await, "http://camera.example/now");
    let chat = |part| chat_with(part, "What is this?");
    let input = json!([{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]);
    for (api, body) in [
        (
            Api::Chat,
            chat(json!({"type": "image_url", "image_url": {"url": url}})),
        ),
        (Api::Chat, chat(json!({"video_url": url}))),
        (
            Api::Messages,
            chat(json!({"type": "image", "source": {"type": "url", "url": url}})),
        ),
        (Api::Responses, json!({"input": input})),
    ] {
        assert_served_alone(&cluster, api, &body, "remote_media").await;
    }
    let about_a_url = chat(json!({"type": "tool_use", "input": {"image_url": url}}));
    right_answer(&cluster.proxy, Api::Messages, &about_a_url, 5).await;
    assert_eq!(leg_count(&cluster.prefill), 1);
}

#[tokio::test]
async fn a_chat_is_not_handed_off_if_the_templates_differ_or_print_the_time() {
    let timed = "--template it-is-09:41";
    for (prefill, decode) in [("--template other", ""), (timed, timed)] {
        let cluster = cluster(Mode::Read, &[prefill], &[decode], "").await;
        for api in [Api::Chat, Api::Messages, Api::Responses] {
            let body = request_body(api, "hello", 5, true);
            assert_served_alone(&cluster, api, &body, "unlike_prompts").await;
        }
        cluster.assert_serves(Api::Completions, true).await;
        assert_eq!(leg_count(&cluster.prefill), 1);
    }
    let own = json!({"chat_template": "{{ strftime_now('%H:%M') }}"});
    let body = with(request_body(Api::Chat, "hello", 5, true), own);
    assert_served_alone(
        &pair(Mode::Read, "").await,
        Api::Chat,
        &body,
        "unlike_prompts",
    )
    .await;
}

#[tokio::test]
async fn a_prompt_that_is_cut_to_fit_is_not_handed_off_between_unequal_limits() {
    let cluster = cluster(
        Mode::Read,
        &["--max-model-len 100"],
        &["--max-model-len 200"],
        "",
    )
    .await;
    for (api, cut) in [
        (Api::Completions, json!({"truncate_prompt_tokens": -1})),
        (Api::Responses, json!({"truncation": "auto"})),
    ] {
        let body = with(request_body(api, &"word".repeat(300), 1, false), cut);
        assert_served_alone(&cluster, api, &body, "truncation").await;
    }
}

#[tokio::test]
async fn prompts_that_prove_unequal_are_counted_and_decodes_cache_is_given_up() {
    let cluster = cluster(
        Mode::NixlPull,
        &["--template unseen"],
        &[""],
        "--no-weights-probe",
    )
    .await;
    let body = request_body(Api::Chat, "hello", 5, false);
    cluster
        .proxy
        .post(Api::Chat.path(), &body)
        .await
        .generated()
        .await;
    assert_eq!(cluster.decode[0].observed().take_violations().len(), 1);
    let series = "pdproxy_caches_abandoned_total cause=unequal_prompts";
    assert_eq!(cluster.proxy.metric(series).await, 1.0);
    cluster
        .proxy
        .process
        .logs("made 3 tokens of a prompt of which prefill made 5")
        .await;

    cluster.assert_serves(Api::Completions, false).await;
    assert!(last_leg(&cluster.decode[0]).json()["cache_salt"].is_string());
}

#[tokio::test]
async fn a_model_with_recurrent_state_is_never_warmed() {
    let hybrid = ["--hybrid"];
    let cluster = cluster(Mode::Read, &hybrid, &hybrid, "").await;
    let long = request_body(Api::Chat, "hello", 1000, false);
    assert_served_alone(&cluster, Api::Chat, &long, "recurrent_state").await;
    let several = with(
        request_body(Api::Chat, &"word".repeat(5000), 5, true),
        json!({"n": 3}),
    );
    assert_served_alone(&cluster, Api::Chat, &several, "n").await;
    cluster.assert_serves(Api::Chat, true).await;
    assert_eq!(
        (leg_count(&cluster.prefill), leg_count(&cluster.decode)),
        (1, 3)
    );
}

#[tokio::test]
async fn a_prompt_whose_routed_experts_decode_must_compute_is_not_prefilled() {
    let experts = ["--routed-experts"];
    let cluster = cluster(Mode::NixlPull, &experts, &experts, "").await;
    let body = request_body(Api::Completions, "hello", 5, false);
    assert_served_alone(&cluster, Api::Completions, &body, "routed_experts").await;
    let later_turn = with(body, json!({"routed_experts_prompt_start": 2}));
    right_answer(&cluster.proxy, Api::Completions, &later_turn, 5).await;
    assert_eq!(leg_count(&cluster.prefill), 1);
}

#[tokio::test]
async fn one_odd_template_of_either_role_costs_the_other_workers_no_hand_off() {
    let (odd, even) = (["--template other", ""], ["", ""]);
    for (prefill, decode) in [(odd, even), (even, odd)] {
        let cluster = cluster(Mode::Read, &prefill, &decode, "").await;
        for _ in 0..8 {
            cluster.assert_serves(Api::Chat, true).await;
        }
        assert_eq!(leg_count(&cluster.prefill), 8);
    }
}

#[tokio::test]
async fn a_template_that_could_not_be_read_is_asked_for_again() {
    let prefill = ["--template other --fault no-template"];
    let cluster = cluster(Mode::Read, &prefill, &[""], "").await;
    cluster.prefill[0].heal();
    let probes = || cluster.prefill[0].observed().probes.get();
    let before = probes();
    eventually("it is asked again", async || probes() > before).await;
    // The template alone keeps this request from prefill, where it would fail before any transfer.
    let body = with(
        request_body(Api::Chat, "hello", 5, false),
        json!({"model": "none"}),
    );
    eventually("decode serves chats alone", async || {
        let legs = leg_count(&cluster.prefill);
        cluster.proxy.post(Api::Chat.path(), &body).await;
        leg_count(&cluster.prefill) == legs
    })
    .await;
}
