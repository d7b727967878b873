//! Workers that take more or less than an equal share.

use crate::support::*;

#[tokio::test]
async fn every_policy_honours_a_workers_weight() {
    for policy in [
        "cache_aware",
        "least_loaded",
        "round_robin",
        "random",
        "power_of_two",
        "consistent_hash",
        "rendezvous_hash",
        "sticky_least_loaded",
    ] {
        let proxy = proxy(&format!(
            "--worker-urls --policy {policy} --load-check-interval-secs 0"
        ))
        .await;
        let mut sims = Vec::new();
        for weight in [1, 4] {
            let sim = Sim::start(worker(Role::Regular, Mode::NixlPull, "")).unwrap();
            edit(
                &proxy,
                "POST /workers",
                json!({"url": sim.config.address(), "weight": weight}),
            )
            .await;
            sims.push(sim);
        }
        proxy.until_metric("pdproxy_worker_healthy", 2.0).await;
        let mut client = proxy.connect().await;
        let mut send = async |number: u32| {
            let body = request_body(
                Api::Completions,
                &format!("{number} ").repeat(100),
                1,
                false,
            )
            .to_string();
            let reply = client
                .send(COMPLETIONS, &[("x-session-id", &number.to_string())], body)
                .await;
            reply.unwrap().generated().await;
        };
        for number in 0..400 {
            send(number).await;
        }
        let light = legs(&sims[0]).len();
        assert!((35..=135).contains(&light), "{policy}: {light}");

        edit(
            &proxy,
            &format!("PATCH {}", path_of(&sims[0])),
            json!({"weight": 0}),
        )
        .await;
        for number in 0..20 {
            send(number).await;
        }
        assert_eq!(legs(&sims[0]).len(), light, "{policy}");
    }
}
