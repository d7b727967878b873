//! The launch lines of SGLang's router in InferenceX's recipes for AMD.

use crate::support::*;

/// Starts the proxy with nothing but the line and its ports, and expects a warning for just these flags.
async fn serve_with(layout: Layout, line: &str, ignored: &[&str]) -> Cluster {
    let (ports, mut command) = (Ports::free(), binary_with_default_policies());
    let own = format!(
        "--host 127.0.0.1 --port {} --prometheus-port {}",
        ports.clients.port(),
        ports.metrics.port()
    );
    command.args(format!("{line} {} {own}", layout.urls()).split_whitespace());
    let (prefill, decode) = layout.start(ports);
    let proxy = Proxy {
        process: Process::start(command),
        ports,
    }
    .started()
    .await;
    let cluster = Cluster {
        proxy,
        prefill,
        decode,
    }
    .ready()
    .await;
    assert_eq!(cluster.proxy.get("/readiness").await.status, 200);
    for api in Api::of(Mode::Sglang) {
        cluster.assert_serves(api, true).await;
    }
    let log = cluster.proxy.process.log();
    assert_eq!(log.matches("has no effect").count(), ignored.len(), "{log}");
    assert!(
        ignored
            .iter()
            .all(|flag| log.contains(&format!("{flag} has no effect"))),
        "{log}"
    );
    cluster
}

fn disaggregated() -> Layout {
    Layout::new(Mode::Sglang, &["--dp 4"], &["--dp 2", "--dp 2"])
}

#[tokio::test]
async fn the_line_for_agents_keeps_a_routing_key_on_one_rank() {
    let line = "--pd-disaggregation --policy consistent_hashing --dp-aware --cache-threshold 0.3 --balance-abs-threshold 2 \
        --balance-rel-threshold 1.1 --disable-circuit-breaker --health-failure-threshold 100 --health-check-timeout-secs 600 \
        --health-check-interval-secs 30";
    let cluster = serve_with(disaggregated(), line, &["--dp-aware"]).await;
    let mut ranks = Vec::new();
    for prompt in 0..12 {
        let body = request_body(Api::Chat, &prompt.to_string(), 1, false).to_string();
        cluster
            .proxy
            .send(
                "POST /v1/chat/completions",
                &[("x-smg-routing-key", "one")],
                body,
            )
            .await
            .generated()
            .await;
        ranks.push(
            last_leg(&cluster.prefill[0])
                .header("x-data-parallel-rank")
                .unwrap()
                .to_owned(),
        );
    }
    ranks.dedup();
    assert_eq!(ranks.len(), 1);
}

#[tokio::test]
async fn the_line_for_fixed_lengths_runs() {
    let line = "--pd-disaggregation --policy random --prefill-policy random --decode-policy random \
        --cb-timeout-duration-secs 15 --retry-max-retries 3";
    serve_with(disaggregated(), line, &[]).await;
}

#[tokio::test]
async fn the_line_for_one_node_runs() {
    let line = "--policy consistent_hashing --request-id-headers x-correlation-id --dp-aware --prometheus-host 127.0.0.1 \
        --connect-timeout-secs 900 --request-timeout-secs 14400 --disable-health-check --disable-retries";
    let layout = Layout(vec![worker(Role::Regular, Mode::Sglang, "--dp 8")]);
    serve_with(
        layout,
        line,
        &[
            "--dp-aware",
            "--connect-timeout-secs",
            "--disable-health-check",
        ],
    )
    .await;
}

/// The recipes give no `--host`, and wait for the router from other nodes.
#[tokio::test]
async fn only_sglangs_spelling_listens_on_every_interface() {
    for (flag, host) in [
        ("--pd-disaggregation", "0.0.0.0"),
        ("--vllm-pd-disaggregation", "127.0.0.1"),
    ] {
        let printed = run(command(&format!("{BINARY} {flag} --print-config")), "").await;
        assert!(printed.contains(&format!("host = \"{host}\"")), "{printed}");
    }
}
