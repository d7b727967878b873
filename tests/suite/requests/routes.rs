//! The proxy's own routes, and those that go to one worker or to all.

use crate::support::*;

#[tokio::test]
async fn probes_are_ready_only_with_a_usable_pair() {
    let mut cluster = Cluster::launch(binary(), Layout::new(Mode::Read, &[""], &[]), "")
        .await
        .ready()
        .await;
    let text = async |proxy: &Proxy, path| {
        let reply = proxy.get(path).await;
        (reply.status, reply.text().await)
    };
    assert_eq!(text(&cluster.proxy, "/liveness").await, (200, "OK".into()));
    for path in ["/health", "/health_generate"] {
        assert_eq!(
            text(&cluster.proxy, path).await,
            (
                503,
                "Waiting for discovered workers: 1 prefill, 0 decode".into()
            )
        );
    }
    cluster.proxy.get("/v1/models").await.error(503).await;
    let readiness = cluster.proxy.get("/readiness").await;
    assert_eq!(
        (readiness.status, readiness.json().await),
        (
            503,
            json!({
                "status": "not_ready", "reason": "no healthy decode workers",
                "prefill": {"healthy": 1, "total": 1}, "decode": {"healthy": 0, "total": 0},
            })
        )
    );

    cluster.decode = Layout::new(Mode::Read, &[], &[""])
        .start(cluster.proxy.ports)
        .1;
    cluster.until_all_serve().await;
    assert_eq!(text(&cluster.proxy, "/health").await, (200, "OK".into()));
    assert_eq!(
        cluster.proxy.get("/readiness").await.json().await,
        json!({
            "status": "ready", "prefill": {"healthy": 1, "total": 1}, "decode": {"healthy": 1, "total": 1},
        })
    );
    let [prefill, decode] =
        [&cluster.prefill[0], &cluster.decode[0]].map(|sim| sim.config.address());
    let passed = format!(
        "Health generate passed on selected pair: prefill=http://{prefill}, decode=http://{decode}"
    );
    assert_eq!(
        text(&cluster.proxy, "/health_generate").await,
        (200, passed)
    );
}

#[tokio::test]
async fn health_generate_asks_the_engines_or_else_an_older_workers_health() {
    let flags = "--health-failure-threshold 1000000 --health-check-timeout-secs 30";
    let cluster = cluster(Mode::NixlPull, &["--vllm-version 0.26.0"], &[""], flags).await;
    let status = async |path| cluster.proxy.get(path).await.status;
    for (sim, fault) in [
        (&cluster.decode[0], Fault::Hung),
        (&cluster.prefill[0], Fault::Unhealthy),
    ] {
        assert_eq!(status("/health_generate").await, 200);
        sim.fail(fault).await;
        assert_eq!(
            [status("/health").await, status("/health_generate").await],
            [200, 503]
        );
        sim.heal();
    }
}

#[tokio::test]
async fn workers_lists_each_rank_with_its_load() {
    let cluster = cluster(Mode::Read, &[""], &["--dp 2 --step-ms 1000"], "").await;
    let _stream = cluster.complete(true).await;
    eventually("the models are known", async || {
        workers(&cluster.proxy)
            .await
            .iter()
            .all(|worker| worker["model_id"] == "sim")
    })
    .await;
    let listed = cluster.proxy.get("/workers").await.json().await;
    assert_eq!(
        listed["stats"],
        json!({"prefill_count": 1, "decode_count": 2, "regular_count": 0})
    );
    assert_eq!(listed["total"], 3);

    let url = format!("http://{}@0", cluster.decode[0].config.address());
    let entry = listed["workers"]
        .as_array()
        .unwrap()
        .iter()
        .find(|worker| worker["url"] == url)
        .unwrap();
    assert_eq!(
        *entry,
        json!({
            "url": url, "model_id": "sim", "worker_type": "decode", "is_healthy": true, "load": 1,
            "connection_mode": "Http", "priority": 50, "cost": 1.0, "state": "healthy", "vllm_version": "0.35.0",
            "transfer_mode": "READ", "dp_size": 2, "tp_size": 1, "warnings": [], "models": ["sim"],
        })
    );
}

