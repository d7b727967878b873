//! Starting and stopping.

use std::net::TcpListener;

use crate::support::*;

async fn refusal_to_start(ports: Ports, flags: &str) -> String {
    let mut proxy = Proxy::spawn(binary(), ports, flags);
    assert!(!proxy.process.exit().await.success());
    proxy.process.log()
}

#[tokio::test]
async fn a_port_that_cannot_be_bound_ends_the_process_with_a_clear_message() {
    let ports = Ports::free();
    for (address, purpose) in [
        (ports.discovery, "worker registrations"),
        (ports.clients, "clients"),
        (ports.metrics, "metrics"),
    ] {
        let _taken = TcpListener::bind(address).unwrap();
        let log = refusal_to_start(ports, "--log-level critical").await;
        assert!(
            log.contains(&format!(
                "cannot listen for {purpose} on {address}: port in use"
            )),
            "{log}"
        );
    }
    let running = proxy("").await;
    assert!(
        refusal_to_start(running.ports, "")
            .await
            .contains("port in use")
    );
}

#[tokio::test]
async fn a_bad_flag_is_named() {
    for flags in [
        "--policy fastest",
        "--shards 0",
        "--kv-hold-secs -1",
        "--kv-hold-secs NaN",
        "--discovery-allow 10.0.0.0/33",
        "--vllm-discovery-address nowhere",
        "--api-key-file /nonexistent",
        "--worker-ca-path /dev/null",
        "--tls-cert-path /nonexistent --tls-key-path /nonexistent",
        "--client-api-key-file /dev/null",
    ] {
        let flag = flags.split(' ').next().unwrap().trim_end_matches("-file");
        let log = refusal_to_start(Ports::free(), &flags.replacen(' ', "=", 1)).await;
        assert!(log.contains(flag), "{flags}: {log}");
    }
}

#[tokio::test]
async fn the_log_level_takes_vllm_routers_names() {
    for (level, has_info, has_warning) in [
        ("debug", true, true),
        ("warning", false, true),
        ("error", false, false),
    ] {
        let mut proxy = proxy(&format!("--log-level {level}")).await;
        until_closed(raw(proxy.ports.discovery, "junk").await).await;
        proxy
            .until_metric("pdproxy_registrations_rejected_total", 1.0)
            .await;
        proxy.process.signal(Signal::TERM);
        assert!(proxy.process.exit().await.success());
        let log = proxy.process.log();
        assert_eq!(
            (log.contains("INFO"), log.contains("WARN")),
            (has_info, has_warning),
            "{log}"
        );
    }
}

#[tokio::test]
async fn sigterm_fails_readiness_and_lets_open_streams_finish() {
    let mut cluster = cluster(Mode::Write, &[""], &["--step-ms 20"], "").await;
    let body = request_body(Api::Chat, "a", 150, true);
    let stream = cluster.proxy.post("/v1/chat/completions", &body).await;
    let _idle = cluster.proxy.connect().await;
    cluster.proxy.process.signal(Signal::TERM);
    cluster.proxy.until_status("/readiness", 503).await;
    assert_eq!(cluster.proxy.get("/liveness").await.status, 200);
    let refused = cluster.complete(true).await;
    assert_eq!(refused.header("connection"), Some("close"));
    assert!(refused.error(503).await.contains("shutting down"));

    let generated = stream.generated().await;
    assert_eq!(
        (generated.text, generated.ending),
        (expected_text(Api::Chat, &body, 150), Ending::Finished)
    );
    assert_eq!(cluster.proxy.process.exit().await.code(), Some(0));
}

#[tokio::test]
async fn a_drain_waits_for_clean_ups() {
    let mut cluster = cluster(
        Mode::Write,
        &["--fault reset"],
        &[""],
        "--kv-hold-secs 2 --disable-retries",
    )
    .await;
    cluster.complete(true).await.error(502).await;
    cluster.proxy.process.signal(Signal::TERM);
    assert_eq!(cluster.proxy.process.exit().await.code(), Some(0));
    assert_eq!(cluster.decode[0].observed().notices(), ["write_failed"]);
}

#[tokio::test]
async fn a_drain_ends_at_its_timeout_or_at_a_second_signal() {
    for (timeout, code) in [(0.5, 0), (600.0, 1)] {
        let mut cluster = cluster(
            Mode::Read,
            &[""],
            &["--step-ms 600000"],
            &format!("--drain-timeout-secs {timeout}"),
        )
        .await;
        let mut stream = cluster.complete(true).await;
        cluster.proxy.process.signal(Signal::TERM);
        if code == 1 {
            cluster.proxy.until_status("/readiness", 503).await;
            cluster.proxy.process.signal(Signal::INT);
        }
        assert_eq!(cluster.proxy.process.exit().await.code(), Some(code));
        assert!(
            stream.try_text().await.is_err(),
            "a cut stream must not look finished"
        );
    }
}
