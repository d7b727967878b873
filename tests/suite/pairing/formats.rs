//! Workers that differ in block size, cache type, TP size or release.

use super::*;

const ODD: [(&str, &str); 4] = [
    ("--block-size 32", "the block size is 32 on prefill but 16"),
    ("--kv-cache-dtype fp8", "the cache type is fp8 on prefill"),
    ("--dtype float16", "different --dtype"),
    ("--weights 1", "different weights"),
];

#[tokio::test]
async fn an_odd_worker_that_joins_under_load_gets_no_leg_and_is_told_why() {
    for mode in MODES {
        let mut cluster = cluster(mode, &[""], &["", ""], "").await;
        let unequal_tp = ("--tp 2", "the TP size is 2 on prefill but 1");
        for (flags, cause) in ODD
            .into_iter()
            .chain((mode == Mode::Read).then_some(unequal_tp))
        {
            let config = worker(Role::Prefill, mode, flags);
            cluster
                .prefill
                .extend(Layout(vec![config]).start(cluster.proxy.ports).0);
            let workers = cluster.workers().count() as f64;
            eventually("it is admitted", async || {
                serve(&cluster, 1).await;
                cluster.proxy.metric("pdproxy_worker_healthy").await == workers
            })
            .await;
            serve(&cluster, 5).await;
            assert_cannot_pair(&cluster, cluster.prefill.last().unwrap(), cause).await;
            cluster.proxy.process.logs(cause).await;
        }
        assert_eq!(leg_count(&cluster.prefill[1..]), 0);
        cluster.until_settled().await;
    }
}

#[tokio::test]
async fn the_same_rule_holds_for_workers_that_are_named_by_flags() {
    let prefill = ["", ODD[0].0, ODD[1].0, ODD[2].0, ODD[3].0];
    for mode in [Mode::NixlPull, Mode::Mooncake] {
        let cluster = cluster(mode, &prefill, &[""], "").await;
        serve(&cluster, 10).await;
        assert_eq!(legs(&cluster.prefill[0]).len(), 10);
        for (sim, (_, cause)) in cluster.prefill[1..].iter().zip(ODD) {
            assert_cannot_pair(&cluster, sim, cause).await;
        }
    }
}

#[tokio::test]
async fn a_fleet_of_two_formats_pairs_like_with_like_and_uses_every_worker() {
    for (mode, other) in [
        (Mode::Read, "--tp 2"),
        (Mode::Write, "--kv-cache-dtype fp8"),
        (Mode::NixlPull, "--vllm-version 0.36.0"),
        (Mode::NixlPush, "--vllm-version 0.36.0"),
    ] {
        let cluster = cluster(mode, &["", other], &["", "", other], "--disable-retries").await;
        serve(&cluster, 20).await;
        assert!(
            cluster.workers().all(|sim| !legs(sim).is_empty()),
            "{mode:?}"
        );
        assert_eq!(leg_count(&cluster.decode), 20);
    }
}

#[tokio::test]
async fn read_between_unequal_tp_sizes_needs_the_flag_or_a_cache_type_that_only_mla_has() {
    let refused = cluster(Mode::Read, &["--tp 2"], &[""], "").await;
    let refusal = refused.complete(true).await.error(503).await;
    assert!(refusal.contains("--allow-unequal-tp"), "{refusal}");
    for (model, flags) in [
        ("--mla", "--allow-unequal-tp"),
        ("--mla --kv-cache-dtype fp8_ds_mla", ""),
    ] {
        let cluster = cluster(Mode::Read, &[&format!("{model} --tp 2")], &[model], flags).await;
        serve(&cluster, 1).await;
        assert_eq!(cluster.decode[0].observed().transfers.get(), 1);
    }
}

#[tokio::test]
async fn a_doubtful_pair_is_tried_where_there_is_no_other_and_its_failure_costs_no_request() {
    for (prefill, transfers) in [("--block-size 32", 5), ("--vllm-version 0.36.0", 0)] {
        let cluster = cluster(Mode::NixlPull, &[prefill], &[""], "").await;
        serve(&cluster, 5).await;
        assert_eq!(cluster.decode[0].observed().transfers.get(), transfers);
        cluster.until_settled().await;
    }
}

