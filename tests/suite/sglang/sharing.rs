//! Tenants on SGLang's workers.

use crate::{
    sharing::tenants::{TenantsFile, ask_as},
    support::*,
};

const TENANTS: &str = r#"
[tenants.chat]
keys = ["chat-key"]
priority = 10
models = ["sim"]

[tenants.batch]
keys = ["batch-key"]
"#;

#[tokio::test]
async fn a_tenant_has_its_salt_its_models_and_a_priority_in_sglangs_order() {
    let file = TenantsFile::new(TENANTS);
    let cluster = cluster(
        Mode::Sglang,
        &["--enable-priority-scheduling"],
        &[""],
        &file.flag(),
    )
    .await;
    for api in [Api::Chat, Api::NativeGenerate] {
        let body = with(request_body(api, "a", 5, false), json!({"priority": 99}));
        let mut salts = Vec::new();
        for (key, priority) in [("chat-key", 10), ("batch-key", 0)] {
            ask_as(&cluster.proxy, key, api, &body)
                .await
                .generated()
                .await;
            let [prefill, decode] =
                [&cluster.prefill[0], &cluster.decode[0]].map(|sim| last_leg(sim).json());
            assert_eq!(
                (&prefill["priority"], &decode["priority"]),
                (&json!(priority), &Value::Null)
            );
            salts.push(prefill["cache_salt"].as_str().unwrap().to_owned());
        }
        assert_ne!(salts[0], salts[1]);
        for adapter in [json!("anothers"), json!(["sim", "anothers"])] {
            let body = with(body.clone(), json!({"lora_path": adapter}));
            ask_as(&cluster.proxy, "chat-key", api, &body)
                .await
                .error(403)
                .await;
        }
    }
}

#[tokio::test]
async fn every_api_and_every_part_of_a_batch_is_counted_from_the_workers_figures() {
    let cluster = cluster(
        Mode::Sglang,
        &["--cached-tokens 2"],
        &[""],
        "--count-tokens",
    )
    .await;
    let (mut output, mut prompts) = (0, 0);
    for stream in [true, false] {
        let batch = with(
            request_body(Api::NativeGenerate, "", 7, stream),
            json!({"text": ["sixteen letters.", "sixteen more too"]}),
        );
        let singles = Api::of(Mode::Sglang)
            .map(|api| (api, request_body(api, "sixteen letters.", 7, stream), 1));
        for (api, body, count) in singles.into_iter().chain([(Api::NativeGenerate, batch, 2)]) {
            let headers = [("x-sim-label", "all")];
            let reply = cluster
                .proxy
                .send(&format!("POST {}", api.path()), &headers, body.to_string())
                .await;
            assert_eq!(reply.generated().await.ending, Ending::Finished);
            (output, prompts) = (output + 7 * count, prompts + count);
        }
    }
    cluster.until_settled().await;
    let work: u64 = cluster.decode[0].observed().work.lock().unwrap()["all"]
        .iter()
        .sum();
    for (kind, tokens) in [
        ("prompt", work - output),
        ("cached", 2 * prompts),
        ("output", output),
    ] {
        cluster
            .proxy
            .until_metric(
                &format!("pdproxy_tenant_tokens_total kind={kind}"),
                tokens as f64,
            )
            .await;
    }
}
