//! Ten thousand requests in each mode, among random faults, kills and aborts.

use std::process::Command;

use pdproxy_testkit::chaos::{Scenario, run};

use crate::support::*;

async fn survive(mode: Mode) {
    let tally = run(|| Command::new(BINARY), Scenario::Kills, mode, 10_000, 1).await;
    assert_eq!(tally.values().sum::<u64>(), 10_000);
    // A run in which everything fails, or nothing does, proves nothing.
    assert!(tally["right answer"] > 7_000, "{tally:?}");
    for ending in [
        "aborted by the client",
        "error event",
        "status 400",
        "status 502",
        "status 504",
    ] {
        assert!(tally.contains_key(ending), "{tally:?}");
    }
}

#[tokio::test]
async fn read_survives_chaos() {
    survive(Mode::Read).await;
}

#[tokio::test]
async fn write_survives_chaos() {
    survive(Mode::Write).await;
}

#[tokio::test]
async fn nixl_pull_survives_chaos() {
    survive(Mode::NixlPull).await;
}

#[tokio::test]
async fn nixl_push_survives_chaos() {
    survive(Mode::NixlPush).await;
}

#[tokio::test]
async fn mooncake_survives_chaos() {
    survive(Mode::Mooncake).await;
}

#[tokio::test]
async fn write_survives_chaos_with_a_roll_out_and_a_takeover() {
    let tally = run(
        || Command::new(BINARY),
        Scenario::DayTwo,
        Mode::Write,
        1000,
        1,
    )
    .await;
    assert!(
        tally["right answer"] * 2 > tally.values().sum(),
        "{tally:?}"
    );
    for event in [
        "(versions rolled out)",
        "(takeovers)",
        "(restarts at an old port)",
    ] {
        assert_eq!(tally[event], 1, "{tally:?}");
    }
}
