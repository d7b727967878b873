//! DP ranks behind one port or behind a port each, and instances on several nodes.

use std::collections::BTreeSet;

use super::pod::*;
use crate::support::*;

fn ranks_used(sim: &Sim) -> BTreeSet<u16> {
    let rank = |leg: &Leg| leg.header("x-data-parallel-rank")?.parse().ok();
    legs(sim).iter().filter_map(rank).collect()
}

async fn until_all_ranks_serve(pod: &Pod, prefill: &Sim, count: usize) {
    let address = prefill.config.address().to_string();
    eventually("every rank has served", async || {
        let reply = pod.ask_with(&address, Api::Completions, &hello(true)).await;
        assert_answers(reply, Api::Completions, &hello(true)).await;
        ranks_used(prefill).len() == count
    })
    .await;
}

#[tokio::test]
async fn every_rank_behind_one_port_serves() {
    for (mode, flags) in [
        (Mode::Write, ""),
        (Mode::Mooncake, ""),
        (Mode::Read, "--moriio-dp-size=4"),
    ] {
        let pod = Pod::new(mode, "--dp 4 --tp 2", "--dp 4 --tp 2", flags).await;
        until_all_ranks_serve(&pod, &pod.prefill[0], 4).await;
        pod.until_settled().await;
        assert_eq!(
            pod.decode[0].observed().transfers.get() as usize,
            leg_count(&pod.prefill)
        );
    }
}

/// The servers of an instance whose ranks have a port each, from `port` on.
fn servers(role: Role, mode: Mode, flags: &str, port: u16) -> [SimConfig; 2] {
    let instance = worker(role, mode, &format!("--dp 2 {flags}"));
    [0, 1].map(|rank| SimConfig {
        port: port + rank,
        own_rank: Some(rank),
        ..instance.clone()
    })
}

async fn send(port: u16, headers: &[(&str, &str)]) -> Reply {
    let mut client = Client::connect(loopback(port)).await.unwrap();
    client
        .send(COMPLETIONS, headers, hello(false).to_string())
        .await
        .unwrap()
}

#[tokio::test]
async fn each_rank_may_have_a_port_of_its_own() {
    for mode in [Mode::Write, Mode::Mooncake] {
        // All pods of a pool have the same ports.
        let port = free_ports(2);
        let [first, second] = servers(Role::Prefill, mode, "--host 127.0.0.2", port);
        // Simulated servers cannot share Mooncake's bootstrap port.
        let prefill = if mode == Mode::Write {
            vec![first, second]
        } else {
            vec![second]
        };
        let decode = servers(Role::Decode, mode, "", free_ports(2));
        let layout = Layout([prefill, decode.into()].concat());
        let pod = Pod::launch_at(
            sidecar(),
            layout,
            port,
            "--data-parallel-size=2 --moriio-dp-size=1",
        )
        .await;
        for prefill in &pod.prefill {
            for (port, decode) in (port..).zip(&pod.decode) {
                let before = decode.observed().transfers.get();
                let reply = send(port, &[(PREFILL, &prefill.config.address().to_string())]).await;
                assert_answers(reply, Api::Completions, &hello(false)).await;
                assert_eq!(decode.observed().transfers.get(), before + 1, "{mode:?}");
            }
        }
        assert!(
            !pod.proxy.process.log().contains("WARN"),
            "{}",
            pod.proxy.process.log()
        );
    }
}

#[tokio::test]
async fn the_deprecated_header_picks_a_rank_of_this_pod_only() {
    let (port, mut command) = (free_ports(2), sidecar());
    command.env("POD_IP", "127.0.0.5");
    let decode = servers(Role::Decode, Mode::NixlPull, "", free_ports(2));
    let layout = Layout(
        [
            vec![worker(Role::Prefill, Mode::NixlPull, "")],
            decode.into(),
        ]
        .concat(),
    );
    let pod = Pod::launch_at(command, layout, port, "--data-parallel-size=2").await;
    for (host, rank, status) in [(5, 1, 200), (6, 1, 400), (5, 2, 400)] {
        let named = format!("127.0.0.{host}:{}", port + rank);
        assert_eq!(
            send(port, &[("x-data-parallel-host-port", &named)])
                .await
                .status,
            status
        );
    }
    assert_eq!([0, 1].map(|rank| legs(&pod.decode[rank]).len()), [0, 1]);
}

#[tokio::test]
async fn write_reaches_instances_on_several_nodes_with_one_server_or_one_on_each_node() {
    for (is_headless, decode_nodes, ranks) in [
        (true, "localhost,127.0.0.22", 4),
        (false, "127.0.0.22,localhost", 2),
    ] {
        let own = if is_headless { "" } else { "--own-node-only" };
        let addresses = decode_nodes.replace("localhost", "127.0.0.1");
        let instance =
            |role, flags: &str| worker(role, Mode::Write, &format!("--dp 4 {own} {flags}"));
        let first = instance(
            Role::Prefill,
            "--host 127.0.0.11 --nodes 127.0.0.11,127.0.0.12",
        );
        let second = SimConfig {
            host: [127, 0, 0, 12].into(),
            ..first.clone()
        };
        let decode = instance(Role::Decode, &format!("--nodes {addresses}"));
        let servers = [
            Some(first),
            Some(second).filter(|_| !is_headless),
            Some(decode),
        ];
        let flags = format!(
            "--moriio-dp-size-local=2 --moriio-remote-hosts=127.0.0.11,127.0.0.12 --moriio-decode-hosts={decode_nodes}"
        );
        let pod = Pod::launch(
            sidecar(),
            Layout(servers.into_iter().flatten().collect()),
            &flags,
        )
        .await;
        for prefill in &pod.prefill {
            until_all_ranks_serve(&pod, prefill, ranks).await;
        }
        pod.until_settled().await;
        assert_eq!(
            last_leg(&pod.prefill[0]).params()["remote_hosts"],
            json!(addresses.split(',').collect::<Vec<_>>())
        );
        assert_eq!(
            pod.decode[0].observed().transfers.get() as usize,
            leg_count(&pod.prefill)
        );
    }
}
