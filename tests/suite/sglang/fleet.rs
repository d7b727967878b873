//! What the proxy learns from SGLang's workers, and keeps through takeovers and Leases.

use std::collections::BTreeSet;

use crate::{
    cluster::takeover::successor,
    support::{api_server::ApiServer, *},
    workers::pods,
};

#[tokio::test]
async fn plain_workers_are_recognized_without_a_flag_and_all_their_ranks_are_balanced() {
    let layout = Layout(
        ["--dp 2", "--dp 3"]
            .map(|flags| worker(Role::Regular, Mode::Sglang, flags))
            .into(),
    );
    let cluster = Cluster::launch(binary(), layout, "--routing-headers")
        .await
        .ready()
        .await;
    let mut slots = BTreeSet::new();
    for api in Api::of(Mode::Sglang) {
        let body = request_body(api, "hello", 5, true);
        let reply = cluster.proxy.post(api.path(), &body).await;
        slots.insert(placed(&reply, "decode").0);
        assert_eq!(reply.generated().await.text, expected_text(api, &body, 5));
    }
    assert_eq!(slots.len(), 5);
    assert!(
        workers(&cluster.proxy)
            .await
            .iter()
            .all(|worker| worker["engine"] == "sglang")
    );
}

#[tokio::test]
async fn workers_that_could_not_exchange_kv_never_pair_and_the_cause_is_named() {
    for (flags, cause) in [
        (
            "--block-size 64",
            "the block size is 16 on prefill but 64 on decode",
        ),
        ("--kv-cache-dtype fp8_e5m2", "the cache type is"),
        (
            "--transfer-backend nixl",
            "prefill moves KV with mori but decode with nixl",
        ),
        ("--root /other", "different groups"),
    ] {
        let like = "--kv-cache-dtype bf16";
        let odd = if flags.contains("dtype") {
            flags.to_owned()
        } else {
            format!("{like} {flags}")
        };
        let cluster = cluster(Mode::Sglang, &[like], &[like, &odd], "").await;
        for _ in 0..4 {
            cluster.assert_serves(Api::Chat, true).await;
        }
        assert_eq!(legs(&cluster.decode[1]).len(), 0, "{flags}");
        let entry = entry_of(&cluster.proxy, &cluster.decode[1]).await;
        assert!(
            entry["cannot_pair"].as_str().unwrap().contains(cause),
            "{entry}"
        );
    }
}

#[tokio::test]
async fn a_worker_that_was_started_in_another_role_gets_no_traffic() {
    let cluster = pair(Mode::Sglang, "").await;
    let plain = Sim::start(worker(Role::Regular, Mode::Sglang, "")).unwrap();
    let named =
        json!({"url": format!("http://{}", plain.config.address()), "worker_type": "decode"});
    edit(&cluster.proxy, "POST /workers", named).await;
    let warning = "it is named as a decode worker, but was started as a regular one";
    until_entry(&cluster.proxy, &plain, "warnings", json!([warning])).await;
    assert_eq!(entry_of(&cluster.proxy, &plain).await["is_healthy"], false);
}

#[tokio::test]
async fn a_prefix_returns_to_the_rank_that_has_it_until_that_worker_restarts() {
    let mut cluster = routed(
        Mode::Sglang,
        &[&format!("{CACHE} --dp 4")],
        &[""],
        "--load-check-interval-secs 0.1",
    )
    .await;
    let body = |api| request_body(api, &format!("{api:?} ").repeat(2000), 5, true);
    for api in Api::of(Mode::Sglang) {
        let (slot, _) = prefill_of(&cluster, api, &body(api)).await;
        assert_eq!(
            prefill_of(&cluster, api, &body(api)).await,
            (slot, "cached_prefix".into())
        );
    }
    cluster.prefill[0].restart().unwrap();
    cluster
        .proxy
        .until_metric("pdproxy_worker_restarts_total role=prefill", 1.0)
        .await;
    cluster.until_all_serve().await;
    assert_ne!(
        prefill_of(&cluster, Api::Chat, &body(Api::Chat)).await.1,
        "cached_prefix"
    );
}

