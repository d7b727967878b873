//! Decode is given a long prompt's ids, so that it need not tokenize the prompt again.

use crate::support::*;

/// The ids that decode was given.
async fn ids_for(cluster: &Cluster, api: Api, body: &Value) -> Option<usize> {
    let generated = cluster.proxy.post(api.path(), body).await.generated().await;
    let leg = last_leg(&cluster.decode[0]).json();
    assert!(leg["return_token_ids"].is_null());
    let mut clean = body.clone();
    clean["kv_transfer_params"].take();
    assert_eq!(generated.text, expected_text(api, &clean, 3));
    let ids = leg["prompt"]
        .as_array()
        .or(leg["kv_transfer_params"]["prompt_token_ids"].as_array());
    ids.map(Vec::len)
}

#[tokio::test]
async fn ids_are_passed_for_a_long_prompt_with_serial_legs_and_a_recent_release() {
    let (long, old) = ("word".repeat(20_000), "--vllm-version 0.26.0");
    for (mode, worker, flags, prompt, is_passed) in [
        (Mode::Read, "", "", &*long, true),
        (Mode::NixlPull, "", "", &long, true),
        (Mode::NixlPull, "", "", "short", false),
        (
            Mode::NixlPull,
            "",
            "--pass-prompt-ids-from off",
            &long,
            false,
        ),
        (Mode::NixlPull, old, "", &long, false),
        (Mode::Write, "", "", &long, false),
    ] {
        let cluster = cluster(mode, &[worker], &[worker], flags).await;
        for (api, tokens) in [(Api::Completions, 20_000), (Api::Chat, 20_001)] {
            let ids = ids_for(&cluster, api, &request_body(api, prompt, 3, true)).await;
            assert_eq!(ids, is_passed.then_some(tokens), "{mode:?} {flags} {api:?}");
        }
    }
}

#[tokio::test]
async fn a_client_cannot_supply_the_ids_and_an_echo_keeps_its_text() {
    let cluster = pair(Mode::NixlPull, "").await;
    let mut chat = request_body(Api::Chat, "hello", 3, false);
    chat["kv_transfer_params"] = json!({"prompt_token_ids": [1, 2, 3]});
    assert_eq!(ids_for(&cluster, Api::Chat, &chat).await, None);
    assert!(
        !last_leg(&cluster.prefill[0])
            .text()
            .contains("prompt_token_ids")
    );

    let mut echo = request_body(Api::Completions, &"word".repeat(20_000), 3, false);
    echo["echo"] = true.into();
    assert_eq!(ids_for(&cluster, Api::Completions, &echo).await, None);
}
