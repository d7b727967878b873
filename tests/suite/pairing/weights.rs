//! The weights' fingerprint.

use super::*;

#[tokio::test]
async fn new_weights_under_the_old_path_are_rolled_out_without_a_lost_request() {
    let mut cluster = cluster(Mode::Write, &["", ""], &["", ""], "").await;
    for index in 0..2 {
        for role in [Role::Prefill, Role::Decode] {
            let sim = match role {
                Role::Prefill => &mut cluster.prefill[index],
                _ => &mut cluster.decode[index],
            };
            sim.kill();
            until_state(&cluster.proxy, sim, "down").await;
            let probes = sim.observed().probes.get();
            sim.config.weights = 1;
            sim.restart_at_new_port().unwrap();
            eventually("it is asked again", async || {
                sim.observed().probes.get() > probes
            })
            .await;
            cluster.until_all_serve().await;
            serve(&cluster, 5).await;
        }
    }
    assert_eq!(leg_count(&cluster.prefill), 20);
}

#[tokio::test]
async fn a_worker_that_lists_no_models_is_still_told_apart() {
    let cluster = cluster(Mode::Read, &["", "--weights 1 --fault unlisted"], &[""], "").await;
    serve(&cluster, 4).await;
    assert_cannot_pair(&cluster, &cluster.prefill[1], "different weights").await;
}

#[tokio::test]
async fn a_worker_that_gives_no_fingerprint_pairs_by_its_root() {
    let cluster = cluster(Mode::Read, &["--fault no-probes"], &[""], "").await;
    serve(&cluster, 2).await;
    assert_eq!(cluster.decode[0].observed().transfers.get(), 2);
}

#[tokio::test]
async fn after_a_trainer_has_changed_all_weights_a_new_worker_with_those_pairs() {
    let mut cluster = pair(Mode::Write, "").await;
    cluster.workers().for_each(Sim::train);
    join(&mut cluster, Role::Prefill, "--weights 1").await;
    eventually("the new worker gets a leg", async || {
        serve(&cluster, 1).await;
        !legs(&cluster.prefill[1]).is_empty()
    })
    .await;
}

#[tokio::test]
async fn a_worker_is_asked_once_while_all_agree_and_an_old_moriio_release_never() {
    for (flags, probes) in [("", 1), ("--vllm-version 0.26.0", 0)] {
        let cluster = cluster(Mode::Read, &[flags], &[flags], "").await;
        serve(&cluster, 1).await;
        for sim in cluster.workers() {
            until_read_again(sim).await;
            assert_eq!(sim.observed().probes.get(), probes);
        }
    }
}

#[tokio::test]
async fn a_sidecar_serves_alone_if_the_gateway_names_a_prefill_worker_with_other_weights() {
    let pod = crate::sidecar::pod::Pod::new(Mode::NixlPull, "--weights 1", "", "").await;
    pod.assert_serves(Api::Chat, true).await;
    assert_eq!(leg_count(&pod.prefill), 0);
    let alone = "pdproxy_decode_only_total reason=unlike_workers";
    pod.proxy.until_metric(alone, 1.0).await;
}
