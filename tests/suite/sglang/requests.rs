//! What goes on SGLang's legs, and what the client gets back.

use std::collections::BTreeSet;

use crate::{sidecar::pod::Pod, support::*};

const NATIVE: Api = Api::NativeGenerate;

#[tokio::test]
async fn every_api_is_handed_off_between_all_ranks_that_the_workers_name() {
    let cluster = routed(Mode::Sglang, &["--dp 3"], &["--dp 2"], "--policy random").await;
    for (api, stream) in Api::of(Mode::Sglang)
        .into_iter()
        .flat_map(|api| [(api, true), (api, false)])
    {
        let mut pairs = BTreeSet::new();
        eventually("every pair of ranks has served", async || {
            let body = request_body(api, &format!("prompt {}", fastrand::u32(..)), 5, stream);
            let reply = cluster.proxy.post(api.path(), &body).await;
            let slots = ["prefill", "decode"].map(|role| placed(&reply, role).0);
            assert_eq!(reply.generated().await.text, expected_text(api, &body, 5));
            // The simulator checks prefill's rank against the room.
            let leg = last_leg(&cluster.decode[0]);
            let in_body = leg.json()["routed_dp_rank"]
                .as_u64()
                .map(|rank| rank.to_string());
            let takes_header = !matches!(api, Api::Messages | NATIVE);
            let rank = if takes_header {
                leg.header("x-data-parallel-rank")
            } else {
                in_body.as_deref()
            };
            assert_eq!(rank, slots[1].rsplit('@').next(), "{api:?}");
            pairs.insert(slots);
            pairs.len() == 6
        })
        .await;
    }
    cluster.until_settled().await;
    assert_eq!(cluster.decode[0].observed().expired_holds.get(), 0);
}

#[tokio::test]
async fn a_client_cannot_choose_a_room_a_bootstrap_address_or_a_rank() {
    let steering = r#""bootstrap_host":"192.0.2.1","bootstrap_port":1,"bootstrap\u005froom":7,"bootstrap_room":7,
        "bootstrap_pair_key":"k","decode_tp_size":9,"routed_dp_rank":5,"data_parallel_rank":5,"disagg_prefill_dp_rank":5"#;
    let headers = [
        ("x-override-bootstrap-room", "7"),
        ("x-body-compressed", "zstd"),
        ("x-data-parallel-rank", "5"),
    ];
    let cluster = pair(Mode::Sglang, "").await;
    let plain = Layout(vec![worker(Role::Regular, Mode::Sglang, "")]);
    let plain = Cluster::launch(binary(), plain, "--pass-route /encode")
        .await
        .ready()
        .await;

    let paths = Api::of(Mode::Sglang).map(|api| (api, api.path()));
    let others = ["/v1/embeddings", "/encode"].map(|path| (&plain, (Api::Completions, path)));
    for (cluster, (api, path)) in paths.map(|path| (&cluster, path)).into_iter().chain(others) {
        let body = request_body(api, "hello", 5, false).to_string().replacen(
            '{',
            &format!("{{{steering},"),
            1,
        );
        let headers = [&headers[..], &[("content-type", "application/json")]].concat();
        assert_eq!(
            cluster
                .proxy
                .send(&format!("POST {path}"), &headers, body)
                .await
                .status,
            200,
            "{path}"
        );
        for leg in cluster.workers().map(last_leg) {
            for theirs in ["192.0.2.1", "room\":7,", "pair_key", "tp_size", "_rank"] {
                assert!(!leg.text().contains(theirs), "{path}: {}", leg.text());
            }
            assert!(
                headers[..3]
                    .iter()
                    .all(|(name, _)| leg.header(name).is_none())
            );
        }
    }
}

#[tokio::test]
async fn a_stream_does_not_wait_for_prefills_answer() {
    let cluster = cluster(Mode::Sglang, &["--answer-ms 3600000"], &[""], "").await;
    for api in Api::of(Mode::Sglang) {
        cluster.assert_serves(api, true).await;
        cluster.assert_serves(api, false).await;
    }
    assert_eq!(cluster.prefill[0].observed().tokens_generated.get(), 0);
    cluster.until_settled().await;
}

