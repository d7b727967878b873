//! What the scheduler must achieve, on seeded traffic. Time is virtual, so a busy machine changes nothing.

use std::{io::Write, time::Duration};

use fastrand::Rng;
use pdproxy_testkit::traffic::{Outcome, Served, Traffic, Turn, seeded};

use crate::{
    fleet::{Layout, Run},
    model::Hardware,
};

const TENANTS: &str =
    "[tenants.urgent]\npriority = 1\n[tenants.heavy]\nweight = 3\n[tenants.light]";

fn layout(hardware: Hardware, prefill_workers: usize, decode_ranks: &[u16]) -> Layout {
    let [prefill, decode] = hardware.models();
    Layout {
        prefill: (prefill, vec![1; prefill_workers]),
        decode: (decode, decode_ranks.into()),
    }
}

fn traffic(sessions: Vec<Vec<Turn>>, clients: Option<usize>, seconds: u64) -> Traffic {
    let length = Duration::from_secs(seconds);
    Traffic {
        sessions: sessions.into(),
        clients,
        length,
        warm_up: length / 3,
    }
}

fn agents(clients: usize) -> Traffic {
    traffic(
        seeded::agents(200, &mut Rng::with_seed(1)),
        Some(clients),
        1500,
    )
}

/// Each client sends one such request after another.
fn closed_loop(clients: usize, seconds: u64, turn: impl FnMut(u64) -> Turn) -> Traffic {
    let sessions = (1..=1000).map(turn).map(|turn| vec![turn]);
    traffic(sessions.collect(), Some(clients), seconds)
}

/// Placed at once, and scheduled.
fn both(layout: &Layout, traffic: &Traffic, flags: &str) -> [Run; 2] {
    ["--place-at-once", ""].map(|mode| {
        let run = layout.replay(traffic, &format!("{mode} {flags}")).unwrap();
        println!("{mode:15} {} {:.1}", run.outcome, run.mean_gap * 1e3);
        assert_eq!(run.outcome.failed, 0);
        run
    })
}

#[test]
fn agents_that_outgrow_the_caches_no_longer_collapse_the_fleet() {
    let layout = layout(Hardware::Ideal, 2, &[1]);
    let [at_once, scheduled] = both(&layout, &agents(40), "").map(|run| run.outcome);
    assert!(at_once.hit_rate() < 0.3 && scheduled.hit_rate() > 0.7);
    assert!(scheduled.turns_per_second() > 2.0 * at_once.turns_per_second());
    assert!(at_once.share_on_time() < 0.05 && scheduled.share_on_time() > 0.5);
}

#[test]
fn agents_that_fit_are_not_held() {
    let [at_once, scheduled] =
        both(&layout(Hardware::Ideal, 2, &[1]), &agents(10), "").map(|run| run.outcome);
    assert!(scheduled.turns_per_second() > 0.97 * at_once.turns_per_second());
    assert!(scheduled.longest_wait < 2 * at_once.longest_wait);
}

#[test]
fn near_capacity_short_prompts_pass_long_ones_and_none_starves_at_any_speed() {
    for factor in [0.1, 1.0, 10.0] {
        let (mut layout, seconds) = (layout(Hardware::Ideal, 4, &[1]), (300.0 / factor) as u64);
        layout.prefill.0 = layout.prefill.0.faster(factor);
        layout.decode.0 = layout.decode.0.faster(factor);
        let sessions = seeded::mixed_lengths(
            37_000.0 * factor,
            Duration::from_secs(seconds),
            &mut Rng::with_seed(1),
        );
        let [at_once, scheduled] =
            both(&layout, &traffic(sessions, None, seconds), "").map(|run| run.outcome);
        assert!(1.0 - scheduled.share_on_time() < (1.0 - at_once.share_on_time()) / 2.0);
        assert!(scheduled.wait_at(0.99) < 2.0 * at_once.wait_at(0.99));
    }
}

#[test]
fn a_benchmark_of_random_prompts_loses_nothing() {
    for (clients, tokens, output, seconds) in [
        (4, 1024, 128, 30),
        (300, 1024, 16, 60),
        (64, 8192, 16, 60),
        (400, 512, 512, 30),
    ] {
        let traffic = closed_loop(clients, seconds, |number| {
            seeded::unrelated(number, tokens, output)
        });
        let [at_once, scheduled] =
            both(&layout(Hardware::H100, 2, &[1]), &traffic, "").map(|run| run.outcome);
        assert!(scheduled.turns_per_second() > 0.97 * at_once.turns_per_second());
        assert!(scheduled.mean_wait() < 1.03 * at_once.mean_wait());
    }
}

fn of_tenant<'a>(outcome: &'a Outcome, name: &'a str) -> impl Iterator<Item = &'a Served> {
    outcome
        .served
        .iter()
        .filter(move |one| one.tenant == Some(name))
}

