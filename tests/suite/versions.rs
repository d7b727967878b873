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
