//! MoRI-IO instances that span nodes, and the settings that their workers are started with.

use std::{
    collections::{HashMap, HashSet},
    process::Command,
};

use crate::support::*;

/// An instance of DP 16 on two hosts, and the flag that names them.
pub fn instance(
    role: Role,
    mode: Mode,
    hosts: [&str; 2],
    headless: bool,
) -> (Vec<SimConfig>, String) {
    let first = worker(
        role,
        mode,
        &format!(
            "--dp 16 --host {} --nodes {} --defer-timeout-ms 600000",
            hosts[0],
            hosts.join(",")
        ),
    );
    if headless {
        return (vec![first], format!("--moriio-nodes {}", hosts.join(",")));
    }
    let on = |host: &str| SimConfig {
        host: host.parse().unwrap(),
        own_node_only: true,
        ..first.clone()
    };
    (
        hosts.map(on).into(),
        format!(
            "--moriio-nodes {}:{2},{}:{2}",
            hosts[0], hosts[1], first.port
        ),
    )
}

async fn two_by_two(mode: Mode, headless: bool, flags: &str) -> Cluster {
    let (prefill, prefill_flag) =
        instance(Role::Prefill, mode, ["127.0.0.11", "127.0.0.12"], headless);
    let (decode, decode_flag) =
        instance(Role::Decode, mode, ["127.0.0.21", "127.0.0.22"], headless);
    Cluster::launch(
        binary(),
        Layout([prefill, decode].concat()),
        &format!("{prefill_flag} {decode_flag} {flags}"),
    )
    .await
    .ready()
    .await
}

#[tokio::test]
async fn every_rank_of_two_prefill_and_two_decode_nodes_serves() {
    for (headless, flags) in [
        (
            false,
            "--moriio-dp-size 16 --intra-node-data-parallel-size 8",
        ),
        (true, ""),
        (false, "--write-order serial"),
    ] {
        let cluster = two_by_two(Mode::Write, headless, flags).await;
        futures_util::future::join_all((0..48).map(|_| cluster.assert_serves(Api::Chat, true)))
            .await;
        for sim in cluster.workers() {
            let mut by_header = HashMap::new();
            for leg in legs(sim) {
                *by_header
                    .entry(leg.header("x-data-parallel-rank").unwrap().parse().unwrap())
                    .or_insert(0) += 1;
            }
            assert_eq!(
                by_header,
                (0..if headless { 16 } else { 8 })
                    .map(|rank| (rank, 3))
                    .collect()
            );
        }
        for (sim, hosts) in [
            (&cluster.prefill[0], ["127.0.0.21", "127.0.0.22"]),
            (&cluster.decode[0], ["127.0.0.11", "127.0.0.12"]),
        ] {
            let params = last_leg(sim).params();
            assert_eq!(
                [
                    &params["remote_hosts"],
                    &params["remote_dp_size"],
                    &params["remote_dp_size_local"]
                ],
                [&json!(hosts), &json!(16), &json!(8)]
            );
        }
        assert_eq!(
            cluster.proxy.get("/workers").await.json().await["stats"]["decode_count"],
            16
        );
        assert!(
            workers(&cluster.proxy)
                .await
                .iter()
                .all(|worker| worker["warnings"] == json!([]))
        );
        cluster.until_settled().await;
    }
}

#[tokio::test]
async fn a_prefill_node_writes_to_both_nodes_of_a_decode_instance() {
    let cluster = two_by_two(Mode::Write, false, "").await;
    for resting in &cluster.decode {
        drain_by_api(&cluster.proxy, resting).await;
        for _ in 0..16 {
            cluster.assert_serves(Api::Chat, true).await;
        }
        undrain(&cluster.proxy, resting).await;
    }
    for sim in &cluster.decode {
        let prefill_nodes: HashSet<_> = legs(sim)
            .iter()
            .filter_map(|leg| Some(leg.params()["remote_dp_rank"].as_u64()? / 8))
            .collect();
        assert_eq!(prefill_nodes, [0, 1].into());
    }
}

#[tokio::test]
async fn clean_up_messages_reach_the_ranks_on_every_node() {
    for headless in [true, false] {
        let cluster = two_by_two(Mode::Write, headless, "--kv-hold-secs 2").await;
        for sims in [&cluster.prefill, &cluster.decode] {
            for sim in sims {
                sim.fail(Fault::BadRequest).await;
            }
            futures_util::future::join_all(
                (0..16).map(async |_| cluster.complete(true).await.error(400).await),
            )
            .await;
            cluster.until_settled().await;
            sims.iter().for_each(Sim::heal);
        }
        assert_eq!(
            cluster
                .proxy
                .metric("pdproxy_cleanups_total result=ok")
                .await,
            32.0
        );
    }
}