#[test]
fn priorities_and_weights_hold_when_decode_is_short_of_sequences_or_of_kv() {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(TENANTS.as_bytes()).unwrap();
    let flags = format!("--tenants-file {}", file.path().display());
    // Each of these sessions is a client that outlasts the run.
    let client = |tenant, first: u64, output, pause| {
        let turn = |number| Turn {
            tenant: Some(tenant),
            pause,
            ..seeded::unrelated(1000 * first + number, 2048, output)
        };
        (0..300).map(turn).collect::<Vec<_>>()
    };
    let urgent = client("urgent", 0, 20, Duration::from_secs(2));
    let batch = (1..=80).map(|number| match number % 2 {
        0 => client("heavy", number, 200, Duration::ZERO),
        _ => client("light", number, 400, Duration::ZERO),
    });
    let all = traffic(
        [urgent.clone()].into_iter().chain(batch).collect(),
        Some(81),
        240,
    );
    for (max_sequences, kv_tokens) in [(16, 1_000_000), (256, 48_000)] {
        let mut layout = layout(Hardware::H100, 2, &[1]);
        (layout.decode.0.max_sequences, layout.decode.0.kv_tokens) = (max_sequences, kv_tokens);
        let alone = layout
            .replay(&traffic(vec![urgent.clone()], Some(1), 30), &flags)
            .unwrap();
        let [at_once, scheduled] = both(&layout, &all, &flags).map(|run| run.outcome);
        let slowdown = |outcome| {
            let waits: Vec<_> = of_tenant(outcome, "urgent")
                .map(|one| one.wait.as_secs_f64())
                .collect();
            waits.iter().sum::<f64>() / waits.len() as f64 / alone.outcome.mean_wait()
        };
        let [heavy, light] = ["heavy", "light"].map(|name| {
            of_tenant(&scheduled, name)
                .map(|one| one.output as f64)
                .sum::<f64>()
        });
        let figures = [slowdown(&at_once), slowdown(&scheduled), heavy / light];
        println!("{figures:.2?}");
        assert!(figures[0] > 20.0 && figures[1] < 3.0 && (2.7..3.3).contains(&figures[2]));
    }
}

#[test]
fn a_target_for_gaps_limits_decodes_batch() {
    let traffic = closed_loop(60, 400, |number| seeded::unrelated(number, 16_384, 1000));
    let [at_once, scheduled] = both(
        &layout(Hardware::H100, 8, &[1]),
        &traffic,
        "--itl-target-ms 16",
    );
    assert!(at_once.mean_gap > 0.022 && (0.014..0.018).contains(&scheduled.mean_gap));
}

#[test]
fn ranks_in_lockstep_take_quicker_steps() {
    let mut rng = Rng::with_seed(1);
    let traffic = closed_loop(48, 120, |number| {
        seeded::unrelated(
            number,
            (1000.0 * 64_f64.powf(rng.f64())) as u64,
            rng.u64(100..1000),
        )
    });
    let [at_once, scheduled] = both(&layout(Hardware::H100, 16, &[4, 4]), &traffic, "");
    assert!(scheduled.mean_gap < at_once.mean_gap);
}

#[test]
fn decode_computes_a_follow_up_turn_that_would_wait_for_prefill() {
    let [at_once, scheduled] = both(&layout(Hardware::H100, 1, &[1, 1]), &agents(14), "");
    assert!(scheduled.outcome.share_on_time() > at_once.outcome.share_on_time() + 0.05);
    assert!(scheduled.mean_gap < 1.1 * at_once.mean_gap);
}

/// Without fetching, and with it.
fn fetching(layout: &Layout, traffic: &Traffic) -> [Outcome; 2] {
    ["--no-prefix-fetch", ""].map(|flags| {
        let outcome = layout.replay(traffic, flags).unwrap().outcome;
        println!("{flags:17} {outcome}");
        assert_eq!(outcome.failed, 0);
        outcome
    })
}

#[test]
fn fetching_from_decode_halves_the_late_turns_unless_transfers_are_slow() {
    let mut layout = layout(Hardware::Ideal, 2, &[1, 1]);
    (layout.decode.0.caches_prefixes, layout.decode.0.kv_tokens) = (true, 3_000_000);
    // Prefill cannot hold all of the sessions.
    layout.prefill.0.kv_tokens = 600_000;
    let late = |outcome: &Outcome| 1.0 - outcome.share_on_time();
    for (tokens_per_second, most_late) in [(600_000.0, 0.5), (5_000.0, 1.1)] {
        for model in [&mut layout.prefill.0, &mut layout.decode.0] {
            model.transfer = 1.0 / tokens_per_second;
        }
        let [without, with] = fetching(&layout, &agents(18));
        assert!(late(&with) < most_late * late(&without));
        assert!(with.turns_per_second() > 0.97 * without.turns_per_second());
    }
}
