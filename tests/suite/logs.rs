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
