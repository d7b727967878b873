//! The log's formats, and a reader that has stopped.

use crate::support::*;

#[tokio::test]
async fn in_json_every_line_parses_and_client_text_stays_text() {
    let cluster = pair(Mode::Read, "--log-format json --access-log --mini-lb").await;
    let (id, body) = (
        r#"a","status":500,"b":""#,
        request_body(Api::Completions, "hello", 5, true),
    );
    cluster
        .proxy
        .send(COMPLETIONS, &[("x-request-id", id)], body.to_string())
        .await
        .text()
        .await;
    cluster.proxy.process.logs("total_ms").await;
    let lines: Vec<Value> = cluster
        .proxy
        .process
        .log()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let access = lines
        .iter()
        .find(|line| line["target"] == "access")
        .unwrap();
    assert_eq!(
        (&access["client_id"], &access["status"]),
        (&json!(id), &json!(200))
    );
    assert!(
        last_leg(&cluster.decode[0])
            .header("x-request-id")
            .unwrap()
            .ends_with(access["id"].as_str().unwrap())
    );
    assert!(
        access["prefill_ms"].as_f64() <= access["total_ms"].as_f64() && access["queue_ms"].is_f64()
    );
}

#[tokio::test]
async fn a_log_that_nobody_reads_drops_lines_and_holds_up_no_request() {
    let (_unread, writer) = std::io::pipe().unwrap();
    let mut command = std::process::Command::new("sh");
    // The harness reads a child's output, so the log is sent to the pipe by its path.
    let path = format!(
        "/proc/{}/fd/{}",
        std::process::id(),
        std::os::fd::AsRawFd::as_raw_fd(&writer)
    );
    command.args(["-c", &format!(r#"exec "$0" "$@" 2> {path}"#), BINARY]);
    let proxy = Proxy::spawn(command, Ports::free(), "--ebpf off --shards 1 --access-log")
        .started()
        .await;
    let mut client = proxy.connect().await;
    for _ in 0..10_000 {
        assert_eq!(
            client
                .send("GET /liveness", &[], "")
                .await
                .unwrap()
                .text()
                .await,
            "OK"
        );
    }
    assert!(proxy.metric("pdproxy_log_lines_dropped_total").await > 0.0);
}

#[tokio::test]
async fn a_workers_reason_for_failing_is_logged_without_the_prompt() {
    let cluster = pair(Mode::Read, "--disable-retries").await;
    let (proxy, process) = (&cluster.proxy, &cluster.proxy.process);
    cluster.decode[0].fail_once(Fault::ErrorBeforeOutput);
    cluster.complete(true).await.error(502).await;
    process
        .logs("sent an error event: Internal server error")
        .await;

    let long_prompt = "my diagnosis is private. ".repeat(4000);
    for (count, prompt) in [(1, "my diagnosis"), (2, &long_prompt)] {
        cluster.prefill[0].fail_once(Fault::QuotingError);
        let reply = proxy
            .post("/v1/completions", &json!({"prompt": prompt}))
            .await;
        assert!(!reply.error(502).await.contains("ValueError"));
        let cause = "answered 500 Internal Server Error: ValueError: cannot render ****";
        eventually("the cause is logged", async || {
            process.log().matches(cause).count() == count
        })
        .await;
    }
    assert!(!process.log().contains("diagnosis"));
}

#[tokio::test]
async fn the_cause_of_a_lookup_or_http_error_is_logged() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    // glibc refuses a name that starts with a dash, without asking any server.
    let flags = format!(
        "--worker-urls http://{} http://-a.invalid",
        listener.local_addr().unwrap()
    );
    let proxy = proxy(&flags).await;
    let (mut probe, _) = listener.accept().await.unwrap();
    probe.read_exact(&mut [0; 4]).await.unwrap();
    probe.write_all(b"SSH-2.0-OpenSSH\r\n\r\n").await.unwrap();
    proxy
        .process
        .logs("sent something that is not HTTP (invalid HTTP version)")
        .await;
    proxy
        .process
        .logs("its name has no usable address (failed to lookup address information")
        .await;
}

/// The log's lines, once this many requests have ended.
async fn json_lines(proxy: &Proxy, requests: usize) -> Vec<Value> {
    let log = || proxy.process.log();
    eventually("the requests are logged", async || {
        log().matches("total_ms").count() == requests
    })
    .await;
    log()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[tokio::test]
async fn one_id_finds_every_attempt() {
    let cluster = pair(Mode::NixlPull, "--log-format json --access-log").await;
    for (requests, own_id) in [(1, None), (2, Some("my-own-id"))] {
        cluster.prefill[0].fail_once(Fault::InternalError);
        cluster.decode[0].fail_once(Fault::CutMidEvent);
        let (before, body) = (
            legs(&cluster.prefill[0]).len(),
            request_body(Api::Chat, "hello", 5, true),
        );
        let headers: Vec<_> = own_id.iter().map(|&id| ("x-request-id", id)).collect();
        let reply = cluster
            .proxy
            .send("POST /v1/chat/completions", &headers, body.to_string())
            .await;
        let id = reply.header("x-request-id").unwrap().to_owned();
        let stream = reply.text().await;

        let mut lines = json_lines(&cluster.proxy, requests).await;
        lines.retain(|line| line.to_string().contains(&id));
        let [first, second, access] = &lines[..] else {
            panic!("{lines:?}");
        };
        let request = access["id"].as_str().unwrap();
        assert!(first["message"].as_str().unwrap().contains("answered 500"));
        assert!(
            second["message"]
                .as_str()
                .unwrap()
                .starts_with(&format!("request {request}: in mid-stream"))
        );
        assert!(stream.contains(&format!("(request {request})")));
        let at_worker: Vec<_> = legs(&cluster.prefill[0])[before..]
            .iter()
            .map(|leg| json!(leg.header("x-request-id").unwrap().rsplit('_').next()))
            .collect();
        assert_eq!(at_worker, [json!(request), second["attempt"].clone()]);
        assert_eq!(access["last_attempt"], second["attempt"]);
        assert!(
            second["attempt"] != request
                && second["attempt"].as_str().unwrap()[..20] == request[..20]
        );
        cluster.until_settled().await;
    }
}

#[tokio::test]
async fn the_access_log_accounts_for_the_whole_time_and_the_tokens() {
    let flags = "--log-format json --access-log --count-tokens --stream-idle-timeout-secs 0.5 --first-token-timeout-secs 2";
    let cluster = cluster(
        Mode::NixlPull,
        &["--cached-tokens 1"],
        &["--step-ms 100"],
        flags,
    )
    .await;
    cluster.complete(false).await.text().await;
    cluster.complete(true).await.text().await;
    cluster.decode[0].fail_once(Fault::StallMidStream);
    cluster.complete(true).await.text().await;
    cluster.prefill[0].fail_once(Fault::StallBeforeHeaders);
    cluster.complete(true).await.text().await;

    let mut lines = json_lines(&cluster.proxy, 4).await;
    lines.retain(|line| line["target"] == "access");
    let least = [
        ("decode_ms", 300.0),
        ("relay_ms", 200.0),
        ("longest_gap_ms", 450.0),
        ("prefill_ms", 1900.0),
    ];
    for (line, (field, least)) in lines.iter().zip(least) {
        let time = |field: &str| line[field].as_f64().unwrap_or(0.0);
        let phases = ["queue", "retry", "prefill", "handoff", "decode", "relay"];
        let sum: f64 = phases
            .iter()
            .map(|phase| time(&format!("{phase}_ms")))
            .sum();
        assert!(
            (sum - time("total_ms")).abs() < 0.01 && time(field) >= least,
            "{line}"
        );
        assert_eq!([&line["tenant"], &line["model"]], ["default", "sim"]);
    }
    let tokens = |line: &Value| {
        json!([
            line["cached_tokens"],
            line["output_tokens"],
            line["tokens_estimated"]
        ])
    };
    let expected = json!([[1, 5, null], [1, 5, null], [1, 2, true], [null, null, null]]);
    assert_eq!(lines.iter().map(tokens).collect::<Value>(), expected);
}