/// Each choice's text by its index, and the last `usage`.
fn choices(generated: &Generated, count: usize) -> (Vec<String>, Value) {
    let mut texts = vec![String::new(); count];
    for choice in generated
        .parts
        .iter()
        .filter_map(|part| part["choices"].as_array())
        .flatten()
    {
        let places = ["/text", "/delta/content", "/message/content"];
        let text = places
            .iter()
            .find_map(|place| choice.pointer(place)?.as_str());
        texts[choice["index"].as_u64().unwrap() as usize] += text.unwrap();
    }
    (texts, generated.parts.last().unwrap()["usage"].clone())
}

#[tokio::test]
async fn each_choice_of_each_prompt_has_a_room_and_a_seed_of_its_own_and_a_prompt_counts_once() {
    let cluster = cluster(Mode::Sglang, &["--dp 2"], &[""], "").await;
    for (api, prompts) in [
        (Api::Chat, &["a chat of some length"][..]),
        (Api::Completions, &["one prompt", "and then another"]),
    ] {
        for stream in [true, false] {
            let one = |prompt| request_body(api, prompt, 4, false);
            let mut body = with(
                request_body(api, prompts[0], 4, stream),
                json!({"n": 3, "seed": 40}),
            );
            if api == Api::Completions {
                body["prompt"] = prompts.into();
            }
            if stream {
                body["stream_options"] = json!({"include_usage": true});
            }
            let mut prompt_tokens = 0;
            for prompt in prompts {
                let alone = cluster
                    .proxy
                    .post(api.path(), &one(prompt))
                    .await
                    .json()
                    .await;
                prompt_tokens += alone["usage"]["prompt_tokens"].as_u64().unwrap();
            }

            let (before, count) = (legs(&cluster.decode[0]).len(), 3 * prompts.len());
            let (texts, usage) = choices(
                &cluster
                    .proxy
                    .post(api.path(), &body)
                    .await
                    .generated()
                    .await,
                count,
            );
            let expected = prompts
                .iter()
                .flat_map(|prompt| vec![expected_text(api, &one(prompt), 4); 3]);
            assert_eq!(texts, expected.collect::<Vec<_>>());
            let output = 4 * count as u64;
            let counts = ["prompt_tokens", "completion_tokens", "total_tokens"]
                .map(|name| usage[name].clone());
            assert_eq!(counts, [prompt_tokens, output, prompt_tokens + output]);
            let legs = legs(&cluster.decode[0]).split_off(before);
            let seeds: BTreeSet<_> = legs
                .iter()
                .map(|leg| leg.json()["seed"].as_u64().unwrap())
                .collect();
            assert_eq!((legs.len(), seeds), (count, [40, 41, 42].into()));
        }
    }
}

#[tokio::test]
async fn a_batch_of_generate_is_split_with_the_members_that_go_by_prompt() {
    let cluster = cluster(Mode::Sglang, &["--dp 2"], &[""], "").await;
    let text = |prompt, tokens| {
        expected_text(NATIVE, &request_body(NATIVE, prompt, tokens, false), tokens)
    };
    let limits = json!([{"max_new_tokens": 2}, {"max_new_tokens": 3}]);
    for (body, expected) in [
        (
            json!({"text": ["a", "b"], "sampling_params": limits, "token_ids_logprob": [7, 8]}),
            vec![text("a", 2), text("b", 3)],
        ),
        (
            json!({"text": ["a"], "sampling_params": {"max_new_tokens": 2}}),
            vec![text("a", 2)],
        ),
        (
            json!({"text": "a", "sampling_params": {"max_new_tokens": 2, "n": 2}}),
            vec![text("a", 2); 2],
        ),
        (
            json!({"text": ["a", "b"], "sampling_params": {"max_new_tokens": 2, "n": 2}}),
            ["a", "a", "b", "b"].map(|prompt| text(prompt, 2)).into(),
        ),
    ] {
        let whole = cluster.proxy.post("/generate", &body).await.json().await;
        let texts: Vec<_> = whole
            .as_array()
            .unwrap()
            .iter()
            .map(|answer| answer["text"].as_str().unwrap())
            .collect();
        assert_eq!(texts, expected);
        assert_eq!(
            last_leg(&cluster.decode[0]).json()["token_ids_logprob"],
            body["token_ids_logprob"]
        );

        let stream = cluster
            .proxy
            .post("/generate", &with(body, json!({"stream": true})))
            .await
            .generated()
            .await;
        let last = |index| {
            stream
                .parts
                .iter()
                .rfind(|part| part["index"] == index)
                .unwrap()["text"]
                .as_str()
                .unwrap()
        };
        assert_eq!((0..expected.len()).map(last).collect::<Vec<_>>(), expected);
        assert_eq!(stream.ending, Ending::Finished);
    }
}

