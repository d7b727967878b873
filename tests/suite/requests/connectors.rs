//! NIXL, Mooncake, P2pNccl's registration, and plain balancing.

use std::collections::HashSet;

use crate::support::*;

const OTHERS: [Mode; 3] = [Mode::NixlPull, Mode::NixlPush, Mode::Mooncake];
const HOLDS: &str = "--defer-timeout-ms 600000";

fn ranks_seen(sim: &Sim) -> usize {
    legs(sim)
        .iter()
        .filter_map(|leg| leg.header("x-data-parallel-rank"))
        .collect::<HashSet<_>>()
        .len()
}

#[tokio::test]
async fn every_api_gives_one_workers_text_on_every_rank() {
    for mode in OTHERS {
        for flags in ["", "--write-order serial"] {
            let cluster = cluster(
                mode,
                &["--dp 2 --tp 2"],
                &["--dp 3", "--dp 3 --host ::1"],
                flags,
            )
            .await;
            for api in Api::ALL {
                cluster.assert_serves(api, false).await;
                cluster.assert_serves(api, true).await;
            }
            assert_eq!(
                cluster.workers().map(ranks_seen).collect::<Vec<_>>(),
                [2, 3, 3]
            );
            assert_eq!(
                cluster
                    .decode
                    .iter()
                    .map(|sim| sim.observed().transfers.get())
                    .sum::<u64>(),
                10
            );
            assert_eq!(cluster.proxy.metric("pdproxy_retries_total").await, 0.0);
            cluster.until_settled().await;
        }
    }
}

#[tokio::test]
async fn legs_can_be_concurrent_in_mooncake_and_in_push_once_the_engine_is_known() {
    for (mode, concurrent) in OTHERS.into_iter().zip([false, true, true]) {
        let cluster = pair(mode, "--write-order concurrent").await;
        for _ in 0..2 {
            cluster.assert_serves(Api::Completions, false).await;
        }
        cluster.prefill[0].fail_once(Fault::StallBeforeHeaders);
        let _client = begin(&cluster.proxy, 5, true).await;
        until_legs(&cluster.prefill[0], 3).await;
        until_legs(&cluster.decode[0], 2 + usize::from(concurrent)).await;
        assert_eq!(leg_count(&cluster.decode), 2 + usize::from(concurrent));
    }
}

#[tokio::test]
async fn a_push_worker_whose_rank_is_not_pinned_stays_serial() {
    let cluster = cluster(Mode::NixlPush, &["--dp 2"], &[""], "--prefill-dp-size 1").await;
    for _ in 0..6 {
        cluster.assert_serves(Api::Responses, true).await;
    }
    assert_eq!(
        (
            cluster.proxy.metric("pdproxy_retries_total").await,
            ranks_seen(&cluster.prefill[0])
        ),
        (0.0, 0)
    );
}

#[tokio::test]
async fn a_restarted_prefill_workers_engine_is_learned_anew() {
    for mode in [Mode::NixlPush, Mode::Mooncake] {
        // The restart is too quick for the worker ever to be taken for down.
        let mut cluster = cluster(
            mode,
            &["--defer-timeout-ms 1000"],
            &[""],
            "--health-failure-threshold 1000 --kv-hold-secs 1",
        )
        .await;
        let mut engines = HashSet::new();
        for _ in 0..3 {
            eventually("it serves", async || {
                cluster.complete(true).await.status == 200
            })
            .await;
            cluster.assert_serves(Api::Chat, true).await;
            engines.insert(last_leg(&cluster.decode[0]).params()["remote_engine_id"].take());
            cluster.prefill[0].restart().unwrap();
        }
        assert_eq!(engines.len(), 3);
    }
}

#[tokio::test]
async fn mooncake_says_what_is_wrong_with_its_bootstrap_port_or_dp_size() {
    let layout = Layout::new(Mode::Mooncake, &["--dp 2"], &[""]);
    let (right, wrong) = (layout.flags(), layout.0[0].handshake_port.to_string());
    let wrong = proxy(&right.replace(&format!(" {wrong} "), &format!(" {} ", free_ports(1)))).await;
    let cluster = Cluster::launch(binary(), layout, "--prefill-dp-size 1")
        .await
        .ready()
        .await;
    wrong.process.logs("bootstrap server names no engine").await;
    assert!(
        wrong
            .post("/v1/completions", &json!({"prompt": "a"}))
            .await
            .error(503)
            .await
            .contains("bootstrap")
    );

    cluster
        .proxy
        .process
        .logs("it has 2 DP ranks, of which 1 get traffic")
        .await;
    cluster.assert_serves(Api::Chat, true).await;
    cluster.assert_serves(Api::Chat, true).await;
}

#[tokio::test]
async fn prefills_blocks_are_fetched_by_another_decode_when_the_first_is_unreachable() {
    for mode in OTHERS {
        let flags = "--disable-retries --health-failure-threshold 1000 --write-order serial";
        let cluster = cluster(mode, &[HOLDS], &[HOLDS; 2], flags).await;
        cluster.decode[1].fail(Fault::Refuse).await;
        for _ in 0..2 {
            cluster
                .proxy
                .post("/v1/responses", &json!({"input": "a"}))
                .await
                .text()
                .await;
        }
        cluster.until_settled().await;
        assert_eq!(
            cluster
                .proxy
                .metric("pdproxy_cleanups_total action=one_token_leg result=ok")
                .await,
            1.0
        );
    }
}

