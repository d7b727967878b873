//! Ten thousand requests in each mode, among random faults, kills and aborts.

use std::process::Command;

use pdproxy_testkit::chaos::{MANY_CLIENTS, Scenario, features, run};

use crate::support::*;

fn proxy_with(flags: &str) -> impl Fn() -> Command {
    move || command(&format!("{BINARY} --ebpf off {flags}"))
}

async fn survive(mode: Mode, flags: &str) {
    let tally = run(
        proxy_with(flags),
        Scenario::Kills,
        mode,
        MANY_CLIENTS,
        10_000,
        1,
    )
    .await;
    assert_eq!(tally.values().sum::<u64>(), 10_000);
    // A run in which everything fails, or nothing does, proves nothing.
    assert!(tally["right answer"] > 7_000, "{tally:?}");
    for ending in [
        "aborted by the client",
        "error event in a completion or a chat",
        "error event in another API",
        "status 400",
        "status 502",
        "status 504",
    ] {
        assert!(tally.contains_key(ending), "{tally:?}");
    }
}

#[tokio::test]
async fn read_survives_chaos() {
    survive(Mode::Read, "").await;
}

#[tokio::test]
async fn read_survives_chaos_with_early_first_tokens() {
    survive(Mode::Read, "--early-first-token").await;
}

#[tokio::test]
async fn write_survives_chaos() {
    survive(Mode::Write, "").await;
}

#[tokio::test]
async fn nixl_pull_survives_chaos() {
    survive(Mode::NixlPull, "").await;
}

#[tokio::test]
async fn nixl_push_survives_chaos() {
    survive(Mode::NixlPush, "").await;
}

#[tokio::test]
async fn mooncake_survives_chaos_with_concurrent_legs() {
    survive(Mode::Mooncake, "--write-order concurrent").await;
}

#[tokio::test]
async fn sglang_survives_chaos() {
    survive(Mode::Sglang, "").await;
}

/// The other APIs are not resumed, and get three requests for every two of these.
#[tokio::test]
async fn resuming_spares_most_broken_streams_their_error() {
    let proxy = proxy_with("--resume-streams");
    // A resume has one deadline for several round trips, so those must stay short on a busy machine.
    let clients = MANY_CLIENTS / 6;
    let tally = run(proxy, Scenario::Kills, Mode::Write, clients, 10_000, 1).await;
    let resumable = tally
        .get("error event in a completion or a chat")
        .unwrap_or(&0);
    assert!(
        resumable * 4 < tally["error event in another API"],
        "{tally:?}"
    );
}

async fn survive_day_two(mode: Mode, flags: &str) {
    let tally = run(
        proxy_with(flags),
        Scenario::DayTwo,
        mode,
        MANY_CLIENTS,
        1000,
        1,
    )
    .await;
    assert!(
        tally["right answer"] * 2 > tally.values().sum(),
        "{tally:?}"
    );
    for (event, count) in [
        ("(versions rolled out)", 1),
        ("(takeovers)", 1),
        ("(restarts at an old port)", 1),
        ("(stalls)", 1),
        ("(odd workers)", if mode == Mode::Sglang { 3 } else { 4 }),
    ] {
        assert_eq!(tally[event], count, "{tally:?}");
    }
}

#[tokio::test]
async fn read_survives_chaos_with_a_roll_out_odd_workers_stalls_and_a_takeover() {
    survive_day_two(Mode::Read, "").await;
}

#[tokio::test]
async fn write_survives_chaos_with_a_roll_out_odd_workers_stalls_and_a_takeover() {
    survive_day_two(Mode::Write, "").await;
}

#[tokio::test]
async fn sglang_survives_chaos_with_a_roll_out_odd_workers_stalls_and_a_takeover() {
    survive_day_two(Mode::Sglang, "").await;
}

#[tokio::test]
async fn redirected_answers_survive_chaos_with_a_roll_out_odd_workers_stalls_and_a_takeover() {
    if let Some(flags) = redirect_flags().await {
        survive_day_two(Mode::Read, &format!("{flags} --resume-streams")).await;
    }
}

/// Between them, these seeds have each pair of features on together, and each feature off. The last is on SGLang.
#[tokio::test]
async fn features_survive_chaos_together_and_tenants_pay_for_what_the_engines_did() {
    for seed in [0b1111_1111, 0b1001_0101, 0b0110_1010, 0b1_0111_1111] {
        let tally = features::run(proxy_with(""), 600, seed).await;
        for (what, least) in [
            ("right answer", 100),
            ("(bills that equal the engines' work)", 80),
            ("status 429", 1),
        ] {
            assert!(tally[what] >= least, "{tally:?}");
        }
        let has_fetched = tally["(legs that fetched from decode)"] > 0;
        assert!(
            has_fetched || !features::Features::of(seed).fetches,
            "{tally:?}"
        );
    }
}
