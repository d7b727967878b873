//! Which workers are taken out, and how they come back.

use crate::support::*;

async fn serve(cluster: &Cluster, count: usize) {
    for _ in 0..count {
        cluster.assert_serves(Api::Completions, true).await;
    }
}

#[tokio::test]
async fn a_worker_that_fails_what_others_serve_is_ejected_despite_its_health() {
    let cluster = cluster(
        Mode::Read,
        &[""],
        &["--fault 5xx", ""],
        "--cb-failure-threshold 2 --cb-timeout-duration-secs 3600",
    )
    .await;
    serve(&cluster, 20).await;
    until_state(&cluster.proxy, &cluster.decode[0], "ejected").await;
    assert_eq!(legs(&cluster.decode[0]).len(), 2);
    assert_eq!(
        cluster.proxy.metric("pdproxy_worker_ejections_total").await,
        1.0
    );

    // It is better than none, so it serves when the other goes down.
    cluster.decode[0].heal();
    cluster.decode[1].fail(Fault::Unhealthy).await;
    until_state(&cluster.proxy, &cluster.decode[1], "down").await;
    serve(&cluster, 2).await;
    assert_eq!(legs(&cluster.decode[0]).len(), 4);
}

#[tokio::test]
async fn an_ejected_worker_is_probed_back() {
    let cluster = cluster(Mode::Write, &["--fault 5xx", ""], &[""], "").await;
    serve(&cluster, 8).await;
    cluster
        .proxy
        .process
        .logs("is ejected: it answered 500")
        .await;
    cluster.prefill[0].heal();
    cluster.until_all_serve().await;
    let before = legs(&cluster.prefill[0]).len();
    serve(&cluster, 4).await;
    assert_eq!(legs(&cluster.prefill[0]).len(), before + 2);
}

#[tokio::test]
async fn busy_workers_are_passed_over_without_blame_and_the_last_gives_503() {
    let flags = "--cb-failure-threshold 1 --health-failure-threshold 1000";
    for (fault, is_prefill) in [
        (Fault::Busy, true),
        (Fault::Busy, false),
        (Fault::Paused, false),
    ] {
        let cluster = cluster(Mode::Read, &[""; 3], &[""; 3], flags).await;
        let sims = if is_prefill {
            &cluster.prefill
        } else {
            &cluster.decode
        };
        sims[0].fail(fault).await;
        sims[1].fail(fault).await;
        for api in [Api::Completions, Api::Chat, Api::Messages] {
            for stream in [true, false, true] {
                cluster.assert_serves(api, stream).await;
            }
        }

        sims[2].fail(fault).await;
        let before = leg_count(sims);
        let reply = cluster.complete(true).await;
        assert_eq!(reply.header("retry-after"), Some("1"), "{fault:?}");
        reply.error(503).await;
        // Each worker is tried, and one of them again.
        assert_eq!(leg_count(sims) - before, 4);
        cluster.until_settled().await;
        assert_eq!(
            cluster.proxy.metric("pdproxy_worker_ejections_total").await,
            0.0
        );
    }
}

#[tokio::test]
async fn clients_cannot_eject_a_worker() {
    let cluster = cluster(
        Mode::Read,
        &[""],
        &["--step-ms 20"; 2],
        "--cb-failure-threshold 1",
    )
    .await;
    for (fault, status) in [
        (Fault::BadRequest, 400),
        (Fault::InternalError, 502),
        (Fault::Reset, 502),
    ] {
        for sim in &cluster.decode {
            sim.heal();
            sim.fail(fault).await;
        }
        for _ in 0..6 {
            cluster.complete(true).await.error(status).await;
        }
    }
    cluster.decode.iter().for_each(Sim::heal);
    for _ in 0..6 {
        drop(cluster.complete(true).await);
    }
    cluster.until_settled().await;
    assert_eq!(
        cluster.proxy.metric("pdproxy_worker_ejections_total").await,
        0.0
    );
}

#[tokio::test]
async fn probes_notice_a_death_a_hang_and_a_recovery_with_no_traffic() {
    let mut cluster = pair(Mode::Read, "").await;
    cluster.decode[0].kill();
    until_state(&cluster.proxy, &cluster.decode[0], "down").await;
    cluster.complete(false).await.error(503).await;
    cluster.decode[0].config.vllm_version = "0.36.1".into();
    cluster.decode[0].restart().unwrap();
    cluster.until_all_serve().await;
    assert!(
        workers(&cluster.proxy)
            .await
            .iter()
            .any(|worker| worker["vllm_version"] == "0.36.1")
    );

    cluster.prefill[0].fail(Fault::SlowHealth).await;
    until_state(&cluster.proxy, &cluster.prefill[0], "down").await;
    cluster.prefill[0].heal();
    cluster.until_all_serve().await;
    serve(&cluster, 1).await;
}