#[tokio::test]
async fn what_vllm_would_serve_on_decode_alone_is_transferred_scored_on_prefill_or_refused() {
    let cluster = pair(Mode::Sglang, "--min-prefill-tokens 1000 --decode-fallback").await;
    let proxy = &cluster.proxy;
    let picture = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "http://a.example/b"}}]}]);
    right_answer(
        proxy,
        Api::Chat,
        &with(
            request_body(Api::Chat, "", 5, true),
            json!({"messages": picture}),
        ),
        5,
    )
    .await;
    cluster.assert_serves(Api::Completions, false).await;
    assert_eq!(leg_count(&cluster.decode), 2);

    let scoring = |tokens| {
        with(
            request_body(Api::Completions, "a", tokens, false),
            json!({"echo": true, "logprobs": 1}),
        )
    };
    right_answer(proxy, Api::Completions, &scoring(1), 1).await;
    assert_eq!(
        proxy
            .post(
                "/v1/completions",
                &with(scoring(1), json!({"prompt": ["a", "b"]}))
            )
            .await
            .status,
        200
    );
    for (path, body, cause) in [
        ("/v1/completions", scoring(2), "prompt logprobs"),
        (
            "/generate",
            json!({"text": "a", "return_logprob": true, "logprob_start_len": 0}),
            "prompt logprobs",
        ),
        (
            "/generate",
            json!({"text": ["a", "b"], "lora_path": ["one"]}),
            "several prompts",
        ),
        (
            "/v1/responses",
            json!({"input": "a", "previous_response_id": "b"}),
            "follow-up",
        ),
        ("/v1/embeddings", json!({"input": "a"}), "this route"),
    ] {
        let message = proxy.post(path, &body).await.error(400).await;
        assert!(
            message.contains(cause) && message.contains("compute no prompts"),
            "{message}"
        );
    }
    assert_eq!(
        (leg_count(&cluster.prefill), leg_count(&cluster.decode)),
        (4, 2)
    );
}

#[tokio::test]
async fn routes_for_every_worker_reach_it_under_its_own_names() {
    let cluster = pair(Mode::Sglang, "").await;
    for (path, own) in [
        ("/flush_cache", "/flush_cache"),
        ("/reset_prefix_cache", "/flush_cache"),
        ("/v1/load_lora_adapter", "/load_lora_adapter"),
    ] {
        assert_eq!(
            cluster
                .proxy
                .post(path, &json!({"lora_name": "tuned"}))
                .await
                .status,
            200
        );
        assert!(cluster.workers().all(|sim| last_leg(sim).target == own));
    }
    assert_eq!(
        entry_of(&cluster.proxy, &cluster.decode[0]).await["models"],
        json!(["sim", "tuned"])
    );
    assert_eq!(
        cluster.proxy.get("/model_info").await.json().await["model_path"],
        "/mnt/models"
    );
}

#[tokio::test]
async fn the_sidecar_hands_off_every_api_and_several_choices() {
    let pod = Pod::new(Mode::Sglang, "--dp 2", "--dp 3", "").await;
    for api in Api::of(Mode::Sglang) {
        pod.assert_serves(api, true).await;
        pod.assert_serves(api, false).await;
    }
    let body = with(request_body(Api::Chat, "a", 4, false), json!({"n": 2}));
    let (texts, _) = choices(&pod.ask(Api::Chat, &body).await.generated().await, 2);
    assert_eq!(texts, vec![expected_text(Api::Chat, &body, 4); 2]);
    assert_eq!(pod.decode[0].observed().transfers.get(), 12);

    // The sidecar passes other routes on, but not a room in them.
    let smuggled =
        json!({"bootstrap_host": "192.0.2.1", "bootstrap_room": 7, "text": "a"}).to_string();
    let headers = [
        ("content-type", "application/json"),
        ("x-request-id", "a"),
        ("x-override-bootstrap-room", "7"),
    ];
    assert_eq!(
        pod.proxy
            .send("POST /vertex_generate", &headers, smuggled)
            .await
            .status,
        200
    );
    let leg = last_leg(&pod.decode[0]);
    assert_eq!(
        (leg.text(), leg.header(headers[2].0)),
        (r#"{"text":"a"}"#, None)
    );
}
