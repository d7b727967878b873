//! One tenant cannot take what all share.

use futures_util::future::join_all;

use crate::{
    sharing::{
        queue::{ONE_AT_A_TIME, TENANTS, assert_served, block, enqueue, order, send},
        tenants::{TenantsFile, ask_as},
    },
    support::*,
};

const TOP_AND_HOG: &str = "[tenants.top]\nkeys = ['top']\npriority = 1\n[tenants.hog]\nkeys = ['hog']\nmax_concurrent_requests = 2";

async fn complete_as(proxy: &Proxy, key: &str, prompt: &str, tokens: u64) -> Reply {
    ask_as(
        proxy,
        key,
        Api::Completions,
        &request_body(Api::Completions, prompt, tokens, true),
    )
    .await
}

#[tokio::test]
async fn permits_go_by_priority() {
    let file = TenantsFile::new(TENANTS);
    let cluster = pair(
        Mode::NixlPull,
        &format!("{} --max-concurrent-requests 1", file.flag()),
    )
    .await;
    let blocker = block(&cluster.proxy, &cluster.prefill[0]).await;
    let mut clients = Vec::new();
    for (tenant, waiting) in [("b", 1.0), ("b", 2.0), ("c", 3.0)] {
        clients.push(send(&cluster.proxy, tenant, 10).await);
        cluster
            .proxy
            .until_metric("pdproxy_queued_requests", waiting)
            .await;
    }
    drop(blocker);
    assert_served([clients]).await;
    assert_eq!(order(&cluster.prefill[0]), "cbb");
}

#[tokio::test]
async fn a_tenant_at_its_limit_takes_no_permit_and_nothing_of_the_rate() {
    let file = TenantsFile::new(TOP_AND_HOG);
    let flags = format!("{} --rate-limit-tokens-per-second 10", file.flag());
    let cluster = cluster(Mode::NixlPull, &[""], &["--step-ms 20"], &flags).await;
    let proxy = &cluster.proxy;
    let _open = join_all([(); 2].map(|()| complete_as(proxy, "hog", "a", 100_000))).await;
    let tokenize = || proxy.send("POST /tokenize", &[("x-api-key", "hog")], "{}");
    for reply in join_all((0..50).map(|_| tokenize())).await {
        assert!(reply.error(429).await.contains("max_concurrent_requests"));
    }
    assert_eq!(complete_as(proxy, "top", "a", 1).await.status, 200);
}

#[tokio::test]
async fn part_of_the_memory_is_kept_for_the_top_priority() {
    let file = TenantsFile::new(TOP_AND_HOG);
    let cluster = pair(
        Mode::NixlPull,
        &format!("{} --max-buffered-bytes 1000000", file.flag()),
    )
    .await;
    let (proxy, large) = (&cluster.proxy, "word ".repeat(90_000));
    cluster.prefill[0].fail_once(Fault::StallBeforeHeaders);
    let others = async {
        until_legs(&cluster.prefill[0], 1).await;
        let head =
            format!("{COMPLETIONS} HTTP/1.1\r\nx-api-key: hog\r\ncontent-length: 450000\r\n\r\n");
        assert!(
            until_closed(raw(proxy.ports.clients, head).await)
                .await
                .starts_with("HTTP/1.1 503")
        );
        assert_eq!(complete_as(proxy, "top", &large, 1).await.status, 200);
    };
    tokio::select! {
        _ = complete_as(proxy, "hog", &large, 1) => panic!("it was answered"),
        () = others => {}
    }
}

#[tokio::test]
async fn a_list_takes_one_place_in_the_queue() {
    let file = TenantsFile::new(TENANTS);
    let cluster = pair(
        Mode::NixlPull,
        &format!("{} {ONE_AT_A_TIME} --queue-size 4", file.flag()),
    )
    .await;
    let (proxy, list) = (
        &cluster.proxy,
        json!({"prompt": vec!["a"; 16], "max_tokens": 1}),
    );
    let blocker = block(proxy, &cluster.prefill[0]).await;
    let lists = join_all((0..3).map(async |earlier| {
        let waiting = async || {
            proxy
                .metric("pdproxy_tenant_queued_requests tenant=a")
                .await
        };
        eventually("the earlier lists wait", async || {
            waiting().await >= f64::from(16 * earlier)
        })
        .await;
        ask_as(proxy, "a", Api::Completions, &list).await.status
    }));
    let release = async {
        proxy
            .until_metric("pdproxy_tenant_queued_requests tenant=a", 48.0)
            .await;
        drop(blocker);
    };
    assert_eq!(tokio::join!(lists, release).0, [200; 3]);
}

#[tokio::test]
async fn nobody_waits_behind_the_prompts_of_a_daemon_that_has_stopped() {
    let (file, layout) = (
        TenantsFile::new(TENANTS),
        Layout::new(Mode::NixlPull, &["--disable-log-stats"], &[""]),
    );
    let peers = [free_ports(1), free_ports(1)].map(|port| format!("127.0.0.1:{port}"));
    let flags = |own| {
        format!(
            "{} {} {ONE_AT_A_TIME} --peer-address {own} --peers {}",
            layout.flags(),
            file.flag(),
            peers.join(" ")
        )
    };
    let (stopped, other) = (
        proxy(&flags(&peers[0])).await,
        proxy(&flags(&peers[1])).await,
    );
    let (prefill, _decode) = layout.start(Ports::free());
    for daemon in [&stopped, &other] {
        daemon.until_metric("pdproxy_worker_healthy", 2.0).await;
        daemon.until_metric("pdproxy_peers_connected", 1.0).await;
    }
    let _blocker = block(&stopped, &prefill[0]).await;
    eventually("the other daemon knows of its load", async || {
        other.metric("pdproxy_slot_backlog_tokens").await > 0.0
    })
    .await;
    let waiting = enqueue(&other, "c", 1, 10).await;
    stopped.process.pause().await;
    assert_served([waiting]).await;
    // Its connection is given up only later.
    assert_eq!(other.metric("pdproxy_peers_connected").await, 1.0);
}
