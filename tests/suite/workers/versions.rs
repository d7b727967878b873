//! Workers older than vLLM 0.35.

use crate::support::*;

#[tokio::test]
async fn older_releases_are_served_serially_in_both_modes() {
    for version in ["0.19.0", "0.20.0", "0.26.0"] {
        for mode in MODES {
            let flags = format!("--vllm-version {version} --tp 2 --cached-tokens 1");
            let cluster = cluster(mode, &[&flags], &[&flags], "").await;
            cluster.assert_serves(Api::Chat, true).await;
            assert_eq!(workers(&cluster.proxy).await[0]["vllm_version"], version);

            cluster.prefill[0].fail_once(Fault::BadRequest);
            cluster.complete(true).await.error(400).await;
            cluster.until_settled().await;
            assert_eq!(leg_count(&cluster.decode), 1, "{version} {mode:?}");
        }
    }
}

#[tokio::test]
async fn a_leg_without_params_is_refused_rather_than_sent_to_an_older_decode() {
    let cluster = cluster(Mode::Read, &[""], &["--vllm-version 0.26.0"], "").await;
    let message = cluster
        .proxy
        .post("/v1/completions", &json!({"prompt": "a", "n": 2}))
        .await
        .error(400)
        .await;
    assert!(
        message.contains("n > 1") && message.contains("vLLM 0.35"),
        "{message}"
    );
    cluster
        .proxy
        .post("/v1/chat/completions/batch", &json!({}))
        .await
        .error(400)
        .await;
    cluster.prefill[0].fail_once(Fault::NoParams);
    assert!(
        cluster
            .complete(false)
            .await
            .error(400)
            .await
            .contains("returned no transfer params")
    );
    assert_eq!(leg_count(&cluster.decode), 0);
}

#[tokio::test]
async fn such_requests_go_to_the_decode_workers_that_can_serve_them() {
    let cluster = cluster(Mode::Read, &[""], &["--vllm-version 0.26.0", ""], "").await;
    for _ in 0..4 {
        cluster
            .proxy
            .post("/v1/completions", &json!({"prompt": "a", "n": 2}))
            .await
            .generated()
            .await;
    }
    assert_eq!(legs(&cluster.decode[1]).len(), 4);

    // With that one down, the request is not at fault.
    cluster.decode[1].fail(Fault::Unhealthy).await;
    until_state(&cluster.proxy, &cluster.decode[1], "down").await;
    cluster
        .proxy
        .post("/v1/completions", &json!({"prompt": "a", "n": 2}))
        .await
        .error(503)
        .await;
}

#[tokio::test]
async fn a_development_build_counts_as_old_unless_a_flag_vouches_for_it() {
    let build = "--vllm-version 0.1.dev9+gabc";
    for (flags, status) in [("", 400), ("--assume-vllm-version 0.35.0", 200)] {
        let cluster = cluster(Mode::Read, &[build], &[build], flags).await;
        assert_eq!(
            cluster
                .proxy
                .post("/v1/completions", &json!({"prompt": "a", "n": 2}))
                .await
                .status,
            status
        );
    }
}

#[tokio::test]
async fn an_older_decode_reads_only_from_rank_0() {
    let cluster = cluster(Mode::Read, &["--dp 4"], &["--vllm-version 0.26.0"], "").await;
    for _ in 0..4 {
        cluster.assert_serves(Api::Completions, false).await;
        assert_eq!(
            last_leg(&cluster.prefill[0]).header("x-data-parallel-rank"),
            Some("0")
        );
    }
    cluster
        .proxy
        .process
        .logs("READ from a DP rank other than 0")
        .await;
}

#[tokio::test]
async fn an_older_worker_with_dp_and_tp_gets_no_traffic() {
    let layout = Layout::new(Mode::Write, &["--vllm-version 0.26.0 --dp 2 --tp 2"], &[""]);
    let cluster = Cluster::launch(binary(), layout, "").await;
    cluster.proxy.process.logs("its GPUs share ports").await;
    assert!(
        cluster
            .complete(false)
            .await
            .error(503)
            .await
            .contains("DP with TP needs vLLM 0.35")
    );
}

const OLD: &str = "--vllm-version 0.26.0";

#[tokio::test]
async fn token_generate_transfers_on_releases_that_read_only_nested_params() {
    for mode in [Mode::NixlPull, Mode::Read, Mode::Write] {
        let cluster = cluster(mode, &[OLD], &[OLD], "").await;
        cluster.assert_serves(Api::Generate, true).await;
        let mut body = request_body(Api::Generate, "hello", 5, false);
        body["sampling_params"]["extra_args"] = json!({"own": 1, "kv_transfer_params": {"a": 1}});
        cluster
            .proxy
            .post(Api::Generate.path(), &body)
            .await
            .generated()
            .await;
        let leg = last_leg(&cluster.decode[0]).json();
        assert_eq!(leg["sampling_params"]["extra_args"]["own"], 1);
        assert_eq!(cluster.decode[0].observed().transfers.get(), 2, "{mode:?}");
    }
}

#[tokio::test]
async fn a_prompt_is_never_cut_to_a_different_length_on_each_leg() {
    let truncated = |api, prompt: &str| {
        let mut body = request_body(api, prompt, 5, false);
        match api {
            Api::Responses => body["truncation"] = "auto".into(),
            _ => body["truncate_prompt_tokens"] = (-1).into(),
        }
        body
    };
    // The mode, the release, and the status and the transfers of a prompt that is too long.
    for (mode, release, status, transfers) in [
        (Mode::NixlPull, "", 200, 3),
        (Mode::NixlPull, OLD, 200, 0),
        (Mode::Read, OLD, 400, 0),
    ] {
        let flags = format!("{release} --max-model-len 100");
        let cluster = cluster(mode, &[&flags], &[&flags], "").await;
        let apis = [Api::Completions, Api::Chat, Api::Responses];
        for api in apis {
            let reply = cluster
                .proxy
                .post(api.path(), &truncated(api, &"word ".repeat(100)))
                .await;
            assert_eq!(reply.status, status, "{mode:?} {release} {api:?}");
        }
        assert_eq!(cluster.decode[0].observed().transfers.get(), transfers);
        for (api, body) in apis.map(|api| (api, truncated(api, "hello"))) {
            right_answer(&cluster.proxy, api, &body, 5).await;
        }
        cluster.until_settled().await;
    }
}

#[tokio::test]
async fn an_api_that_ignores_the_rank_header_avoids_a_prefill_with_several_ranks() {
    let several = format!("{OLD} --dp 2");
    let mixed = cluster(Mode::Write, &[&several, OLD], &[OLD], "").await;
    for _ in 0..4 {
        mixed.assert_serves(Api::Responses, true).await;
    }
    assert_eq!(legs(&mixed.prefill[0]).len(), 0);

    let alone = cluster(Mode::Write, &[&several], &[OLD], "").await;
    alone.assert_serves(Api::Generate, true).await;
    let body = request_body(Api::Responses, "hello", 5, true);
    let message = alone
        .proxy
        .post("/v1/responses", &body)
        .await
        .error(400)
        .await;
    assert!(
        message.contains("rank") && message.contains("vLLM 0.35"),
        "{message}"
    );
}