#[tokio::test]
async fn a_worker_that_serves_is_not_taken_out_for_slow_probes() {
    let cluster = pair(Mode::Read, "").await;
    let decode = &cluster.decode[0];
    decode.fail(Fault::SlowHealth).await;
    let probes = decode.observed().health_checks.get();
    eventually("three probes have timed out", async || {
        serve(&cluster, 1).await;
        decode.observed().health_checks.get() > probes + 3
    })
    .await;
}

#[tokio::test]
async fn one_flowing_stream_keeps_a_worker_with_slow_probes_in() {
    let cluster = cluster(Mode::Read, &[""], &["--step-ms 20"], "").await;
    let (decode, body) = (
        &cluster.decode[0],
        request_body(Api::Completions, "a", 10_000, true),
    );
    let mut stream = cluster.proxy.post("/v1/completions", &body).await;
    decode.fail(Fault::SlowHealth).await;
    let probes = decode.observed().health_checks.get();
    eventually("three probes have timed out", async || {
        stream.chunk().await.unwrap();
        decode.observed().health_checks.get() > probes + 3
    })
    .await;
    serve(&cluster, 1).await;
}

#[tokio::test]
async fn a_sleeping_engine_gets_no_requests_until_it_wakes_but_a_paused_one_does() {
    let flags = "--health-check-interval-secs 0.1 --health-check-timeout-secs 30";
    let cluster = cluster(Mode::Read, &[""], &["--can-sleep"; 2], flags).await;
    let (sleeper, paused) = (&cluster.decode[0], &cluster.decode[1]);
    sleeper.fail(Fault::Asleep).await;
    paused.fail(Fault::BrieflyPaused).await;
    let probes = paused.observed().health_checks.get();
    eventually(
        "the paused worker has been probed three times",
        async || paused.observed().health_checks.get() > probes + 3,
    )
    .await;
    cluster
        .proxy
        .until_metric("pdproxy_worker_state cause=asleep", 1.0)
        .await;
    until_state(&cluster.proxy, sleeper, "down").await;
    serve(&cluster, 4).await;
    assert_eq!([legs(sleeper).len(), legs(paused).len()], [0, 4]);

    sleeper.heal();
    cluster.until_all_serve().await;
    serve(&cluster, 4).await;
    assert_eq!(legs(sleeper).len(), 2);
}

#[tokio::test]
async fn a_request_that_kills_engines_kills_two_at_most() {
    let cluster = cluster(Mode::Read, &["--fault restart"; 4], &[""], "--shards 1").await;
    cluster.complete(false).await.error(502).await;
    assert_eq!(leg_count(&cluster.prefill), 2);
}

#[tokio::test]
async fn an_ejected_worker_serves_if_the_healthy_one_cannot_pair() {
    let flags =
        "--cb-failure-threshold 1 --cb-timeout-duration-secs 3600 --first-token-timeout-secs 0.5";
    let cluster = cluster(Mode::Read, &[""], &["", "--tp 3"], flags).await;
    cluster.decode[0].fail_once(Fault::StallAfterHeaders);
    cluster.complete(true).await.error(504).await;
    until_state(&cluster.proxy, &cluster.decode[0], "ejected").await;
    cluster.assert_serves(Api::Completions, false).await;
}

#[tokio::test]
async fn a_worker_that_breaks_every_stream_after_its_first_token_is_ejected() {
    for fault in ["cut-mid-event", "end-early", "error-mid-stream"] {
        let broken = format!("--step-ms 20 --fault {fault}");
        let flags = "--cb-timeout-duration-secs 3600";
        let cluster = cluster(Mode::Read, &[""], &[&broken, ""], flags).await;
        for _ in 0..12 {
            cluster.complete(true).await.text().await;
        }
        assert_eq!(legs(&cluster.decode[0]).len(), 3, "{fault}");
        until_state(&cluster.proxy, &cluster.decode[0], "ejected").await;
    }
}

#[tokio::test]
async fn a_stream_that_its_client_leaves_does_not_clear_a_workers_failures() {
    let flags = "--cb-failure-threshold 2 --cb-timeout-duration-secs 3600";
    let cluster = cluster(Mode::Read, &[""], &["--step-ms 20"], flags).await;
    cluster.decode[0].fail_once(Fault::CutMidEvent);
    cluster.complete(true).await.text().await;
    cluster.decode[0].fail_once(Fault::StallMidStream);
    drop(cluster.complete(true).await);
    cluster.until_settled().await;
    cluster.decode[0].fail_once(Fault::CutMidEvent);
    cluster.complete(true).await.text().await;
    until_state(&cluster.proxy, &cluster.decode[0], "ejected").await;
}

#[tokio::test]
async fn a_failing_worker_is_ejected_while_the_retried_streams_are_still_open() {
    let decode = ["--fault 5xx", "--step-ms 600000"];
    let cluster = cluster(
        Mode::Read,
        &[""],
        &decode,
        "--cb-timeout-duration-secs 3600",
    )
    .await;
    let mut streams = Vec::new();
    for _ in 0..12 {
        streams.push(cluster.complete(true).await);
    }
    assert_eq!(legs(&cluster.decode[0]).len(), 3);
}