#[tokio::test]
async fn the_scheduler_keeps_to_the_sequences_that_decode_says_it_has() {
    let cluster = routed(
        Mode::Sglang,
        &[""],
        &["--max-num-seqs 2 --step-ms 20"],
        "--load-check-interval-secs 0.1",
    )
    .await;
    until_read_again(&cluster.decode[0]).await;
    let mut clients = Vec::new();
    for _ in 0..12 {
        clients.push(begin(&cluster.proxy, 1_000_000, true).await);
    }

    eventually("some wait in the proxy", async || {
        cluster
            .proxy
            .metrics()
            .await
            .find("pdproxy_waiting_requests")
            >= Some(4.0)
    })
    .await;
    drop(clients);
    cluster.until_settled().await;
}

#[tokio::test]
async fn a_successor_knows_each_workers_engine_ranks_and_drain_without_asking() {
    let layout = Layout::new(Mode::Sglang, &["--dp 3"], &["--dp 2 --step-ms 5", ""]);
    // These flags take the workers for vLLM's.
    let flags = format!(
        "--kv-connector nixl --vllm-pd-disaggregation {}",
        layout.urls()
    );
    let old = Proxy::spawn(binary(), Ports::free(), &flags)
        .started()
        .await;
    let (prefill, decode) = layout.start(old.ports);
    let mut cluster = Cluster {
        proxy: old,
        prefill,
        decode,
    }
    .ready()
    .await;
    drain_by_api(&cluster.proxy, &cluster.decode[1]).await;
    let before = workers(&cluster.proxy).await;
    let body = request_body(Api::Chat, "a", 200, true);
    let stream = cluster.proxy.post(Api::Chat.path(), &body).await;

    let new = successor(binary(), cluster.proxy.ports, &flags).await;
    let mut old = std::mem::replace(&mut cluster.proxy, new);
    assert_eq!(
        stream.generated().await.text,
        expected_text(Api::Chat, &body, 200)
    );
    assert!(old.process.exit().await.success());
    cluster.assert_serves(Api::Messages, true).await;
    let facts = |workers: &[Value]| {
        workers
            .iter()
            .map(|worker| ["url", "engine", "state"].map(|name| worker[name].clone()))
            .collect::<Vec<_>>()
    };
    assert_eq!(facts(&workers(&cluster.proxy).await), facts(&before));
    assert!(
        old.process.log().contains("runs SGLang")
            && !cluster.proxy.process.log().contains("runs SGLang")
    );
}

#[tokio::test]
async fn the_charts_daemons_find_pods_and_share_their_ranks_through_leases() {
    let port = free_ports(1);
    let Some(api) =
        ApiServer::with_chart(&format!("--set connector=sglang,pods.port={port}")).await
    else {
        return;
    };
    let start = |role, flags| {
        Sim::start(SimConfig {
            port,
            ..worker(role, Mode::Sglang, flags)
        })
        .unwrap()
    };
    let (prefill, decode) = (
        start(Role::Prefill, "--host 127.0.0.2 --dp 2"),
        start(Role::Decode, "--host 127.0.0.3 --dp 3"),
    );
    pods::create_pod(
        &api,
        "prefill",
        "a",
        json!({"pdproxy/role": "prefill"}),
        &prefill,
    )
    .await;
    pods::create_pod(
        &api,
        "decode",
        "b",
        json!({"pdproxy/role": "decode"}),
        &decode,
    )
    .await;
    let (a, b) = tokio::join!(
        api.daemon("a", Ports::free()),
        api.daemon("b", Ports::free())
    );
    for daemon in [&a, &b] {
        eventually("all five ranks serve", async || {
            workers(daemon)
                .await
                .iter()
                .filter(|rank| rank["is_healthy"] == true)
                .count()
                == 5
        })
        .await;
        for api in Api::of(Mode::Sglang) {
            right_answer(daemon, api, &request_body(api, "hello", 5, true), 5).await;
        }
    }

    // A change to some other pod must not bring back the size that the flags gave.
    let other = start(Role::Prefill, "--host 127.0.0.4");
    pods::create_pod(
        &api,
        "other",
        "a",
        json!({"pdproxy/role": "prefill"}),
        &other,
    )
    .await;
    until_state(&a, &other, "healthy").await;
    assert_eq!(a.process.log().matches("runs SGLang with DP 2").count(), 1);
    assert!(
        [prefill, decode]
            .iter()
            .all(|sim| sim.observed().take_violations().is_empty())
    );
}