#[tokio::test]
async fn a_new_worker_that_kills_its_first_partner_meets_no_second_until_it_is_undrained() {
    for mode in MODES {
        let mut cluster = cluster(mode, &[""], &["", "", ""], "").await;
        serve(&cluster, 3).await;
        join(&mut cluster, Role::Prefill, "--kills-partner").await;
        let (proxy, killer) = (&cluster.proxy, &cluster.prefill[1]);
        let deaths = || {
            cluster
                .decode
                .iter()
                .map(|sim| sim.observed().deaths.get())
                .sum::<u64>()
        };
        eventually("it is blamed", async || {
            serve(&cluster, 1).await;
            entry_of(proxy, killer).await["warnings"]
                .to_string()
                .contains("its partner's death")
        })
        .await;
        serve(&cluster, 10).await;
        assert_eq!(deaths(), 1);

        undrain(proxy, killer).await;
        until_state(proxy, killer, "healthy").await;
    }
}

#[tokio::test]
async fn a_new_worker_whose_first_transfer_works_then_meets_every_partner() {
    let mut cluster = cluster(Mode::Write, &[""], &["", "", ""], "").await;
    serve(&cluster, 3).await;
    join(&mut cluster, Role::Prefill, "").await;
    drain_by_api(&cluster.proxy, &cluster.prefill[0]).await;
    eventually("every decode worker has had its legs", async || {
        serve(&cluster, 1).await;
        cluster.decode.iter().all(|sim| legs(sim).len() >= 3)
    })
    .await;
}

#[tokio::test]
async fn nixl_push_hands_off_on_0_36_in_both_orders() {
    let new = ["--vllm-version 0.36.0"];
    for order in ["serial", "concurrent"] {
        let cluster = cluster(
            Mode::NixlPush,
            &new,
            &new,
            &format!("--write-order {order}"),
        )
        .await;
        serve(&cluster, 5).await;
        assert_eq!(cluster.decode[0].observed().transfers.get(), 5);
        cluster.until_settled().await;
    }
}

#[tokio::test]
async fn where_the_proxy_could_not_free_decode_it_gets_no_leg_before_prefill_has_answered() {
    for mode in [Mode::NixlPush, Mode::Mooncake] {
        let mut cluster = pair(mode, "").await;
        // The first answer tells the proxy all that concurrent legs would need.
        serve(&cluster, 1).await;
        cluster.prefill[0].fail(Fault::StallBeforeHeaders).await;
        let client = begin(&cluster.proxy, 5, true).await;
        until_legs(&cluster.prefill[0], 2).await;
        cluster.prefill[0].kill();
        drop(client);
        cluster.until_settled().await;
        assert!(
            legs(&cluster.decode[0])[1..]
                .iter()
                .all(|leg| leg.params().is_null())
        );
    }
}

#[tokio::test]
async fn a_sidecar_sends_no_read_between_unequal_tp_sizes() {
    let pod = crate::sidecar::pod::Pod::new(Mode::Read, "--tp 2", "", "").await;
    for _ in 0..3 {
        pod.assert_serves(Api::Chat, true).await;
    }
    pod.until_settled().await;
    assert_eq!(pod.prefill[0].observed().expired_holds.get(), 0);
    assert!(
        legs(&pod.decode[0])
            .iter()
            .all(|leg| leg.params().is_null())
    );
    assert!(leg_count(&pod.prefill) < 3);
}

#[tokio::test]
async fn a_worker_with_several_ranks_and_no_partner_is_logged_once() {
    let (odd, cause) = ODD[0];
    let odd = &*format!("--dp 2 {odd}");
    let cluster = cluster(Mode::Read, &["--dp 2", odd, odd], &["--dp 2"], "").await;
    serve(&cluster, 5).await;
    for sim in &cluster.prefill[1..] {
        assert_cannot_pair(&cluster, sim, cause).await;
        let line = format!("{} has no partner", sim.config.address());
        cluster.proxy.process.logs(&line).await;
        assert_eq!(cluster.proxy.process.log().matches(&line).count(), 1);
    }
}
