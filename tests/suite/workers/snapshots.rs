//! The control thread builds every snapshot, even when a shard made the change.
//!
//! These fleets have so many slots that one snapshot costs far more CPU than a few requests, so the
//! thread that used most of the CPU is the one that built it.

use crate::support::*;

/// Each worker is probed only once, so on a busy machine that probe must not time out.
const NO_BACKGROUND_WORK: &str = "--health-check-interval-secs 3600 --health-check-timeout-secs 60 \
                                  --load-check-interval-secs 0";
/// The control thread is the main thread, which has the program's name.
const CONTROL_THREAD: &str = "pdproxy";

fn url(sim: &Sim) -> String {
    format!("http://{}", sim.config.address())
}

/// Adds a worker, and tells the proxy that it has 1,024 ranks. Its metrics do not say otherwise.
async fn add_wide_worker(proxy: &Proxy, role: Role, flags: &str) -> Sim {
    let flags = format!("{flags} --disable-log-stats");
    let sim = Sim::start(worker(role, Mode::NixlPush, &flags)).unwrap();
    let role = format!("{role:?}").to_lowercase();
    let new = json!({"url": url(&sim), "worker_type": role, "dp_size": 1024});
    assert_eq!(proxy.post("/workers", &new).await.status, 200);
    sim
}

/// One prefill and two decode workers, beside 49,152 slots for a model that no request names.
async fn large_fleet(prefill: &str, flags: &str) -> (Cluster, Vec<Sim>) {
    let flags = format!("{NO_BACKGROUND_WORK} {flags}");
    let cluster = cluster(Mode::NixlPush, &[prefill], &["", ""], &flags).await;
    let mut others = Vec::new();
    for _ in 0..48 {
        others.push(add_wide_worker(&cluster.proxy, Role::Decode, "--model other").await);
    }
    for sim in &others {
        until_entry(&cluster.proxy, sim, "is_healthy", true).await;
    }
    (cluster, others)
}

async fn assert_control_thread_does_the_work(proxy: &Proxy, change: impl Future<Output = ()>) {
    let cpu_times = || ["shard", CONTROL_THREAD].map(|name| proxy.process.cpu_time_of(name));
    let before = cpu_times();
    change.await;
    // The control thread serves the status page, so this waits for a snapshot that it is still building.
    let mut client = Client::connect(proxy.ports.metrics).await.unwrap();
    client.send("GET /", &[], "").await.unwrap();
    let after = cpu_times();
    let (shards, control) = (after[0] - before[0], after[1] - before[1]);
    assert!(
        shards < control / 2,
        "shards took {shards:?}, and the control thread {control:?}"
    );
}

#[tokio::test]
async fn a_new_nixl_engine_is_published_by_the_control_thread() {
    let (cluster, _others) = large_fleet("--dp 4", "").await;
    // In push mode, the first answer from each rank names its engine.
    assert_control_thread_does_the_work(&cluster.proxy, async {
        for _ in 0..4 {
            cluster.assert_serves(Api::Completions, false).await;
        }
    })
    .await;
}

#[tokio::test]
async fn an_ejection_is_published_by_the_control_thread() {
    let flags = "--cb-failure-threshold 1 --cb-timeout-duration-secs 3600";
    let (cluster, _others) = large_fleet("", flags).await;
    let serve_two = async || {
        for _ in 0..2 {
            cluster.assert_serves(Api::Completions, false).await;
        }
    };
    serve_two().await;
    cluster.decode[0].fail(Fault::InternalError).await;
    assert_control_thread_does_the_work(&cluster.proxy, async {
        serve_two().await;
        cluster.proxy.process.logs("is ejected").await;
    })
    .await;
}

#[tokio::test]
async fn an_edit_is_published_by_the_control_thread_before_it_is_answered() {
    let (cluster, _others) = large_fleet("", "").await;
    let (proxy, path) = (
        &cluster.proxy,
        format!("/workers/{}", url(&cluster.decode[0])),
    );
    let new = json!({"url": url(&cluster.decode[0]), "worker_type": "decode"});
    for (line, state) in [
        (format!("POST {path}/drain"), json!("drained")),
        (format!("POST {path}/undrain"), json!("healthy")),
        (format!("DELETE {path}"), Value::Null),
        ("POST /workers".to_owned(), json!("healthy")),
    ] {
        assert_control_thread_does_the_work(proxy, async {
            assert_eq!(proxy.send(&line, &[], new.to_string()).await.status, 200);
            assert_eq!(
                proxy.get(&path).await.json().await["state"],
                state,
                "{line}"
            );
        })
        .await;
    }
}

#[tokio::test]
async fn the_hash_ring_is_built_by_the_control_thread() {
    let proxy = proxy(&format!(
        "--worker-urls --policy consistent_hash {NO_BACKGROUND_WORK}"
    ))
    .await;
    assert_control_thread_does_the_work(&proxy, async {
        // A worker has only one real rank, so it must refuse before it looks at the rank header.
        let mut sims = Vec::new();
        for _ in 0..4 {
            sims.push(add_wide_worker(&proxy, Role::Regular, "--fault 4xx").await);
        }
        proxy.until_status("/readiness", 200).await;
        let body = request_body(Api::Completions, "hello", 1, false);
        proxy.post("/v1/completions", &body).await.error(400).await;
    })
    .await;
}

#[tokio::test]
async fn the_list_of_workers_is_not_rendered_by_a_shard() {
    let (cluster, _others) = large_fleet("", "").await;
    let process = &cluster.proxy.process;
    let cpu_times = || ["shard", "helper"].map(|name| process.cpu_time_of(name));
    let before = cpu_times();
    assert_eq!(cluster.proxy.get("/workers").await.status, 200);
    let after = cpu_times();
    assert!(
        after[0] - before[0] < (after[1] - before[1]) / 2,
        "{before:?} {after:?}"
    );
}
