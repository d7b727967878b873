//! One fleet with a group of each engine behind one model's name.

use crate::support::*;

const GROUPS: [&str; 2] = ["/mnt/models", "sglang:/mnt/models"];

/// vLLM's workers come first.
async fn mixed(mode: Mode, sglang_flags: &str, flags: &str) -> Cluster {
    let (vllm, sglang) = (
        Layout::new(mode, &[""], &[""]),
        Layout::new(Mode::Sglang, &[sglang_flags], &[sglang_flags]),
    );
    let beside_moriio = if mode.is_moriio() {
        format!("--pd-disaggregation {}", sglang.urls())
    } else {
        String::new()
    };
    let layout = Layout([vllm.0, sglang.0].concat());
    Cluster::launch(binary(), layout, &format!("{beside_moriio} {flags}"))
        .await
        .ready()
        .await
}

/// How many of ten chats each engine served.
async fn shares(cluster: &Cluster) -> [usize; 2] {
    let counts = || [0, 1].map(|engine| legs(&cluster.decode[engine]).len());
    let before = counts();
    for _ in 0..10 {
        cluster.assert_serves(Api::Chat, true).await;
    }
    [0, 1].map(|engine| counts()[engine] - before[engine])
}

#[tokio::test]
async fn traffic_moves_from_one_engine_to_the_other_by_weight() {
    for mode in [Mode::NixlPull, Mode::Mooncake, Mode::Read] {
        let cluster = mixed(mode, "--dp 1", "").await;
        assert_eq!(shares(&cluster).await, [5, 5], "{mode:?}");
        for (group, expected) in GROUPS.into_iter().zip([[10, 0], [0, 10]]) {
            edit(
                &cluster.proxy,
                "PUT /groups",
                json!({"weights": {group: 1}}),
            )
            .await;
            assert_eq!(shares(&cluster).await, expected);
        }
        // vLLM's decode could serve this alone, but it has no weight.
        let scoring = with(
            request_body(Api::Completions, "a", 2, false),
            json!({"echo": true, "logprobs": 1}),
        );
        cluster
            .proxy
            .post("/v1/completions", &scoring)
            .await
            .error(400)
            .await;
    }
}

#[tokio::test]
async fn the_engines_never_pair_even_in_one_group() {
    let cluster = mixed(Mode::NixlPull, "", "").await;
    for sim in cluster.workers() {
        edit(
            &cluster.proxy,
            &format!("PATCH {}", path_of(sim)),
            json!({"group": "all"}),
        )
        .await;
    }
    assert_eq!(shares(&cluster).await, [5, 5]);
    drain_by_api(&cluster.proxy, &cluster.prefill[0]).await;
    drain_by_api(&cluster.proxy, &cluster.decode[1]).await;
    let message = cluster.complete(true).await.error(503).await;
    assert!(message.contains("different engines"), "{message}");
}

#[tokio::test]
async fn an_engines_own_api_goes_only_to_its_workers() {
    let cluster = mixed(Mode::NixlPull, "", "").await;
    for api in [Api::Generate, Api::NativeGenerate].repeat(4) {
        cluster.assert_serves(api, true).await;
    }
    assert_eq!(
        cluster
            .workers()
            .map(|sim| legs(sim).len())
            .collect::<Vec<_>>(),
        [4; 4]
    );

    for (mode, api) in [
        (Mode::NixlPull, Api::NativeGenerate),
        (Mode::Sglang, Api::Generate),
    ] {
        let cluster = pair(mode, "").await;
        cluster
            .proxy
            .post(api.path(), &request_body(api, "a", 5, false))
            .await
            .error(404)
            .await;
        assert_eq!(leg_count(&cluster.prefill), 0);
    }
    let passing = pair(Mode::NixlPull, "--pass-route /generate").await;
    assert_eq!(
        passing
            .proxy
            .post("/generate", &json!({}))
            .await
            .json()
            .await["route"],
        "/generate"
    );
}

#[tokio::test]
async fn a_name_that_no_worker_lists_is_served_only_where_there_is_one_model() {
    let body = with(
        request_body(Api::Chat, "a", 5, false),
        json!({"model": "default"}),
    );
    right_answer(&pair(Mode::Sglang, "").await.proxy, Api::Chat, &body, 5).await;
    let two = ["", "--model other --root /other"];
    let cluster = cluster(Mode::Sglang, &two, &two, "").await;
    assert!(
        cluster
            .proxy
            .post(Api::Chat.path(), &body)
            .await
            .error(404)
            .await
            .contains("no worker lists")
    );
}

#[tokio::test]
async fn a_worker_that_comes_back_as_the_other_engine_is_recognized() {
    let mut cluster = pair(Mode::Sglang, "").await;
    for (mode, dp) in [(Mode::NixlPull, 1), (Mode::Sglang, 2)] {
        for sim in cluster.prefill.iter_mut().chain(&mut cluster.decode) {
            sim.kill();
            until_state(&cluster.proxy, sim, "down").await;
            sim.config = SimConfig {
                port: sim.config.port,
                ..worker(sim.config.role, mode, &format!("--dp {dp}"))
            };
            sim.restart().unwrap();
        }
        cluster.until_all_serve().await;
        cluster.assert_serves(Api::Chat, true).await;
        assert_eq!(workers(&cluster.proxy).await.len(), 2 * dp);
    }
}
