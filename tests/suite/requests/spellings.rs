//! Settings as people write them. Each works as meant, or draws a message that names it.

use crate::support::*;

const MODELS: &str = "GET /v1/models";

fn plain_worker() -> Sim {
    Sim::start(worker(Role::Regular, Mode::NixlPull, "")).unwrap()
}

async fn status_with_key(proxy: &Proxy, key: &str) -> u16 {
    proxy.send(MODELS, &[("x-api-key", key)], "").await.status
}

#[tokio::test]
async fn the_ordinary_spellings_work() {
    let layout = Layout::new(Mode::NixlPull, &["", ""], &[""]);
    let [first, second, decode] = [0, 1, 2].map(|index| layout.0[index].address());
    let mut command = binary();
    command
        .env("PDPROXY_MAX_PAYLOAD_SIZE", "1Ki\r")
        .env("PDPROXY_ROUTING_HEADERS", "true\r");
    let flags = format!(
        "--vllm-pd-disaggregation --kv-connector NIXL --policy Round-Robin --prefill {first} {second} none --decode {decode} \
         --max-buffered-bytes 512Mi --kv-hold-secs 60s --drain-timeout-secs 2m --retry-max-backoff-ms 1s --log-format JSON \
         --cors-allowed-origins https://App.example/"
    );
    let proxy = Proxy::spawn(command, Ports::free(), &flags).started().await;
    let (prefill, decode) = layout.start(proxy.ports);
    let cluster = Cluster {
        proxy,
        prefill,
        decode,
    }
    .ready()
    .await;

    let body = |bytes| request_body(Api::Completions, &"a".repeat(bytes), 1, false).to_string();
    let reply = cluster
        .proxy
        .send(COMPLETIONS, &[("origin", "https://app.example")], body(900))
        .await;
    assert_eq!(
        reply.header("access-control-allow-origin"),
        Some("https://app.example")
    );
    assert!(
        reply
            .header("x-pdproxy-prefill")
            .unwrap()
            .contains("reason=turn")
    );
    let too_large = cluster.proxy.send(COMPLETIONS, &[], body(1000)).await;
    assert!(too_large.error(413).await.contains("1024 bytes"));
    assert_eq!(
        entry_of(&cluster.proxy, &cluster.decode[0]).await["state"],
        "healthy"
    );
}

#[tokio::test]
async fn a_setting_that_cannot_work_is_named() {
    for (variable, flags, message) in [
        (
            "PDPROXY_CLIENT_APIKEY",
            "",
            "PDPROXY_CLIENT_APIKEY sets no flag: write PDPROXY_CLIENT_API_KEY",
        ),
        ("PDPROXY_ADMIN_API_KEYS", "", "write PDPROXY_ADMIN_API_KEY"),
        ("UNUSED", "--max-buffered-bytes 0", "--max-buffered-bytes"),
        (
            "UNUSED",
            "--max-payload-size 12parsecs",
            "expected a size such as 512Mi",
        ),
        ("UNUSED", "--takeover-wait-secs 1m", "from 0 to 20"),
    ] {
        let mut command = binary();
        command.env(variable, "s3cret");
        let mut process = Proxy::spawn(command, Ports::free(), flags).process;
        assert!(!process.exit().await.success());
        assert!(
            process.log().contains(message) && !process.log().contains("s3cret"),
            "{}",
            process.log()
        );
    }

    let mut command = binary();
    command.envs([
        ("PDPROXY_POLCY", "random"),
        ("PDPROXY_SERVICE_HOST", "10.0.0.1"),
        ("PDPROXY_PORT_80_TCP_PORT", "80"),
    ]);
    let process = Proxy::spawn(command, Ports::free(), "").process;
    process.logs("serves on").await;
    assert_eq!(process.log().matches("has no effect").count(), 1);
    assert!(process.log().contains("PDPROXY_POLCY has no effect"));
}

#[tokio::test]
async fn every_key_that_is_given_counts() {
    let sim = plain_worker();
    let proxy = proxy(&format!(
        "--worker-urls {} --client-api-key a --client-api-key b",
        sim.config.address()
    ))
    .await;
    proxy.until_status("/readiness", 200).await;
    for (key, status) in [("a", 200), ("b", 200), ("c", 401)] {
        assert_eq!(status_with_key(&proxy, key).await, status);
    }
}
