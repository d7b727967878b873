//! What the workers receive, and what the gateway gets back.

use tokio::net::TcpListener;

use super::pod::*;
use crate::{support::*, system::kernel::until_bytes_agree};

#[tokio::test]
async fn every_connector_transfers_in_every_api() {
    let parallel = (Mode::Write, "--moriio-parallel-dispatch");
    for (mode, flags) in EVERY_MODE
        .map(|mode| (mode, ""))
        .into_iter()
        .chain([parallel])
    {
        let pod = Pod::new(mode, "--tp 2", "--tp 2", flags).await;
        for api in Api::ALL {
            pod.assert_serves(api, true).await;
            pod.assert_serves(api, false).await;
        }
        pod.until_settled().await;
        assert_eq!(pod.decode[0].observed().transfers.get(), 10, "{mode:?}");
        assert!(
            !pod.proxy.process.log().contains("WARN"),
            "{}",
            pod.proxy.process.log()
        );
    }
}

#[tokio::test]
async fn write_legs_are_concurrent_only_with_parallel_dispatch() {
    for (flags, decode_legs) in [("", 0), ("--moriio-parallel-dispatch", 1)] {
        let pod = Pod::new(Mode::Write, "--prefill-ms 600000", "", flags).await;
        tokio::select! {
            _ = pod.complete(true) => panic!("prefill has not answered"),
            () = async {
                until_blocks_held(&pod.prefill[0]).await;
                until_legs(&pod.decode[0], decode_legs).await;
            } => assert_eq!(leg_count(&pod.decode), decode_legs),
        }
    }
}

#[tokio::test]
async fn no_worker_gets_the_gateways_headers_and_both_get_the_clients_key() {
    let pod = Pod::new(Mode::NixlPull, "", "", "").await;
    let (named, unused) = (pod.prefill[0].config.address(), loopback(free_ports(1)));
    let (list, unused) = (format!("http://{named} , {unused}"), unused.to_string());
    let headers = [
        (PREFILL, &*list),
        ("x-llm-d-prefiller-host-port", &unused),
        ("x-encoder-hosts-ports", &unused),
        ("x-llm-d-kv-cache-source-host-port", &unused),
        ("authorization", "Bearer theirs"),
        ("x-request-id", "from-the-gateway"),
    ];
    let reply = pod
        .proxy
        .send(COMPLETIONS, &headers, hello(true).to_string())
        .await;
    assert_eq!(reply.header("x-request-id"), Some("from-the-gateway"));
    assert_answers(reply, Api::Completions, &hello(true)).await;
    assert_eq!(
        pod.proxy
            .send("POST /tokenize", &headers, "{}")
            .await
            .status,
        200
    );
    let all: Vec<_> = pod.workers().flat_map(legs).collect();
    assert_eq!(all.len(), 3);
    for leg in all {
        assert!(
            leg.headers.keys().all(
                |name| !name.as_str().contains("host-port") && !name.as_str().contains("hosts")
            )
        );
        assert_eq!(leg.header("authorization"), Some("Bearer theirs"));
    }
}

#[tokio::test]
async fn without_the_header_decode_serves_alone_and_a_client_steers_no_transfer() {
    for mode in EVERY_MODE {
        let pod = Pod::new(mode, "", "", "").await;
        let mut body = hello(true);
        assert_answers(
            pod.proxy.post("/v1/completions", &body).await,
            Api::Completions,
            &body,
        )
        .await;
        body["kv_transfer_params"] = json!({"do_remote_prefill": true, "remote_host": "127.0.0.9"});
        for path in ["/v1/completions", "/v1/%63ompletions", "/invocations"] {
            let reply = pod.proxy.post(path, &body).await;
            if mode == Mode::Mooncake && path != "/invocations" {
                assert!(reply.error(400).await.contains("--trusted-sidecars"));
                continue;
            }
            let leg = last_leg(&pod.decode[0]);
            assert_eq!((&*leg.target, leg.params()), (path, Value::Null));
        }
        assert_eq!(pod.prefill[0].observed().connections.get(), 0);
    }
}

#[tokio::test]
async fn several_choices_and_lists_get_one_workers_answer() {
    let pod = Pod::new(Mode::Write, "", CACHE, "").await;
    let long = "word ".repeat(1000);
    for (mut body, transfers) in [
        (json!({"prompt": long, "n": 3}), 1),
        (json!({"prompt": ["a", "b"]}), 3),
        (json!({"prompt": "a", "n": 2}), 3),
    ] {
        body["max_tokens"] = 5.into();
        let through = pod.ask(Api::Completions, &body).await.json().await;
        let alone = pod.proxy.post("/v1/completions", &body).await.json().await;
        assert_eq!(through["choices"], alone["choices"]);
        assert!(through["choices"].as_array().unwrap().len() > 1);
        assert_eq!(pod.decode[0].observed().transfers.get(), transfers);
    }
}

