//! Routes that only the workers know, which `--pass-route` forwards.

use crate::support::*;

const GENERATE: &str = "POST /trainer/v1/generate";

#[tokio::test]
async fn a_passed_request_goes_whole_to_one_worker_by_its_session() {
    let flags = "--pass-route /other /trainer/ --policy sticky_least_loaded";
    let cluster = cluster(Mode::NixlPull, &[""], &["", ""], flags).await;
    for _ in 0..3 {
        let by_header = cluster.proxy.send(GENERATE, &[("x-session-id", "a")], "{}");
        assert_eq!(by_header.await.status, 200);
    }
    for _ in 0..2 {
        let by_body = cluster.proxy.send(GENERATE, &[], r#"{"session_id":"b"}"#);
        assert_eq!(by_body.await.status, 200);
    }
    let mut counts: Vec<_> = cluster.workers().map(|sim| legs(sim).len()).collect();
    counts[1..].sort_unstable();
    assert_eq!(counts, [0, 2, 3]);

    let series = "pdproxy_requests_total route=passed outcome=ok";
    cluster.proxy.until_metric(series, 5.0).await;
    assert!(!cluster.proxy.metrics().await.0.contains("trainer"));
}

#[tokio::test]
async fn cache_aware_finds_the_prompt_of_a_passed_request() {
    let flags = "--pass-route /trainer --policy cache_aware --routing-headers";
    let cluster = cluster(Mode::NixlPull, &[""], &["", ""], flags).await;
    let body = json!({"token_ids": vec![1234; 1000]});
    for reason in ["new_prefix", "cached_prefix"] {
        let reply = cluster.proxy.post("/trainer/generate", &body).await;
        assert!(reply.header("x-pdproxy-decode").unwrap().contains(reason));
    }
}

#[tokio::test]
async fn json_loses_its_transfer_params_and_everything_else_passes_through() {
    let cluster = pair(Mode::NixlPull, "--pass-route /trainer/").await;
    let (proxy, sim) = (&cluster.proxy, &cluster.decode[0]);
    let with_params = r#"{"a":1,"kv_transfer_params":{"remote_host":"b"}}"#;
    for kind in ["application/json", "text/plain"] {
        proxy
            .send(GENERATE, &[("content-type", kind)], with_params)
            .await;
        assert_eq!(last_leg(sim).json(), json!({"a": 1}));
        assert_eq!(last_leg(sim).header("content-type"), Some(kind));
    }
    // Python would read this, and the proxy cannot remove anything from it.
    let utf16: Vec<_> = with_params
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    proxy.send(GENERATE, &[], utf16).await.error(400).await;

    let bodies: [&[u8]; 5] = [b"", b"[1]", b"{\x01\xff", b"a=b", b"{\"a\":1}\n{\"a\":2}\n"];
    for (method, body) in ["GET", "POST", "PUT", "PATCH", "DELETE"]
        .into_iter()
        .zip(bodies)
    {
        let target = "/trainer/a%20b?c=%2F..";
        let reply = proxy.send(&format!("{method} {target}"), &[], body).await;
        assert_eq!(reply.text().await, method);
        let leg = last_leg(sim);
        assert_eq!((&*leg.target, &*leg.body), (target, body));
    }
    let head = proxy.send("HEAD /trainer/a", &[], "").await;
    assert_eq!(
        (head.status, head.header("content-length")),
        (200, Some("4"))
    );
    proxy
        .send("BREW /trainer/a", &[], "")
        .await
        .error(405)
        .await;

    // These streams never end, so a proxy that held them back would send nothing.
    for kind in ["events", "lines"] {
        let mut reply = proxy.get(&format!("/trainer/stream/{kind}")).await;
        assert_eq!(reply.chunk().await.unwrap().unwrap(), "first\n");
    }
    cluster.until_settled().await;
}

#[tokio::test]
async fn a_prefix_opens_no_way_around_the_keys() {
    let flags = "--pass-route /trainer /v1 /sleep /workers --client-api-key c --admin-api-key a";
    let cluster = pair(Mode::NixlPull, flags).await;
    // With an Origin, a caller on loopback is no administrator.
    let status = async |line: &str, key: &str| {
        let headers = [("origin", "http://page"), ("x-api-key", key)];
        cluster.proxy.send(line, &headers, "{}").await.status
    };
    assert_eq!(status(GENERATE, "wrong").await, 401);
    for (line, expected) in [
        ("POST /v1/load_lora_adapter", 403),
        ("POST /workers", 403),
        ("POST /sleep", 403),
        ("POST /v1/fault_%74olerance/apply", 403),
        ("PUT /v1/load_lora_adapter", 405),
        ("POST /v1/load_lora_%61dapter", 404),
        ("POST /v1/LOAD_lora_adapter", 404),
        ("POST /v1/load_lora_%2561dapter", 404),
        ("POST /v1/load_lora_adapter%0A", 404),
        ("POST /v1/load_lora_adapter;a", 404),
        ("POST /v1/load_lora_adapter//", 404),
        ("POST /v1//load_lora_adapter", 404),
        ("POST /v1/./load_lora_adapter", 404),
        ("POST /v1/chat%2Fcompletions", 404),
        ("POST /trainer/../start_profile", 404),
        ("POST /trainer/%2e%2E%2fstart_profile", 404),
        ("POST /trainer/..%5cstart_profile", 404),
        ("POST /trainers", 404),
    ] {
        assert_eq!(status(line, "c").await, expected, "{line}");
    }
    assert_eq!(leg_count(&cluster.decode) + leg_count(&cluster.prefill), 0);

    for (line, key) in [(GENERATE, "c"), ("POST /sleep", "a")] {
        assert_eq!(status(line, key).await, 200, "{line}");
        assert_eq!(last_leg(&cluster.decode[0]).header("x-api-key"), None);
    }
}

#[test]
fn a_prefix_must_be_a_plain_path_below_the_root() {
    for prefix in ["/", "trainer", "/a/../b", "/a%2f"] {
        let output = binary().args(["--pass-route", prefix]).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(
            errors.contains(&format!("invalid value '{prefix}'")),
            "{errors}"
        );
    }
}
