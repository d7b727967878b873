//! The series, the dashboard and the alerts, against a real Prometheus.

use std::{fs, net::SocketAddr};

use crate::support::{api_server::kubeconfig, *};

const ALERTS: &str = include_str!("../../../deploy/chart/files/alerts.yaml");

/// An alert's query is taken without its threshold, which a healthy fleet does not cross.
fn queries() -> Vec<String> {
    let dashboard: Value =
        serde_json::from_str(include_str!("../../../deploy/grafana-dashboard.json")).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|panel| panel["targets"].as_array())
        .flatten();
    let panels = targets.map(|target| {
        target["expr"]
            .as_str()
            .unwrap()
            .replace("$__rate_interval", "1m")
            .replace("$instance", ".*")
    });
    let alerts = ALERTS
        .lines()
        .filter_map(|line| line.trim().strip_prefix("expr: "));
    let triggers = include_str!("../../../deploy/keda.yaml")
        .lines()
        .filter_map(|line| line.trim().strip_prefix("query: "));
    panels
        .chain(triggers.map(|query| query.replace("Qwen/Qwen3-8B", "sim")))
        .chain(alerts.map(|query| query.rsplitn(3, ' ').last().unwrap().to_owned()))
        .collect()
}

async fn has_data(prometheus: SocketAddr, query: &str) -> Option<bool> {
    let encoded: String = form_urlencoded::byte_serialize(query.as_bytes()).collect();
    let mut client = Client::connect(prometheus).await.ok()?;
    let answer = client
        .send(&format!("GET /api/v1/query?query={encoded}"), &[], "")
        .await
        .ok()?
        .text()
        .await;
    let answer: Value = serde_json::from_str(&answer).ok()?;
    assert_eq!(answer["status"], "success", "{query}: {answer}");
    Some(
        answer["data"]["result"]
            .as_array()?
            .iter()
            .any(|series| series["value"][1] != "NaN"),
    )
}

#[tokio::test]
async fn on_a_bad_night_every_query_has_data_and_promtool_finds_nothing_to_lint() {
    let Some(cgroup) = privileged().filter(|_| has_programs(&["prometheus", "promtool"])) else {
        return;
    };
    let folder = tempfile::tempdir().unwrap();
    let mut binary = cgroup.command(BINARY);
    binary.env(
        "KUBECONFIG",
        kubeconfig(folder.path(), free_ports(1), "none", None),
    );
    let faulty = "--step-ms 2 --fault 5xx=0.1 --fault 4xx=0.1 --fault cut-mid-event=0.1";
    let layout = Layout::new(
        Mode::Write,
        &["--vllm-version 0.26.0"],
        &[faulty, faulty, ""],
    );
    let cluster = Cluster::launch(
        binary,
        layout,
        "--ebpf require --kubernetes-fleet f --node-name n --count-tokens --max-prefill-backlog-tokens 9999",
    )
    .await
    .ready()
    .await;
    cluster.decode[2].fail(Fault::Unhealthy).await;

    let job = json!({"job_name": "pdproxy", "scrape_interval": "500ms", "static_configs": [{"targets": [cluster.proxy.ports.metrics]}]});
    fs::write(
        folder.path().join("config"),
        json!({"scrape_configs": [job]}).to_string(),
    )
    .unwrap();
    let (address, home) = (
        SocketAddr::from(([127, 0, 0, 1], free_ports(1))),
        folder.path().display(),
    );
    let _prometheus = Process::start(command(&format!(
        "prometheus --config.file {home}/config --storage.tsdb.path {home} --web.listen-address {address}"
    )));
    let queries = queries();
    assert!(queries.len() > 25);
    for query in queries {
        eventually(&format!("there is data for {query}"), async || {
            cluster.complete(true).await.text().await;
            has_data(address, &query).await == Some(true)
        })
        .await;
    }
    run(
        command("promtool check metrics"),
        &cluster.proxy.metrics().await.0,
    )
    .await;
}

#[tokio::test]
async fn the_first_failed_clean_up_is_an_increase() {
    let cluster = pair(Mode::Read, "").await;
    let series = r#"pdproxy_cleanups_total{action="write_failed",result="failed"} 0"#;
    assert!(cluster.proxy.metrics().await.0.contains(series));
}

#[tokio::test]
async fn each_alert_fires_for_its_cause_and_not_before() {
    if !has_programs(&["promtool"]) {
        return;
    }
    let cases = in_repository("tests/alerts.yaml");
    run(command(&format!("promtool test rules {cases}")), "").await;
    let cases = fs::read_to_string(cases).unwrap();
    for alert in ALERTS
        .lines()
        .filter_map(|line| line.trim().strip_prefix("- alert: "))
    {
        assert!(
            cases.contains(&format!("alertname: {alert}\n        exp_alerts:\n")),
            "{alert}"
        );
    }
}

#[tokio::test]
async fn the_series_show_where_time_went_who_waits_and_why_a_worker_is_out() {
    let cluster = cluster(
        Mode::Read,
        &["--prefill-ms 300"],
        &["--queue-ms 100 --dp 2"],
        "",
    )
    .await;
    let proxy = &cluster.proxy;
    cluster.assert_serves(Api::Chat, true).await;
    let metrics = proxy.metrics().await;
    let phase = |name: &str| {
        metrics.sum(&format!(
            "pdproxy_first_token_phase_seconds_sum phase={name}"
        ))
    };
    assert!(
        phase("prefill") >= 0.3
            && phase("handoff") + phase("decode") >= 0.1
            && phase("queue") > 0.0
    );
    let whole = metrics.sum("pdproxy_time_to_first_token_seconds_sum");
    assert!((metrics.sum("pdproxy_first_token_phase_seconds_sum") - whole).abs() < 1e-6);
    assert!(metrics.sum("pdproxy_slot_first_output_seconds role=prefill rank=0") >= 0.3);
    assert!(matches!(
        metrics.values("pdproxy_slot_first_output_seconds role=decode")[..],
        [(0.1..)]
    ));

    cluster.decode[0].fail_once(Fault::StallAfterHeaders);
    let (stalled, oldest) = (
        begin(proxy, 5, true).await,
        "pdproxy_oldest_waiting_request_seconds",
    );
    eventually("its age shows", async || {
        proxy
            .metric(&format!("{oldest} awaiting=first_token"))
            .await
            > 1.0
    })
    .await;
    assert_eq!(
        proxy
            .metric("pdproxy_slot_inflight_requests role=decode rank=1")
            .await,
        1.0
    );
    drop(stalled);
    proxy.until_metric(oldest, 0.0).await;

    cluster.decode[0].fail(Fault::Refuse).await;
    proxy
        .until_metric(
            "pdproxy_worker_state role=decode state=down cause=unreachable",
            1.0,
        )
        .await;
    assert_eq!(proxy.metric("pdproxy_ready").await, 0.0);
}
