//! Adding, removing and draining workers by hand.

use crate::support::*;

fn url(sim: &Sim) -> String {
    format!("http://{}", sim.config.address())
}

fn path(sim: &Sim) -> String {
    format!(
        "/workers/{}",
        url(sim).replace(':', "%3A").replace('/', "%2F")
    )
}

async fn call(proxy: &Proxy, line: &str, body: &Value) -> (u16, Value) {
    let reply = proxy.send(line, &[], body.to_string()).await;
    let (status, text) = (reply.status, reply.text().await);
    (status, serde_json::from_str(&text).unwrap_or(text.into()))
}

#[tokio::test]
async fn plain_workers_are_added_listed_and_removed_in_vllm_routers_shapes() {
    let proxy = proxy("--worker-urls").await;
    let sim = Sim::start(worker(Role::Regular, Mode::Read, "")).unwrap();
    let (url, path, none) = (url(&sim), path(&sim), &Value::Null);
    let added = format!("Successfully added worker: {url}");
    let new = &json!({"url": url, "model_id": "m", "priority": 3});
    let exists = format!("Worker {url} already exists");

    assert_eq!(
        call(&proxy, "POST /workers", new).await,
        (200, json!({"success": true, "message": added}))
    );
    assert_eq!(
        call(&proxy, "POST /workers", new).await,
        (400, json!({"error": exists, "code": "ADD_WORKER_FAILED"}))
    );
    proxy.until_status("/v1/models", 200).await;
    for path in [&path, &format!("/workers/{url}")] {
        let entry = proxy.get(path).await.json().await;
        assert_eq!(
            [&entry["url"], &entry["is_healthy"], &entry["worker_type"]],
            [&json!(url), &json!(true), &json!("regular")]
        );
    }
    assert_eq!(
        proxy.get("/list_workers").await.json().await,
        json!({"urls": [url]})
    );
    assert_eq!(
        proxy.get("/get_loads").await.json().await,
        json!({"workers": [{"worker": url, "load": 0}]})
    );
    assert_eq!(
        call(&proxy, "POST /flush_cache", &json!({})).await,
        (200, json!("Cache flushed on all servers"))
    );
    assert_eq!(last_leg(&sim).target, "/reset_prefix_cache");

    let removed = json!({"success": true, "message": format!("Worker {url} removed successfully")});
    for _ in 0..2 {
        assert_eq!(
            call(&proxy, &format!("DELETE {path}"), none).await,
            (200, removed.clone())
        );
    }
    let unknown = json!({"error": format!("Worker {url} not found"), "code": "WORKER_NOT_FOUND"});
    assert_eq!(
        call(&proxy, &format!("GET {path}"), none).await,
        (404, unknown)
    );
    assert_eq!(
        call(&proxy, &format!("POST /add_worker?url={url}"), none).await,
        (200, json!(added))
    );
    assert_eq!(
        call(&proxy, &format!("POST /add_worker?url={url}"), none).await,
        (400, json!(exists))
    );
    assert_eq!(
        call(&proxy, &format!("POST /remove_worker?url={url}"), none).await,
        (200, json!(format!("Successfully removed worker: {url}")))
    );
    assert_eq!(proxy.get("/health").await.status, 503);
}

#[tokio::test]
async fn a_worker_that_does_not_fit_is_refused_with_the_cause() {
    let nixl = proxy("--vllm-pd-disaggregation --kv-connector nixl").await;
    let moriio = proxy("").await;
    for (proxy, body, cause) in [
        (
            &nixl,
            json!({"url": "http://127.0.0.1:1"}),
            "worker_type must be prefill or decode",
        ),
        (
            &nixl,
            json!({"url": "grpc://127.0.0.1:1", "worker_type": "decode"}),
            "does not start with http",
        ),
        (
            &nixl,
            json!({"url": "http://127.0.0.1:1", "worker_type": "decode", "dp_size": 0}),
            "no ranks",
        ),
        (
            &nixl,
            json!({"worker_type": "decode"}),
            "missing field `url`",
        ),
        (
            &moriio,
            json!({"url": "http://127.0.0.1:1", "worker_type": "decode"}),
            "must register themselves",
        ),
    ] {
        let (status, answer) = call(proxy, "POST /workers", &body).await;
        assert!(
            status == 400 && answer["error"].as_str().unwrap().contains(cause),
            "{answer}"
        );
    }
    nixl.send(
        "POST /add_worker?url=http://127.0.0.1:1",
        &[("origin", "https://page.example")],
        "",
    )
    .await
    .error(403)
    .await;
}