#[tokio::test]
async fn a_decode_leg_whose_prefill_never_ran_is_freed_by_prefilling_again() {
    for (mode, fault) in [
        (Mode::NixlPush, Fault::Busy),
        (Mode::NixlPush, Fault::Reset),
        (Mode::Mooncake, Fault::Busy),
    ] {
        let cluster = cluster(
            mode,
            &[HOLDS],
            &[HOLDS],
            "--disable-retries --kv-hold-secs 1 --write-order concurrent",
        )
        .await;
        cluster.assert_serves(Api::Completions, true).await;
        cluster.prefill[0].fail_once(fault);
        cluster.complete(true).await.text().await;
        cluster.until_settled().await;
        assert_eq!(
            cluster
                .proxy
                .metric("pdproxy_cleanups_total action=prefill_leg result=ok")
                .await,
            1.0
        );
        assert_eq!(last_leg(&cluster.prefill[0]).json()["prompt"], "hello");
    }
}

#[tokio::test]
async fn the_three_key_registration_puts_both_addresses_in_the_id() {
    let ports = Ports::free();
    let flags = format!(
        "--vllm-pd-disaggregation --kv-connector nixl --vllm-discovery-address {}",
        ports.discovery
    );
    let proxy = Proxy::spawn(binary(), ports, &flags).started().await;
    // P2pNccl's prefill returns no params.
    let (prefill, decode) = Layout::new(Mode::NixlPull, &["--fault no-params"], &[""]).start(ports);
    let cluster = Cluster {
        proxy,
        prefill,
        decode,
    };
    let mut sockets = Vec::new();
    for (sim, (role, address)) in cluster
        .workers()
        .zip([("P", "10.0.0.1:14579"), ("D", "10.0.0.2:14580")])
    {
        let payload =
            json!({"type": role, "http_address": sim.config.address(), "zmq_address": address});
        sockets.push(register(&cluster.proxy, &payload).await);
    }
    cluster.until_all_serve().await;
    cluster.assert_serves(Api::Completions, true).await;
    let (prefill, decode) = (last_leg(&cluster.prefill[0]), last_leg(&cluster.decode[0]));
    let id = prefill.header("x-request-id").unwrap();
    assert!(
        id.starts_with("___prefill_addr_10.0.0.1:14579___decode_addr_10.0.0.2:14580_"),
        "{id}"
    );
    assert_eq!(
        (decode.header("x-request-id"), decode.params()),
        (Some(id), Value::Null)
    );

    let _moriio = register(
        &cluster.proxy,
        &worker(Role::Prefill, Mode::Read, "").registration(),
    )
    .await;
    cluster
        .proxy
        .process
        .logs("does the proxy need --kv-connector moriio?")
        .await;
}

#[tokio::test]
async fn plain_workers_get_one_leg_each_in_turn_and_are_retried() {
    let layout = Layout(vec![
        worker(Role::Regular, Mode::Read, "--dp 2"),
        worker(Role::Regular, Mode::Read, "--dp 2"),
    ]);
    let cluster = Cluster::launch(binary(), layout, "").await.ready().await;
    for api in &Api::ALL[..4] {
        cluster.assert_serves(*api, true).await;
    }
    assert!(
        cluster
            .workers()
            .all(|sim| legs(sim).len() == 2 && ranks_seen(sim) == 2)
    );
    cluster.decode[0].fail(Fault::InternalError).await;
    let body = r#"{ "prompt": "a", "n": 2, "max_tokens": 3 }"#;
    for _ in 0..2 {
        cluster
            .proxy
            .send(COMPLETIONS, &[], body)
            .await
            .generated()
            .await;
        assert_eq!(last_leg(&cluster.decode[1]).text(), body);
    }
    assert_eq!(
        cluster.proxy.get("/readiness").await.json().await,
        json!({"status": "ready", "healthy_workers": 2, "total_workers": 2})
    );
    assert_eq!(
        cluster.proxy.get("/health").await.text().await,
        "All servers healthy"
    );
    assert_eq!(cluster.proxy.get("/health_generate").await.status, 200);
    assert_eq!(cluster.proxy.metric("pdproxy_decode_only_total").await, 0.0);
}

#[tokio::test]
async fn kernel_a_name_is_resolved_again_when_its_worker_moves() {
    let Some(_root) = privileged() else { return };
    let hosts = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&hosts, "127.0.0.2 my_worker\n").unwrap();
    let mut command = std::process::Command::new("unshare");
    command
        .args([
            "--mount",
            "sh",
            "-c",
            r#"mount --bind "$0" /etc/hosts && exec "$@""#,
        ])
        .arg(hosts.path())
        .arg(BINARY);
    let mut sim = Sim::start(worker(Role::Regular, Mode::Read, "--host 127.0.0.2")).unwrap();
    let proxy = Proxy::spawn(
        command,
        Ports::free(),
        &format!(
            "--ebpf off --worker-urls http://my_worker:{}",
            sim.config.port
        ),
    )
    .started()
    .await;
    proxy.until_status("/v1/models", 200).await;

    std::fs::write(&hosts, "127.0.0.3 my_worker\n").unwrap();
    sim.config.host = "127.0.0.3".parse().unwrap();
    sim.restart().unwrap();
    proxy.until_status("/v1/models", 200).await;
}