#[tokio::test]
async fn pairs_that_cannot_work_are_refused_with_the_reason() {
    let across = two_by_two(Mode::Read, false, "").await;
    assert!(
        across
            .complete(true)
            .await
            .error(503)
            .await
            .contains("READ cannot fetch from a prefill instance on several nodes")
    );
    let uneven = cluster(Mode::Write, &["--tp 2"], &["--tp 3"], "").await;
    assert!(
        uneven
            .complete(true)
            .await
            .error(503)
            .await
            .contains("neither of the TP sizes 2 and 3 divides the other")
    );

    let proxy =
        proxy("--moriio-nodes 127.0.0.1,127.0.0.2 --moriio-dp-size 8 --decode-dp-size 2").await;
    let _odd = register(
        &proxy,
        &worker(Role::Prefill, Mode::Write, "--dp 3").registration(),
    )
    .await;
    proxy
        .process
        .logs("dp_size is not the instance's nodes times the ranks on each")
        .await;
    let _unnamed = register(
        &proxy,
        &worker(Role::Decode, Mode::Write, "--dp 4 --host 127.0.0.9").registration(),
    )
    .await;
    proxy
        .process
        .logs("its ranks span nodes that no --moriio-nodes names")
        .await;
    proxy
        .process
        .logs("it registered DP 4, which is used although --moriio-dp-size says 8")
        .await;
}

fn worker_config(flags: &str) -> Result<Vec<Value>, String> {
    let output = Command::new(BINARY)
        .arg("worker-config")
        .args(flags.split_whitespace())
        .output()
        .unwrap();
    match output.status.success() {
        true => Ok(serde_json::Deserializer::from_slice(&output.stdout)
            .into_iter()
            .map(Result::unwrap)
            .collect()),
        false => Err(String::from_utf8(output.stderr).unwrap()),
    }
}

#[test]
fn worker_config_keeps_every_range_on_a_host_apart() {
    let configs = worker_config(
        "--mode write --proxy 10.0.0.1:26002 --start 0 --kv-hold-secs 90 --prefill 10.0.0.1:26009,tp=4,pp=2 \
         --prefill 10.0.0.2:8100,tp=2 --decode 10.0.0.2:8200,dp=8,tp=2,node=10.0.0.1",
    )
    .unwrap();
    assert_eq!(
        configs[0],
        json!({"kv_connector": "MoRIIOConnector", "kv_role": "kv_producer", "kv_connector_extra_config": {
            "read_mode": false, "proxy_ip": "10.0.0.1", "proxy_ping_port": 26002, "host_ip": "10.0.0.1", "http_port": 26009,
            "handshake_port": 26010, "notify_port": 26018, "defer_timeout": 90,
        }})
    );
    let rest = configs[1..].iter().map(|config| {
        let extra = &config["kv_connector_extra_config"];
        json!([
            config["kv_role"],
            extra["host_ip"],
            extra["handshake_port"],
            extra["notify_port"]
        ])
    });
    assert_eq!(
        rest.collect::<Value>(),
        json!([
            ["kv_producer", "10.0.0.2", 26000, 26002],
            ["kv_consumer", "10.0.0.2", 26026, 26034],
            ["kv_consumer", "10.0.0.1", 26026, 26034],
        ])
    );
}

#[test]
fn worker_config_gives_each_start_handshake_ports_that_no_worker_on_the_host_has_had() {
    let layout = "--mode read --proxy a:26520 --prefill a:8100,tp=4 --decode a:26533,tp=2";
    let ranges = |flags: &str, key: &str| -> Vec<_> {
        let configs = worker_config(&format!("{layout} {flags}")).unwrap();
        let first = configs
            .iter()
            .map(|config| config["kv_connector_extra_config"][key].as_u64().unwrap());
        first
            .zip([4, 2])
            .flat_map(|(first, width)| first..first + width)
            .collect()
    };
    let mut ports = [ranges("", "notify_port"), vec![26520, 26533]].concat();
    for start in 0..20 {
        ports.extend(ranges(&format!("--start {start}"), "handshake_port"));
    }
    assert_eq!(
        ports.iter().collect::<HashSet<_>>().len(),
        ports.len(),
        "{ports:?}"
    );

    let without_a_count: HashSet<_> = (0..4).map(|_| ranges("", "handshake_port")).collect();
    assert!(without_a_count.len() > 1);
}

#[test]
fn worker_config_gives_every_rank_its_own_ports_for_kv_events() {
    let layout = "--prefill a:26012,dp=2,tp=2 --decode b:8200,dp=4,node=a";
    let config = |events: u16, replay: u16| {
        json!({
            "enable_kv_cache_events": true, "publisher": "zmq",
            "endpoint": format!("tcp://*:{events}"), "replay_endpoint": format!("tcp://*:{replay}"),
        })
    };
    // On host a, MoRI-IO would take the ports up to 26011, and HTTP has 26012.
    let (prefill, decode) = (config(26013, 26015), config(26017, 26021));
    for connector in ["", "--mode write --proxy p:36367"] {
        let configs = worker_config(&format!("--kv-events {connector} {layout}")).unwrap();
        assert_eq!(json!(configs), json!([prefill, decode, decode]));
    }
    let error = worker_config(layout).unwrap_err();
    assert!(
        error.contains("--mode") && error.contains("--proxy"),
        "{error}"
    );
}

#[test]
fn worker_config_refuses_layouts_that_cannot_work() {
    for (layout, cause) in [
        (
            "--prefill a:1,tp=2 --decode b:1,tp=3",
            "neither TP size divides",
        ),
        ("--prefill a:1,dp=2,node=b", "READ cannot fetch"),
        ("--prefill a:1 --decode a:1", "used twice"),
        ("--decode a:1,dp=3,node=b", "not a multiple"),
        ("--decode a:1,tp=8 --first-port 65530", "past 65535"),
        ("--decode a:1,gpus=2", "expected HOST:PORT"),
        ("", "name workers"),
    ] {
        let error = worker_config(&format!("--mode read --proxy p:36367 {layout}")).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}