#[tokio::test]
async fn removal_lets_open_streams_finish() {
    let mut cluster = cluster(Mode::Mooncake, &[""], &["--step-ms 20"], "").await;
    let body = request_body(Api::Chat, "a", 100, true);
    let stream = cluster.proxy.post("/v1/chat/completions", &body).await;
    let loads = json!({format!("prefill_{}", url(&cluster.prefill[0])): 0, format!("decode_{}", url(&cluster.decode[0])): 1});
    eventually("decode has the load", async || {
        cluster.proxy.get("/get_loads").await.json().await == json!({"loads": loads, "errors": []})
    })
    .await;

    cluster
        .decode
        .push(Sim::start(worker(Role::Decode, Mode::Mooncake, "--dp 2")).unwrap());
    let new = json!({"url": url(&cluster.decode[1]), "worker_type": "decode", "dp_size": 2});
    assert_eq!(call(&cluster.proxy, "POST /workers", &new).await.0, 200);
    cluster.until_all_serve().await;
    assert_eq!(
        call(
            &cluster.proxy,
            &format!("DELETE {}", path(&cluster.decode[0])),
            &Value::Null
        )
        .await
        .0,
        200
    );
    for _ in 0..4 {
        cluster.assert_serves(Api::Completions, true).await;
    }
    assert_eq!(legs(&cluster.decode[0]).len(), 1);
    assert_eq!(
        stream.generated().await.text,
        expected_text(Api::Chat, &body, 100)
    );
    cluster
        .proxy
        .until_status(&path(&cluster.decode[0]), 404)
        .await;
}

#[tokio::test]
async fn a_discovered_worker_stays_drained_through_its_heartbeats_and_a_takeover() {
    let mut cluster = cluster(Mode::Read, &[""], &["", ""], "").await;
    let (drained, none) = (path(&cluster.decode[0]), &Value::Null);
    let (status, answer) = call(&cluster.proxy, &format!("DELETE {drained}"), none).await;
    assert!(
        status == 400 && answer["error"].as_str().unwrap().contains("drain it"),
        "{answer}"
    );
    assert_eq!(
        call(&cluster.proxy, &format!("POST {drained}/drain"), none)
            .await
            .0,
        200
    );

    let new = Proxy::spawn(binary(), cluster.proxy.ports, "--takeover");
    assert!(
        std::mem::replace(&mut cluster.proxy, new)
            .process
            .exit()
            .await
            .success()
    );
    eventually("heartbeats come here", async || {
        cluster.proxy.metric("pdproxy_registrations_total").await >= 3.0
    })
    .await;
    for _ in 0..4 {
        cluster.assert_serves(Api::Completions, true).await;
    }
    until_state(&cluster.proxy, &cluster.decode[0], "drained").await;
    assert_eq!(legs(&cluster.decode[0]).len(), 0);

    assert_eq!(
        call(&cluster.proxy, &format!("POST {drained}/undrain"), none)
            .await
            .0,
        200
    );
    for _ in 0..4 {
        cluster.assert_serves(Api::Completions, true).await;
    }
    assert_eq!(legs(&cluster.decode[0]).len(), 2);
}

#[tokio::test]
async fn a_takeover_keeps_edits_by_hand_and_follows_changed_flags() {
    let sims = [(); 5].map(|()| Sim::start(worker(Role::Regular, Mode::Read, "")).unwrap());
    let [kept, removed, dropped, added, new] = sims.each_ref().map(url);
    let mut old = proxy(&format!("--worker-urls {kept} {removed} {dropped}")).await;
    call(&old, &format!("POST /add_worker?url={added}"), &Value::Null).await;
    call(
        &old,
        &format!("POST /remove_worker?url={removed}"),
        &Value::Null,
    )
    .await;

    let next = Proxy::spawn(
        binary(),
        old.ports,
        &format!("--takeover --worker-urls {kept} {removed} {new}"),
    );
    assert!(old.process.exit().await.success());
    let mut expected = [kept, added, new];
    expected.sort();
    assert_eq!(
        next.get("/list_workers").await.json().await,
        json!({"urls": expected})
    );
}

#[tokio::test]
async fn a_refused_worker_leaves_no_setting_behind() {
    let proxy = proxy("").await;
    let config = SimConfig {
        register: Some(proxy.ports.discovery),
        ..worker(Role::Decode, Mode::Read, "")
    };
    let entry = json!({"url": config.address(), "worker_type": "regular", "weight": 7});
    assert_eq!(proxy.post("/workers", &entry).await.status, 400);
    let sim = Sim::start(config).unwrap();
    until_state(&proxy, &sim, "healthy").await;
    assert_eq!(entry_of(&proxy, &sim).await["weight"], Value::Null);
}
