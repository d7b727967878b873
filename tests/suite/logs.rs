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