#[tokio::test]
async fn other_routes_go_to_one_worker_with_their_body_untouched() {
    let cluster = pair(Mode::Read, "").await;
    assert_eq!(
        cluster.proxy.get("/v1/models").await.json().await["data"][0]["id"],
        "sim"
    );
    assert_eq!(
        cluster.proxy.get("/version").await.json().await["version"],
        "0.35.0"
    );
    let body = "{ \"prompt\": \"hello\", \"max_tokens\": 5.0, \"stream\": true }\n";
    let paths = [
        "/tokenize",
        "/detokenize",
        "/v1/messages/count_tokens",
        "/v1/chat/completions/derender",
        "/v1/responses/render",
        "/v1/embeddings",
        "/v2/rerank",
        "/generative_scoring",
        "/v1/decisions",
        "/v1/systemone",
    ];
    for path in paths {
        assert_eq!(
            cluster
                .proxy
                .send(&format!("POST {path}"), &[], body)
                .await
                .status,
            200
        );
        let sent: Vec<_> = cluster
            .workers()
            .flat_map(legs)
            .filter(|leg| leg.target == path)
            .collect();
        assert_eq!(sent.iter().map(Leg::text).collect::<Vec<_>>(), [body]);
    }

    let form = [("content-type", "multipart/form-data; boundary=x")];
    let sound = b"--x\r\ncontent-disposition: form-data; name=file\r\n\r\n\xff\r\n--x--\r\n";
    assert_eq!(
        cluster
            .proxy
            .send("POST /v1/audio/transcriptions", &form, &sound[..])
            .await
            .status,
        200
    );
    let upload = last_leg(&cluster.decode[0]);
    assert_eq!(
        (upload.header("content-type"), &upload.body[..]),
        (Some(form[0].1), &sound[..])
    );
}

#[tokio::test]
async fn routes_that_change_workers_go_to_all_and_report_any_failure() {
    let cluster = cluster(Mode::Read, &["--dp 2"], &["", ""], "").await;
    for path in [
        "/start_profile",
        "/stop_profile",
        "/reset_prefix_cache?reset_external=true",
        "/v1/load_lora_adapter",
    ] {
        assert_eq!(
            cluster
                .proxy
                .send(&format!("POST {path}"), &[], "")
                .await
                .status,
            200
        );
        assert!(cluster.workers().all(|sim| last_leg(sim).target == path));
    }
    assert_eq!(leg_count(&cluster.prefill), 4);
    for (fault, status) in [(Fault::BadRequest, 400), (Fault::InternalError, 502)] {
        cluster.decode[1].fail_once(fault);
        cluster
            .proxy
            .send("POST /start_profile", &[], "")
            .await
            .error(status)
            .await;
    }
}

#[tokio::test]
async fn a_final_slash_is_ignored_and_not_forwarded() {
    let cluster = pair(Mode::Read, "").await;
    let body = request_body(Api::Chat, "hello", 5, false);
    for end in ["", "?next=/"] {
        let reply = cluster
            .proxy
            .post(&format!("/v1/chat/completions/{end}"), &body)
            .await;
        assert_eq!(
            reply.generated().await.text,
            expected_text(Api::Chat, &body, 5)
        );
        for sim in cluster.workers() {
            assert_eq!(last_leg(sim).target, format!("/v1/chat/completions{end}"));
        }
    }
    assert_eq!(cluster.proxy.get("/health/").await.status, 200);
}

#[tokio::test]
async fn unsupported_and_unknown_routes_reach_no_worker() {
    let cluster = pair(Mode::Read, "").await;
    for (line, status) in [
        ("POST /cohere/v2/chat", 501),
        ("POST /invocations", 501),
        ("POST /v1/unknown", 404),
        ("GET /", 404),
        ("GET /v1/responses/a%2Fcancel", 404),
        ("GET /v1/completions", 405),
    ] {
        let reply = cluster.proxy.send(line, &[], "{}").await;
        assert_eq!(reply.header("content-type"), Some("application/json"));
        reply.error(status).await;
    }
    assert_eq!(leg_count(&cluster.prefill) + leg_count(&cluster.decode), 0);
}
