//! Tenants' counts and limits across takeovers, reloads and restarts.

use std::net::SocketAddr;

use super::tenants::{TenantsFile, ask_as};
use crate::{cluster::takeover::successor, support::*};

const OUTPUT: &str = "pdproxy_tenant_tokens_total kind=output";

fn tenants(names: &[&str], more: &str) -> String {
    names
        .iter()
        .map(|name| format!("[tenants.{name}]\nkeys = ['{name}']\n{more}\n"))
        .collect()
}

async fn stream_as(proxy: &Proxy, key: &str, tokens: u64) -> Reply {
    ask_as(
        proxy,
        key,
        Api::Completions,
        &request_body(Api::Completions, "a prompt", tokens, true),
    )
    .await
}

async fn finish(reply: Reply) {
    assert_eq!(reply.generated().await.ending, Ending::Finished);
}

struct Prometheus {
    address: SocketAddr,
    _parts: (Process, tempfile::TempDir),
}

impl Prometheus {
    fn start(target: SocketAddr) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let job = json!({"job_name": "pdproxy", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]});
        std::fs::write(
            folder.path().join("config"),
            json!({"scrape_configs": [job]}).to_string(),
        )
        .unwrap();
        let (address, home) = (
            SocketAddr::from(([127, 0, 0, 1], free_ports(1))),
            folder.path().display(),
        );
        let process = Process::start(command(&format!(
            "prometheus --config.file {home}/config --storage.tsdb.path {home} --web.listen-address {address}"
        )));
        Self {
            address,
            _parts: (process, folder),
        }
    }

    /// The sum of the values of the results.
    async fn sum(&self, query: &str, time: Option<f64>) -> Option<f64> {
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.append_pair("query", query)
            .extend_pairs(time.map(|time| ("time", time.to_string())));
        let mut client = Client::connect(self.address).await.ok()?;
        let reply = client
            .send(&format!("GET /api/v1/query?{}", form.finish()), &[], "")
            .await
            .ok()?;
        let answer: Value = serde_json::from_str(&reply.text().await).ok()?;
        let results = answer["data"]["result"].as_array()?.iter();
        results
            .map(|result| result["value"][1].as_str().unwrap().parse::<f64>().unwrap())
            .reduce(|a, b| a + b)
    }

    /// The manual's query, at the time of the last scrape, after which `increase` would extrapolate.
    async fn until_invoice(&self, tokens: f64) {
        let manual = include_str!("../../../docs/how-to/share-a-fleet.md");
        let query = manual
            .lines()
            .find(|line| line.contains("increase("))
            .unwrap();
        let query = query.replace("_total[", "_total{kind=\"output\"}[");
        eventually(&format!("the query gives {tokens}"), async || {
            let time = self.sum("timestamp(up)", None).await;
            self.sum(&query, time)
                .await
                .is_some_and(|sum| (sum - tokens).abs() < 0.01)
        })
        .await;
    }
}

#[tokio::test]
async fn the_manuals_query_equals_the_engines_totals_through_takeovers_reloads_and_a_restart() {
    if !has_programs(&["prometheus"]) {
        return;
    }
    let (file, folder) = (
        TenantsFile::new(&tenants(&["early", "leaves"], "")),
        tempfile::tempdir().unwrap(),
    );
    let flags = format!(
        "{} --state-file {}/state --no-weights-probe",
        file.flag(),
        folder.path().display()
    );
    let mut cluster = cluster(Mode::Write, &[""], &["--step-ms 5"], &flags).await;
    let ports = cluster.proxy.ports;
    assert_eq!(cluster.proxy.metrics().await.values(OUTPUT), [0.0; 3]);

    // These tokens come before the first scrape.
    finish(stream_as(&cluster.proxy, "early", 11).await).await;
    let prometheus = Prometheus::start(ports.metrics);
    prometheus.until_invoice(11.0).await;

    // Each stream outlasts its process's ports, and the second one its tenant too.
    let mut open = Vec::new();
    for key in ["early", "leaves"] {
        let stream = tokio::spawn(finish(stream_as(&cluster.proxy, key, 900).await));
        if key == "leaves" {
            file.replace(&tenants(&["early", "late"], ""));
            cluster
                .proxy
                .process
                .logs("the tenants were read again")
                .await;
            finish(stream_as(&cluster.proxy, "late", 13).await).await;
        }
        let new = successor(binary(), ports, &flags).await;
        open.push((stream, std::mem::replace(&mut cluster.proxy, new)));
    }
    for (stream, mut old) in open {
        stream.await.unwrap();
        assert!(old.process.exit().await.success());
    }
    prometheus.until_invoice(1824.0).await;

    // A successor dies, and the ports go back.
    let stream = stream_as(&cluster.proxy, "early", 2000).await;
    let mut doomed = successor(binary(), ports, &flags).await;
    cluster
        .proxy
        .process
        .logs("another process has the ports")
        .await;
    finish(stream_as(&doomed, "late", 17).await).await;
    doomed
        .until_metric(&format!("{OUTPUT} tenant=late"), 30.0)
        .await;
    doomed.process.signal(Signal::KILL);
    doomed.process.exit().await;
    cluster.proxy.process.logs("serves again").await;

    // The last stream ends after the last scrape.
    cluster.proxy.process.signal(Signal::TERM);
    finish(stream).await;
    assert!(cluster.proxy.process.exit().await.success());
    cluster.proxy = Proxy::spawn(binary(), ports, &flags).started().await;
    let generated = cluster.decode[0].observed().tokens_generated.get();
    assert_eq!(generated, 3841);
    prometheus.until_invoice(generated as f64).await;
}

#[tokio::test]
async fn a_tenants_debt_and_open_requests_outlast_a_takeover_and_count_once() {
    let peer = format!("127.0.0.1:{}", free_ports(1));
    for hints in [
        String::new(),
        format!("--peer-address {peer} --peers {peer}"),
    ] {
        let text = [
            tenants(&["owes", "streams"], "max_tokens_per_minute = 60"),
            tenants(&["open"], "max_concurrent_requests = 1"),
        ];
        let file = TenantsFile::new(&text.concat());
        let flags = format!("{} {hints}", file.flag());
        let mut cluster = cluster(Mode::Write, &[""], &["--step-ms 2"], &flags).await;
        finish(stream_as(&cluster.proxy, "owes", 600).await).await;
        let open = stream_as(&cluster.proxy, "open", 1_000_000).await;
        let stream = stream_as(&cluster.proxy, "streams", 2400).await;

        let new = successor(binary(), cluster.proxy.ports, &flags).await;
        let mut old = std::mem::replace(&mut cluster.proxy, new);
        crate::cluster::takeover::until_owner_answers(&cluster.proxy).await;
        for key in ["owes", "open"] {
            assert_eq!(stream_as(&cluster.proxy, key, 1).await.status, 429, "{key}");
        }
        drop(open);
        finish(stream).await;
        old.process.exit().await;

        // The bucket refills by a token a second.
        for (key, debt) in [("owes", 400..=560), ("streams", 2200..=2360)] {
            let reply = stream_as(&cluster.proxy, key, 1).await;
            let wait: u32 = reply.header("retry-after").unwrap().parse().unwrap();
            assert!(debt.contains(&wait), "{key} {hints}: {wait}");
        }
        eventually("its request no longer counts", async || {
            stream_as(&cluster.proxy, "open", 1).await.status == 200
        })
        .await;
    }
}
