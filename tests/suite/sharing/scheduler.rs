//! What the scheduler does with no flags. `tests/replay` checks what that achieves.

use futures_util::future::join_all;
use tokio::net::TcpStream;

use crate::{
    cluster::peers::Fleet,
    sharing::{
        queue::{TENANTS, assert_served, send},
        tenants::{TenantsFile, ask_as},
    },
    support::*,
};

/// Prefill takes 100 ms over a long prompt.
const PREFILL: &str = "--cache-tokens 100000 --token-us 10";
const LONG: usize = 10_000;
const QUICK_READINGS: &str = "--load-check-interval-secs 0.05";

fn waiting(reason: &str) -> String {
    format!("pdproxy_waiting_requests reason={reason}")
}

fn prompt(name: impl std::fmt::Display, tokens: usize) -> String {
    format!("{name} ")
        .chars()
        .cycle()
        .take(4 * tokens)
        .collect()
}

async fn complete(proxy: &Proxy, prompt: &str) {
    right_answer(
        proxy,
        Api::Completions,
        &request_body(Api::Completions, prompt, 1, true),
        1,
    )
    .await;
}

async fn teach_pace(proxy: &Proxy) {
    for number in 0..10 {
        complete(proxy, &prompt(number, LONG)).await;
    }
}

/// Gives the worker a prompt that it never finishes. It is so long that it does not seem nearly done within a test.
async fn occupy(proxy: &Proxy, sim: &Sim) -> TcpStream {
    let before = legs(sim).len();
    sim.fail_once(Fault::StallBeforeHeaders);
    let client = send(proxy, "x", 400 * LONG).await;
    until_legs(sim, before + 1).await;
    client
}

#[tokio::test]
async fn long_prompts_wait_for_a_busy_slot_beyond_the_queues_size_while_a_short_one_passes() {
    let cluster = routed(
        Mode::NixlPull,
        &[PREFILL],
        &[""],
        "--access-log --queue-size 1 --queue-timeout-secs 0.01",
    )
    .await;
    let (proxy, prefill) = (&cluster.proxy, &cluster.prefill[0]);
    teach_pace(proxy).await;
    let blocker = occupy(proxy, prefill).await;
    let (before, mut clients) = (legs(prefill).len(), Vec::new());
    for _ in 0..3 {
        clients.push(send(proxy, "a", LONG).await);
    }
    proxy.until_metric(&waiting("prefill"), 3.0).await;
    complete(proxy, "short").await;
    assert_eq!(legs(prefill).len(), before + 1);
    // If it came so late that the long ones were due first, it has waited until they were overdue.
    let waits = "pdproxy_waits_total reason=prefill";
    let of_short = proxy.metrics().await.find(waits).unwrap_or(0.0);

    drop(blocker);
    assert_served([clients]).await;
    assert_eq!(proxy.metric(waits).await, of_short + 3.0);
    proxy.process.logs("waited_for=\"prefill\"").await;
    cluster.until_settled().await;
}

#[tokio::test]
async fn a_request_is_sent_after_half_of_its_deadline_and_at_once_with_that_flag() {
    for (flags, waits) in [("", Some(1.0)), ("--place-at-once", None)] {
        let flags = format!("--first-token-timeout-secs 4 {flags}");
        let cluster = routed(Mode::NixlPull, &[PREFILL], &[""], &flags).await;
        teach_pace(&cluster.proxy).await;
        let _blocker = occupy(&cluster.proxy, &cluster.prefill[0]).await;
        complete(&cluster.proxy, &prompt("late", LONG)).await;
        assert_eq!(
            cluster.proxy.metrics().await.find("pdproxy_waits_total"),
            waits
        );
    }
}

#[tokio::test]
async fn neither_a_stalled_leg_nor_a_prompt_that_can_never_fit_holds_others_up() {
    let cluster = routed(
        Mode::NixlPull,
        &[PREFILL],
        &["--blocks 2000 --step-ms 5"],
        "",
    )
    .await;
    let proxy = &cluster.proxy;
    teach_pace(proxy).await;
    let _open = endless_stream(proxy).await;
    cluster.prefill[0].fail_once(Fault::StallBeforeHeaders);
    let _stalled = send(proxy, "x", 4 * LONG).await;
    until_legs(&cluster.prefill[0], 12).await;
    let _next = send(proxy, "y", 4 * LONG).await;
    until_legs(&cluster.prefill[0], 13).await;
}

