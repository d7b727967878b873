//! Named workers that own only some of their instance's DP ranks.

use std::collections::BTreeSet;

use crate::support::*;

/// The second node of an instance with DP 8, which owns ranks 4 to 7.
const SECOND_NODE: &str = "--dp 8 --nodes 127.0.0.2,127.0.0.1 --own-node-only";

fn rank_headers(sim: &Sim) -> Vec<u16> {
    let header = |leg: &Leg| leg.header("x-data-parallel-rank").unwrap().parse().unwrap();
    let distinct: BTreeSet<_> = legs(sim).iter().map(header).collect();
    distinct.into_iter().collect()
}

#[tokio::test]
async fn a_second_node_gets_the_rank_headers_that_its_api_server_takes() {
    for (mode, frontend, stated_size, headers) in [
        (Mode::NixlPull, "", 4, [0, 1, 2, 3]),
        (Mode::NixlPull, "--rust-frontend", 4, [4, 5, 6, 7]),
        (Mode::NixlPull, "", 8, [0, 1, 2, 3]),
        (Mode::Mooncake, "--rust-frontend", 8, [4, 5, 6, 7]),
    ] {
        let node = format!("{SECOND_NODE} {frontend}");
        let flags = format!("--prefill-dp-size {stated_size} --decode-dp-size {stated_size}");
        let cluster = cluster(mode, &[&node], &[&node], &flags).await;
        for _ in 0..8 {
            cluster.assert_serves(Api::Completions, false).await;
        }
        for sim in cluster.workers() {
            assert_eq!(rank_headers(sim), headers, "{node} {flags}");
        }
        let listed = workers(&cluster.proxy).await;
        assert_eq!(listed.len(), 8);
        let warns = listed[0]["warnings"]
            .to_string()
            .contains("4 of 8 DP ranks");
        assert_eq!(warns, stated_size == 8);
    }
}

#[tokio::test]
async fn ranks_are_learned_again_after_a_restart() {
    let node = format!("{SECOND_NODE} --rust-frontend");
    let flags = "--decode-dp-size 4 --health-check-interval-secs 0.05";
    let mut cluster = cluster(Mode::NixlPull, &[""], &[&node], flags).await;
    for _ in 0..4 {
        cluster.assert_serves(Api::Completions, false).await;
    }
    cluster.decode[0].kill();
    until_state(&cluster.proxy, &cluster.decode[0], "down").await;
    cluster.decode[0].config.nodes.reverse();
    cluster.decode[0].restart().unwrap();
    until_state(&cluster.proxy, &cluster.decode[0], "healthy").await;
    for _ in 0..4 {
        cluster.assert_serves(Api::Completions, false).await;
    }
    assert_eq!(rank_headers(&cluster.decode[0]), [0, 1, 2, 3, 4, 5, 6, 7]);
}

#[tokio::test]
async fn load_on_a_second_nodes_engine_counts_for_that_engines_slot() {
    let node = format!("{SECOND_NODE} --rust-frontend --step-ms 50");
    let flags = "--decode-dp-size 4 --decode-policy least_loaded --load-check-interval-secs 0.05";
    let cluster = cluster(Mode::NixlPull, &[""], &[&node], flags).await;
    let sim = &cluster.decode[0];
    let mut streams = Vec::new();
    for rank in ["4", "5", "7"].repeat(4) {
        let mut direct = Client::connect(sim.config.address()).await.unwrap();
        let body = request_body(Api::Completions, "hello", 100_000, true).to_string();
        let headers = [("x-data-parallel-rank", rank)];
        streams.push(direct.send(COMPLETIONS, &headers, body).await.unwrap());
    }
    let scrapes = sim.observed().scrapes.get();
    let is_read = async || sim.observed().scrapes.get() >= scrapes + 2;
    eventually("its metrics are read", is_read).await;
    for _ in 0..3 {
        cluster.assert_serves(Api::Completions, false).await;
    }
    assert_eq!(rank_headers(sim), [6]);
}
