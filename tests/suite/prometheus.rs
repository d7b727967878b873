//! Against a real Prometheus.

use std::{fs, process::Command};

use crate::support::*;

#[tokio::test]
async fn prometheus_scrapes_the_proxy_and_promtool_finds_nothing_to_lint() {
    if Command::new("promtool").arg("--version").output().is_err() {
        return skip("it needs prometheus and promtool");
    }
    let cluster = cluster(Mode::Write, &[""], &["--step-ms 20"], "").await;
    cluster.decode[0].fail_once(Fault::InternalError);
    cluster.assert_serves(Api::Chat, true).await;
    let folder = tempfile::tempdir().unwrap();
    let (scrape, config) = (folder.path().join("scrape"), folder.path().join("config"));
    fs::write(&scrape, cluster.proxy.metrics().await.0).unwrap();
    let lint = Command::new("promtool")
        .args(["check", "metrics"])
        .stdin(fs::File::open(scrape).unwrap())
        .output()
        .unwrap();
    assert!(lint.status.success(), "{lint:?}");

    let job = json!({"job_name": "pdproxy", "scrape_interval": "200ms", "static_configs": [{"targets": [cluster.proxy.ports.metrics]}]});
    fs::write(&config, json!({"scrape_configs": [job]}).to_string()).unwrap();
    let address = std::net::SocketAddr::from(([127, 0, 0, 1], free_ports(1)));
    let mut command = Command::new("prometheus");
    command
        .arg("--config.file")
        .arg(config)
        .arg("--storage.tsdb.path")
        .arg(folder.path());
    command.arg(format!("--web.listen-address={address}"));
    let _prometheus = Process::start(command);
    let query = async || {
        let line = "GET /api/v1/query?query=pdproxy_time_to_first_token_seconds_count";
        let answer = Client::connect(address)
            .await
            .ok()?
            .send(line, &[], "")
            .await
            .ok()?
            .text()
            .await;
        Some(serde_json::from_str::<Value>(&answer).ok()?["data"]["result"][0]["value"][1].clone())
    };
    eventually("Prometheus has the sample", async || {
        query().await == Some("1".into())
    })
    .await;
}