#[tokio::test]
async fn a_group_whose_decode_is_full_does_not_hold_up_another() {
    let (old, new) = (
        "--weights 1 --blocks 1000 --step-ms 5",
        "--weights 2 --blocks 1000 --step-ms 5",
    );
    let cluster = routed(Mode::NixlPull, &[old, new], &[old, new], QUICK_READINGS).await;
    // It takes all blocks of its decode worker.
    let open = endless_stream(&cluster.proxy).await;
    for sim in &cluster.decode {
        until_read_again(sim).await;
    }
    for number in 0..8 {
        let body = request_body(Api::Completions, &prompt(number, 100), 1, false);
        let reply = cluster.proxy.post("/v1/completions", &body).await;
        assert_ne!(placed(&reply, "decode").0, placed(&open, "decode").0);
    }
}

#[tokio::test]
async fn a_successor_and_a_peer_know_what_was_learned() {
    let fleet = Fleet::new("");
    let (mut first, peer) = fleet.two_daemons().await;
    teach_pace(&first).await;
    let successor = fleet.start(first.ports, "--takeover").await;
    assert!(first.process.exit().await.success());
    // With no target given, a first token has one only once prefill's pace is known.
    for daemon in [&successor, &peer] {
        complete(daemon, "one").await;
        daemon.until_metric("pdproxy_targets_total", 1.0).await;
    }
}

#[tokio::test]
async fn targets_come_from_the_flag_the_tenant_or_a_gateway_and_a_client_can_only_loosen_them() {
    let file = TenantsFile::new(
        "[tenants.patient]\nkeys = ['patient']\nttft_target_ms = 600_000\nitl_target_ms = 600_000\n[tenants.a]\nkeys = ['a']",
    );
    for (gateways, tightened) in [("10.0.0.0/8", "met"), ("127.0.0.1", "missed")] {
        let flags = format!(
            "{} --ttft-target-ms 1 --itl-target-ms 1 --tenant-header x-team --trusted-gateways {gateways}",
            file.flag()
        );
        let cluster = cluster(
            Mode::NixlPull,
            &["--prefill-ms 5"],
            &["--step-ms 5"],
            &flags,
        )
        .await;
        let mut expected = std::collections::HashMap::<_, f64>::new();
        for (key, asked, first_token, gaps) in [
            ("a", "soon", "missed", "missed"),
            ("a", "1e300", "missed", "missed"),
            ("a", "600000", "met", "missed"),
            ("patient", "", "met", "met"),
            ("patient", "1", tightened, "met"),
        ] {
            let body = request_body(Api::Completions, "hello", 20, true).to_string();
            let headers = [("x-api-key", key), ("x-llm-d-slo-ttft-ms", asked)];
            cluster
                .proxy
                .send(COMPLETIONS, &headers, body)
                .await
                .text()
                .await;
            for (target, result) in [("ttft", first_token), ("itl", gaps)] {
                let count = expected.entry((target, result)).or_default();
                *count += 1.0;
                let series = format!("pdproxy_targets_total target={target} result={result}");
                cluster.proxy.until_metric(&series, *count).await;
            }
        }
    }
}

/// Keeps six streams on a worker that runs four, until the proxy has found that limit.
async fn teach_sequence_limit(proxy: &Proxy, key: &str) {
    let stream = request_body(Api::Completions, "hello", 1_000_000, true);
    let (ask, mut open) = (|| ask_as(proxy, key, Api::Completions, &stream), Vec::new());
    for _ in 0..4 {
        open.push(ask().await);
    }
    let is_known = eventually("decode is seen to be short", async || {
        let ratio = proxy
            .metrics()
            .await
            .find("pdproxy_role_utilization_ratio role=decode");
        ratio.is_some_and(|ratio| ratio > 0.1)
    });
    tokio::select! {
        _ = join_all([ask(), ask()]) => panic!("decode ran more than it can"),
        () = is_known => {}
    }
}

