//! Several models in one fleet.

use crate::support::*;

fn asking_for(model: impl Into<Value>) -> Value {
    let mut body = request_body(Api::Chat, "hello", 5, false);
    body["model"] = model.into();
    body
}

async fn ask(cluster: &Cluster, model: impl Into<Value>) -> Reply {
    cluster
        .proxy
        .post("/v1/chat/completions", &asking_for(model))
        .await
}

async fn listed(cluster: &Cluster) -> Vec<String> {
    let listing = cluster.proxy.get("/v1/models").await.json().await;
    let mut names: Vec<_> = listing["data"]
        .as_array()
        .unwrap()
        .iter()
        .map(|card| card["id"].as_str().unwrap().to_owned())
        .collect();
    names.sort();
    names
}

fn leg_counts(sims: &[Sim]) -> Vec<usize> {
    sims.iter().map(|sim| legs(sim).len()).collect()
}

#[tokio::test]
async fn only_workers_that_serve_the_model_are_paired() {
    let models = ["--model a --lora tuned", "--model a", "--model b"];
    let cluster = cluster(Mode::Write, &models, &models, "").await;
    for model in ["a", "b", "tuned"].into_iter().cycle().take(12) {
        assert_eq!(ask(&cluster, model).await.status, 200, "{model}");
    }
    assert_eq!(
        [leg_counts(&cluster.prefill), leg_counts(&cluster.decode)],
        [[6, 2, 4]; 2]
    );

    // With no name, any pair will do, but both must serve the same model.
    for _ in 0..12 {
        assert_eq!(ask(&cluster, Value::Null).await.status, 200);
        assert_eq!(
            legs(&cluster.prefill[2]).len(),
            legs(&cluster.decode[2]).len()
        );
    }

    let before = leg_count(&cluster.decode[..2]) + leg_count(&cluster.prefill[..2]);
    let form = "--x\r\nContent-Disposition: form-data; name=\"model\"\r\n\r\nb\r\n--x--";
    for _ in 0..3 {
        for path in ["/tokenize", "/v1/embeddings"] {
            assert_eq!(
                cluster
                    .proxy
                    .post(path, &json!({"model": "b", "prompt": "x"}))
                    .await
                    .status,
                200
            );
        }
        let kind = [("content-type", "multipart/form-data; boundary=x")];
        assert_eq!(
            cluster
                .proxy
                .send("POST /v1/audio/transcriptions", &kind, form)
                .await
                .status,
            200
        );
    }
    assert_eq!(
        leg_count(&cluster.decode[..2]) + leg_count(&cluster.prefill[..2]),
        before
    );
}

#[tokio::test]
async fn the_list_merges_the_models_that_can_be_served_and_others_are_404_or_503() {
    let mut cluster = cluster(
        Mode::NixlPull,
        &["--model a --lora tuned", "--model b", "--model lonely"],
        &["--model a --lora tuned", "--model b"],
        "",
    )
    .await;
    assert_eq!(listed(&cluster).await, ["a", "b", "tuned"]);
    assert!(
        ask(&cluster, "nonesuch")
            .await
            .error(404)
            .await
            .contains("does not exist")
    );
    assert!(
        ask(&cluster, "lonely")
            .await
            .error(503)
            .await
            .contains("no healthy decode workers")
    );

    for sim in [&mut cluster.prefill[1], &mut cluster.decode[1]] {
        sim.kill();
        let removal = format!("POST /remove_worker?url=http://{}", sim.config.address());
        assert_eq!(cluster.proxy.send(&removal, &[], "").await.status, 200);
    }
    assert_eq!(workers(&cluster.proxy).await.len(), 3);
    ask(&cluster, "b").await.error(503).await;
    assert_eq!(listed(&cluster).await, ["a", "tuned"]);
    cluster.until_settled().await;
}

#[tokio::test]
async fn a_worker_that_has_just_died_hides_no_model_from_the_list() {
    let models = ["--model a", "--model b"];
    let mut cluster = cluster(
        Mode::NixlPull,
        &models,
        &models,
        "--health-failure-threshold 1000",
    )
    .await;
    cluster.prefill[0].kill();
    cluster.decode[1].kill();
    assert_eq!(listed(&cluster).await, ["a", "b"]);
}

#[tokio::test]
async fn adapters_are_learned_as_they_come_and_go() {
    let cluster = cluster(Mode::Read, &["", ""], &["", ""], "").await;
    let adapter = |name| json!({"lora_name": name, "lora_path": "/adapters/one"});
    let has = async |name: &str| {
        let workers = workers(&cluster.proxy).await;
        workers
            .iter()
            .filter(|worker| worker["models"].as_array().unwrap().contains(&name.into()))
            .count()
    };
    assert_eq!(
        cluster
            .proxy
            .post("/v1/load_lora_adapter", &adapter("everywhere"))
            .await
            .status,
        200
    );
    assert_eq!(
        (
            has("everywhere").await,
            ask(&cluster, "everywhere").await.status
        ),
        (4, 200)
    );
    assert_eq!(
        cluster
            .proxy
            .post("/v1/unload_lora_adapter", &adapter("everywhere"))
            .await
            .status,
        200
    );
    assert_eq!(
        (
            has("everywhere").await,
            ask(&cluster, "everywhere").await.status
        ),
        (0, 404)
    );

    for sim in [&cluster.prefill[1], &cluster.decode[0]] {
        let mut direct = Client::connect(sim.config.address()).await.unwrap();
        direct
            .send(
                "POST /v1/load_lora_adapter",
                &[],
                adapter("direct").to_string(),
            )
            .await
            .unwrap();
    }
    eventually("the adapter is learned", async || has("direct").await == 2).await;
    for _ in 0..4 {
        assert_eq!(ask(&cluster, "direct").await.status, 200);
    }
}

