//! The status page, in a real browser, and `pdproxy status`.

use crate::support::*;

const HOSTILE_MODEL: &str = "<img/src=x/onerror=document.title=1>\u{1b}[2J";

/// Two decode workers whose ports overlap, one of them down.
async fn troubled() -> Cluster {
    let model = format!("--model {HOSTILE_MODEL}");
    let mut layout = Layout::new(Mode::Read, &[&format!("{model} --dp 2")], &[&model, &model]);
    layout.0[2].handshake_port = layout.0[1].handshake_port;
    let cluster = Cluster::launch(binary(), layout, "").await.ready().await;
    cluster.decode[1].fail(Fault::Unhealthy).await;
    until_state(&cluster.proxy, &cluster.decode[1], "down").await;
    let body = json!({"prompt": "hello", "stream": true});
    cluster
        .proxy
        .post("/v1/completions", &body)
        .await
        .generated()
        .await;
    eventually("there is a trend", async || {
        let mut client = Client::connect(cluster.proxy.ports.metrics).await.unwrap();
        let status = client
            .send("GET /status.json", &[], "")
            .await
            .unwrap()
            .json()
            .await;
        status["trends"]
            .as_array()
            .unwrap()
            .iter()
            .skip(1)
            .any(|sample| sample["requests"].is_number())
    })
    .await;
    cluster
}

#[tokio::test]
async fn the_page_shows_workers_ranks_plots_and_warnings_as_text() {
    if !has_programs(&["chromium"]) {
        return;
    }
    let (cluster, profile) = (troubled().await, tempfile::tempdir().unwrap());
    let sandbox = if rustix::process::geteuid().is_root() {
        "--no-sandbox"
    } else {
        ""
    };
    let mut chromium = command(&format!(
        "chromium --headless {sandbox} --disable-gpu --disable-quic --no-first-run --disable-background-networking \
         --disable-component-update --disable-sync --user-data-dir={} --virtual-time-budget=3000 --dump-dom http://{}/",
        profile.path().display(),
        cluster.proxy.ports.metrics
    ));
    chromium.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
    let page = run(chromium, "").await;
    let shown = page.split("<script>").next().unwrap();
    for part in [
        "<title>pdproxy</title>",
        ">Ready<",
        ">down: status 5xx<",
        "overlaps the handshake_port",
        "&lt;img/src=x/onerror",
    ] {
        assert!(shown.contains(part), "{part} in {shown}");
    }
    assert!(
        !shown.contains("<img")
            && cluster
                .workers()
                .all(|sim| shown.contains(&format!(">{}<", sim.config.address())))
    );
    assert_eq!(
        (
            shown.matches("<tr class=").count(),
            shown.matches("<svg").count()
        ),
        (4, 4 + 3)
    );
    assert!(shown.matches("<path d=\"M0 ").count() >= 6);
}

#[tokio::test]
async fn the_command_prints_the_same_and_a_scraper_still_gets_series_at_the_root() {
    let cluster = troubled().await;
    let metrics = cluster.proxy.ports.metrics;
    let table = run(
        command(&format!(
            "{BINARY} status --prometheus-port {}",
            metrics.port()
        )),
        "",
    )
    .await;
    let rows: Vec<Vec<_>> = table
        .lines()
        .skip_while(|line| !line.starts_with("WORKER"))
        .skip(1)
        .map(|line| line.split_whitespace().collect())
        .collect();
    let columns: Vec<_> = rows.iter().map(|row| [row[1], row[3], row[4]]).collect();
    assert_eq!(
        columns,
        [
            ["prefill", "healthy", "0"],
            ["prefill", "healthy", "1"],
            ["decode", "healthy", "0"],
            ["decode", "down:status_5xx", "0"]
        ]
    );
    assert!(
        table.contains("is ready\n") && table.contains("overlaps") && !table.contains('\u{1b}'),
        "{table}"
    );

    let mut client = Client::connect(metrics).await.unwrap();
    let scraped = client
        .send("GET /", &[("accept", "text/plain;version=0.0.4")], "")
        .await
        .unwrap();
    assert!(scraped.text().await.contains("pdproxy_ready 1"));
    let mut nobody = Process::start(command(&format!(
        "{BINARY} status --prometheus-port {}",
        free_ports(1)
    )));
    assert!(
        !nobody.exit().await.success() && nobody.log().contains("no pdproxy answers on 127.0.0.1:")
    );
}