#[tokio::test]
async fn usage_has_prefills_cache_hits() {
    let pod = Pod::new(Mode::NixlPull, "--cached-tokens 2", "", "").await;
    let usage = pod.complete(false).await.json().await["usage"].take();
    assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], 2);
}

#[tokio::test]
async fn a_trusted_sidecars_prefill_leg_passes_through_to_a_worker_that_has_both_roles() {
    let pod = Pod::new(Mode::NixlPull, "", "", "").await;
    for (trusted, transfers) in [("127.0.0.2", 0), ("127.0.0.1", 1)] {
        let flags = format!(
            "--model-server-port={} --trusted-sidecars={trusted}",
            pod.prefill[0].config.port
        );
        let in_front = start(sidecar(), free_ports(1), &flags).await;
        let reply = pod
            .ask_with(
                &in_front.ports.clients.to_string(),
                Api::Completions,
                &hello(true),
            )
            .await;
        assert_answers(reply, Api::Completions, &hello(true)).await;
        assert_eq!(pod.decode[0].observed().transfers.get(), transfers);
    }
}

#[tokio::test]
async fn other_routes_and_their_answers_are_untouched() {
    let decode = TcpListener::bind(loopback(0)).await.unwrap();
    let flags = format!(
        "--model-server-port={}",
        decode.local_addr().unwrap().port()
    );
    let proxy = start(sidecar(), free_ports(1), &flags).await;
    // This worker fails every request, and gives what it received as the body.
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = decode.accept().await {
            tokio::spawn(async move {
                let mut received = Vec::new();
                while !received.ends_with(b"<end>") {
                    received.push(stream.read_u8().await?);
                }
                let head = format!(
                    "HTTP/1.1 507 Full\r\nx-own: 1\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
                    received.len()
                );
                stream
                    .write_all(&[head.as_bytes(), &received].concat())
                    .await
            });
        }
    });
    let body = format!(
        r#"not JSON: {{"kv_transfer_params": "{}"}}<end>"#,
        "x".repeat(20_000)
    );
    let headers = [
        ("x-request-id", "theirs"),
        ("x-data-parallel-rank", "1"),
        ("content-type", "text/plain"),
        ("content-encoding", "gzip"),
        ("accept-encoding", "br"),
        ("origin", "http://a"),
        ("access-control-request-method", "POST"),
    ];
    for line in [
        "GET /metrics",
        "POST /v1/embeddings?a=%20",
        "GET /v1/models/",
        "OPTIONS /v1/completions",
        "POST /workers",
        "POST /health",
    ] {
        let reply = proxy.send(line, &headers, body.clone()).await;
        assert_eq!(
            (reply.status, reply.header("x-own")),
            (507, Some("1")),
            "{line}"
        );
        assert_eq!(reply.header("access-control-allow-origin"), None);
        let received = reply.text().await;
        let (head, received_body) = received.split_once("\r\n\r\n").unwrap();
        assert_eq!(received_body, body);
        let mut lines: Vec<_> = head.lines().map(str::to_owned).collect();
        let mut expected = Vec::from(headers.map(|(name, value)| format!("{name}: {value}")));
        expected.extend([
            format!("{line} HTTP/1.1"),
            "host: proxy".into(),
            format!("content-length: {}", body.len()),
        ]);
        lines.sort();
        expected.sort();
        assert_eq!(lines, expected);
    }
}

#[tokio::test]
async fn metrics_are_decodes_and_a_stream_on_another_route_is_not_held_back() {
    let pod = Pod::new(Mode::NixlPull, "", "", "").await;
    let metrics = pod.proxy.get("/metrics").await.text().await;
    assert!(metrics.contains("vllm:num_requests_running") && !metrics.contains("pdproxy_"));
    let mut stream = pod.proxy.get("/trainer/stream/lines").await;
    assert_eq!(stream.chunk().await.unwrap().unwrap(), "first\n");
}

#[tokio::test]
async fn sigterm_lets_a_stream_finish_and_health_stays_200() {
    let mut pod = Pod::new(Mode::NixlPull, "", "--step-ms 20", "").await;
    let stream = pod
        .ask(
            Api::Completions,
            &request_body(Api::Completions, "a", 1_000_000, true),
        )
        .await;
    pod.proxy.process.signal(Signal::TERM);
    pod.proxy.process.logs("shutting down").await;
    assert_eq!(pod.complete(false).await.status, 503);
    assert_eq!(pod.proxy.get("/health").await.status, 200);
    assert_eq!(pod.decode[0].observed().running.get(), 1);
    drop(stream);
    assert!(pod.proxy.process.exit().await.success());
}

#[tokio::test]
async fn kernel_counts_a_named_workers_bytes() {
    let Some(cgroup) = privileged() else { return };
    let mut command = cgroup.command(BINARY);
    command.args(["sidecar", "--ebpf=require"]);
    let pod = Pod::launch(command, Layout::new(Mode::NixlPull, &[""], &[""]), "").await;
    pod.assert_serves(Api::Chat, true).await;
    until_bytes_agree(&pod.proxy, &pod.prefill[0]).await;
}
