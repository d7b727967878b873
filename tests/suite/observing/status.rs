//! The status page, in a real browser, and `pdproxy status`.

use crate::{
    cluster::peers::Fleet,
    sharing::tenants::TenantsFile,
    support::{browser::Browser, *},
};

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
        let status = status_of(&cluster.proxy).await;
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

pub(super) fn page_of(proxy: &Proxy) -> Option<Browser> {
    Browser::open(&format!("http://{}/", proxy.ports.metrics))
}

/// Selects the worker's row.
pub(super) fn row_of(sim: &Sim) -> String {
    format!("[data-key='{}']", sim.config.address())
}

pub(super) async fn status_of(proxy: &Proxy) -> Value {
    let mut client = Client::connect(proxy.ports.metrics).await.unwrap();
    client
        .send("GET /status.json", &[], "")
        .await
        .unwrap()
        .json()
        .await
}

/// The output of `pdproxy status`, for a proxy that is ready.
pub(super) async fn printed_status(proxy: &Proxy) -> String {
    let port = proxy.ports.metrics.port();
    run(
        command(&format!("{BINARY} status --prometheus-port {port}")),
        "",
    )
    .await
}

#[tokio::test]
async fn the_page_shows_names_as_text_fits_a_phone_and_keeps_a_selection() {
    let cluster = troubled().await;
    let Some(mut page) = page_of(&cluster.proxy) else {
        return;
    };
    page.until_text("#verdict", "Ready · 1 of 1 prefill, 1 of 2 decode")
        .await;
    let shown = page.text("body");
    for part in [
        " s: it answered 503",
        "overlaps the handshake_port",
        "<img/src=x/onerror",
        "5 min ago",
        "100%",
        "Legs\nRequests that",
        "Work\nWhat routing",
    ] {
        assert!(shown.contains(part), "{part} in {shown}");
    }
    let count = |selector: &str| format!("document.querySelectorAll(`{selector}`).length");
    let facts = [
        count("img"),
        count("[data-key=Workers] tbody tr"),
        count(".chart .scale"),
        "document.title".into(),
    ];
    assert_eq!(
        facts.map(|fact| page.evaluate(&fact)),
        [json!(0), json!(3), json!(6), json!("⚠ Ready · pdproxy")]
    );

    let row = row_of(&cluster.decode[1]);
    page.evaluate(&format!(
        "getSelection().selectAllChildren(document.querySelector(`{row} td`))"
    ));
    cluster.decode[1].heal();
    page.until_text("#verdict", "2 of 2 decode").await;
    assert_eq!(
        page.evaluate("String(getSelection())"),
        cluster.decode[1].config.address().to_string()
    );

    page.resize(360);
    let is_cut = "(node) => node.getBoundingClientRect().right > innerWidth || node.scrollWidth > node.clientWidth + 1";
    let cut = format!(
        "[...document.querySelectorAll('html, .card, td')].filter({is_cut}).map((node) => node.outerHTML.slice(0, 99))"
    );
    assert_eq!(page.evaluate(&cut), json!([]));
    let heading =
        format!("getComputedStyle(document.querySelector(`{row} .state`), '::before').content");
    assert_eq!(page.evaluate(&heading), r#""State""#);
}

#[tokio::test]
async fn the_page_shows_workers_that_fail_hang_or_are_gone() {
    let mut cluster = cluster(Mode::Read, &[""], &["", "", ""], "--disable-retries").await;
    let Some(mut page) = page_of(&cluster.proxy) else {
        return;
    };
    let [failing, hung, stopped] = [0, 1, 2].map(|index| row_of(&cluster.decode[index]));
    page.until_text("#verdict", "3 of 3 decode").await;
    cluster.decode[2].kill();
    until_state(&cluster.proxy, &cluster.decode[2], "down").await;
    cluster.decode[0].fail_once(Fault::InternalError);
    cluster.decode[1].fail_once(Fault::StallAfterHeaders);
    let _clients = [
        begin(&cluster.proxy, 1, true).await,
        begin(&cluster.proxy, 1, true).await,
    ];

    page.until_text(&format!("{failing} .state.warn"), "failing")
        .await;
    assert_eq!(page.text(&format!("{failing} [data-heading=Failed]")), "1");
    page.until_text(&format!("{hung} .state.warn"), "slow")
        .await;
    assert!(
        page.text(&format!("{hung} [data-heading='Oldest wait'].bad"))
            .ends_with(" s")
    );
    assert_eq!(
        page.text(&format!("{} .state.good", row_of(&cluster.prefill[0]))),
        "healthy"
    );
    page.until_text(&format!("{stopped} .state.bad"), "M: its heartbeat stopped")
        .await;
    page.until_text(
        "#verdict",
        "1 decode worker is slow · 1 of 1 prefill, 2 of 3 decode",
    )
    .await;
    cluster.decode[2].restart_at_new_port().unwrap();
    page.until_text("#verdict", "3 of 3 decode").await;
}

#[tokio::test]
async fn the_page_shows_other_daemons_groups_and_tenants_queues() {
    let file = TenantsFile::new("[tenants.chat]\nkeys = ['chat']\npriority = 7\n");
    let fleet = Fleet::new(&format!("{} --max-prefill-backlog-tokens 1", file.flag()));
    let (a, _b) = fleet.two_daemons().await;
    let Some(mut page) = page_of(&a) else { return };
    page.until_text(
        &format!("[data-key='{}']", fleet.peers[1]),
        "gets this daemon's hints",
    )
    .await;
    page.until_text(
        &format!("[data-key='{}']", fleet.peers[2]),
        "cannot be reached",
    )
    .await;
    assert!(
        !page
            .text("[data-key='Other daemons']")
            .contains(&fleet.peers[0].to_string())
    );

    edit(
        &a,
        &format!("PATCH {}", path_of(&fleet.prefill[0])),
        json!({"group": "canary"}),
    )
    .await;
    page.until_text("[data-key='sim canary']", "1 of 1 prefill")
        .await;

    fleet
        .prefill
        .iter()
        .for_each(|sim| sim.fail_once(Fault::StallBeforeHeaders));
    let body = request_body(Api::Completions, "a few words", 1, true).to_string();
    let request = format!(
        "{COMPLETIONS} HTTP/1.1\r\nx-api-key: chat\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    // The canary has no decode worker, so three slots are left to fill.
    let mut clients = Vec::new();
    for sent in 1..=9 {
        clients.push(raw(a.ports.clients, &request).await);
        eventually("it has been placed", async || {
            leg_count(&fleet.prefill) == sent.min(3)
        })
        .await;
    }
    page.until_text("[data-key=chat]", "chat\t7\t1\t9\t6\t")
        .await;
}

#[tokio::test]
async fn probes_are_not_counted_as_requests_and_the_hit_rate_is_prefills_own() {
    let cluster = cluster(Mode::Read, &["--cached-tokens 30"], &[""], "").await;
    let trends = async || {
        status_of(&cluster.proxy).await["trends"]
            .as_array()
            .unwrap()
            .clone()
    };
    eventually("there are samples", async || {
        for path in ["/health", "/readiness", "/workers"] {
            cluster.proxy.get(path).await.text().await;
        }
        trends().await.len() >= 2
    })
    .await;
    assert!(
        trends()
            .await
            .iter()
            .all(|sample| sample["requests"] == 0.0 && sample["hit_rate"].is_null())
    );

    let body = json!({"prompt": vec![7; 120]});
    cluster
        .proxy
        .post("/v1/completions", &body)
        .await
        .text()
        .await;
    let mut hit_rate = None;
    eventually("the request is in a sample", async || {
        let trends = trends().await;
        hit_rate = trends.iter().find_map(|sample| sample["hit_rate"].as_f64());
        trends.iter().any(|sample| sample["requests"] != 0.0)
    })
    .await;
    assert!((hit_rate.unwrap() - 0.25).abs() < 1e-3, "{hit_rate:?}");
}

#[tokio::test]
async fn the_command_prints_the_same_and_a_scraper_still_gets_series_at_the_root() {
    let cluster = troubled().await;
    let metrics = cluster.proxy.ports.metrics;
    let table = printed_status(&cluster.proxy).await;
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
        table.contains("is ready\nServing: 1 of 1 prefill, 1 of 2 decode\n")
            && table.contains("overlaps")
            && !table.contains('\u{1b}'),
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