#[tokio::test]
async fn a_batch_waits_for_decode_and_leaves_a_sequence_to_the_higher_priority() {
    for mode in [Mode::NixlPull, Mode::Write] {
        let file = TenantsFile::new(TENANTS);
        let flags = format!("{} {QUICK_READINGS}", file.flag());
        let cluster = routed(mode, &[""], &["--max-num-seqs 4 --step-ms 5"], &flags).await;
        let proxy = &cluster.proxy;
        teach_sequence_limit(proxy, "b").await;
        cluster.until_settled().await;

        let (stream, mut open) = (
            request_body(Api::Completions, "hello", 1_000_000, true),
            Vec::new(),
        );
        for _ in 0..3 {
            open.push(ask_as(proxy, "b", Api::Completions, &stream).await);
        }
        let held = send(proxy, "b", 10).await;
        proxy.until_metric(&waiting("decode"), 1.0).await;
        assert_served([vec![send(proxy, "c", 10).await]]).await;
        assert_eq!(cluster.decode[0].observed().running.get(), 3);
        open.clear();
        assert_served([vec![held]]).await;
        cluster.until_settled().await;
    }
}

#[tokio::test]
async fn a_decode_slot_that_fills_up_during_prefill_is_replaced() {
    let decode = ["--blocks 1000 --step-ms 5"; 2];
    let cluster = routed(
        Mode::NixlPull,
        &["--prefill-ms 3000"],
        &decode,
        QUICK_READINGS,
    )
    .await;
    let body = request_body(Api::Completions, "hello", 5, true);
    let fill_planned_slot = async {
        until_legs(&cluster.prefill[0], 1).await;
        let counts = cluster.proxy.metrics().await;
        let is_planned = |sim: &&Sim| {
            counts.sum(&format!(
                "pdproxy_inflight_requests worker={}",
                sim.config.address()
            )) > 0.0
        };
        let planned = cluster.decode.iter().find(is_planned).unwrap();
        let mut stranger = Client::connect(planned.config.address()).await.unwrap();
        let hog = request_body(Api::Completions, "hog", 1_000_000, true).to_string();
        (planned, stranger.send(COMPLETIONS, &[], hog).await)
    };
    let (reply, (planned, _hog)) = tokio::join!(
        cluster.proxy.post("/v1/completions", &body),
        fill_planned_slot
    );
    let (slot, reason) = placed(&reply, "decode");
    assert!(reason == "backlog" && !slot.starts_with(&planned.config.address().to_string()));
    assert_eq!(
        reply.generated().await.text,
        expected_text(Api::Completions, &body, 5)
    );
}

#[tokio::test]
async fn sessions_that_outgrow_the_cache_wait_their_turn_and_call_for_more_prefill() {
    let prefill = ["--cache-tokens 100000 --token-us 10"];
    let cluster = routed(Mode::NixlPull, &prefill, &["--no-prefix-caching"], "").await;
    let proxy = &cluster.proxy;
    // Ten of these fit. Each turn is 100 ms of work if it misses.
    let session = async |number| {
        for turn in 0.. {
            complete(
                proxy,
                &prompt(format!("session {number}"), 10_000 + turn % 100),
            )
            .await;
            tokio::time::sleep(std::time::Duration::from_millis(fastrand::u64(300..700))).await;
        }
    };
    let is_holding = eventually("cold prompts are held", async || {
        let counts = proxy.metrics().await;
        let find = |series| counts.find(series).unwrap_or(0.0);
        find("pdproxy_waits_total reason=cache") > 0.0
            && find("pdproxy_working_set_tokens") > 100_000.0
            && find("pdproxy_prefix_cache_tokens") == 100_000.0
            && find("pdproxy_role_utilization_ratio role=prefill") > 0.7
    });
    tokio::select! {
        _ = join_all((0..16).map(session)) => unreachable!(),
        () = is_holding => {}
    }
}
