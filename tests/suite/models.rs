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