#[tokio::test]
async fn workers_that_will_not_list_their_models_are_taken_to_serve_any() {
    let layout = Layout::new(
        Mode::Read,
        &["--model a --fault unlisted"],
        &["--model a --fault unlisted"],
    );
    let cluster = Cluster::launch(binary(), layout, "").await.ready().await;
    assert_eq!(ask(&cluster, "a").await.status, 200);
    ask(&cluster, "b").await.error(404).await;
}

#[tokio::test]
async fn a_fleet_whose_roles_serve_different_models_says_so() {
    let cluster = cluster(Mode::Read, &["--model a"], &["--model b"], "").await;
    let readiness = cluster.proxy.get("/readiness").await.json().await;
    assert_eq!(
        readiness["reason"],
        "prefill and decode serve different models"
    );
}

/// The proxy reads no list by its schedule during a test with this flag.
const RARE_PROBES: &str = "--health-check-interval-secs 600";

/// `action` is `load` or `unload`.
async fn change_directly(sim: &Sim, action: &str) {
    let mut direct = Client::connect(sim.config.address()).await.unwrap();
    let line = format!("POST /v1/{action}_lora_adapter");
    let reply = direct.send(&line, &[], r#"{"lora_name": "tuned"}"#).await;
    assert_eq!(reply.unwrap().status, 200);
}

async fn assert_tuned_is_served(cluster: &Cluster) {
    for stream in [false, true, false, true] {
        let mut body = asking_for("tuned");
        body["stream"] = stream.into();
        let reply = cluster.proxy.post(Api::Chat.path(), &body).await;
        assert_eq!(
            reply.generated().await.text,
            expected_text(Api::Chat, &body, 5)
        );
    }
}

#[tokio::test]
async fn an_adapter_that_only_one_role_is_known_to_have_is_served() {
    for (prefill, decode) in [("--lora tuned", ""), ("", "--lora tuned")] {
        let cluster = cluster(Mode::Write, &[prefill], &[decode], RARE_PROBES).await;
        ask(&cluster, "tuned").await.error(503).await;
        for sim in cluster.workers() {
            change_directly(sim, "load").await;
        }
        assert_tuned_is_served(&cluster).await;
        assert_eq!(leg_counts(&cluster.prefill), [4]);
    }
}

#[tokio::test]
async fn an_adapter_that_nobody_is_known_to_have_is_found() {
    let models = ["--model a", "--model b", "--model b"];
    let cluster = cluster(Mode::NixlPull, &models, &models, RARE_PROBES).await;
    change_directly(&cluster.prefill[2], "load").await;
    change_directly(&cluster.decode[1], "load").await;
    assert_tuned_is_served(&cluster).await;
    cluster.until_settled().await;
}

#[tokio::test]
async fn an_adapter_that_is_loaded_on_demand_spreads_over_its_base_models_workers_only() {
    let models = [
        "--model a --lora tuned",
        "--model a --resolvable-lora tuned",
        "--model b --resolvable-lora tuned",
    ];
    let cluster = cluster(Mode::Read, &models, &models, RARE_PROBES).await;
    eventually("the second pair serves the adapter too", async || {
        assert_tuned_is_served(&cluster).await;
        !legs(&cluster.prefill[1]).is_empty() && !legs(&cluster.decode[1]).is_empty()
    })
    .await;
    assert_eq!(
        leg_count(&cluster.prefill[2..]) + leg_count(&cluster.decode[2..]),
        0
    );
    for worker in workers(&cluster.proxy).await {
        assert_ne!(worker["models"], json!(["b", "tuned"]));
    }
}

#[tokio::test]
async fn the_first_request_for_an_adapter_on_demand_finds_its_base_model() {
    let models = [
        "--model a",
        "--model b --resolvable-lora one --resolvable-lora two",
    ];
    let cluster = cluster(Mode::Write, &models, &models, RARE_PROBES).await;
    // Round robin sends at least one of these to the wrong pair first.
    for adapter in ["one", "two"] {
        assert_eq!(ask(&cluster, adapter).await.status, 200);
    }
    assert!(!legs(&cluster.prefill[0]).is_empty());
    cluster.until_settled().await;
}

#[tokio::test]
async fn an_adapter_that_was_unloaded_directly_is_served_where_it_is_left() {
    let both = ["--lora tuned"; 2];
    let flags = format!("{RARE_PROBES} --kv-hold-secs 5");
    for mode in [Mode::Read, Mode::Write, Mode::NixlPull] {
        let cluster = cluster(mode, &both, &both, &flags).await;
        for sim in [&cluster.decode[0], &cluster.prefill[1]] {
            change_directly(sim, "unload").await;
            assert_tuned_is_served(&cluster).await;
        }
        for sim in cluster.workers() {
            change_directly(sim, "unload").await;
        }
        let message = ask(&cluster, "tuned").await.error(404).await;
        assert!(message.contains("does not exist"));
        cluster.until_settled().await;
    }
}

#[tokio::test]
async fn made_up_names_get_404_and_share_their_checks() {
    let cluster = pair(Mode::NixlPull, RARE_PROBES).await;
    let ask_for = async |index| {
        ask(&cluster, format!("made-up-{index}"))
            .await
            .error(404)
            .await
    };
    futures_util::future::join_all((0..200).map(ask_for)).await;
    assert_eq!(leg_counts(&cluster.prefill), [200]);
    let listings = cluster.decode[0].observed().model_listings.get();
    assert!((2..100).contains(&listings), "{listings}");
}
