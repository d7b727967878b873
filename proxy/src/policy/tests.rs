use std::collections::{HashMap, HashSet};

use serde_json::json;

use super::*;
use crate::{
    body::{Api, JsonBody},
    config::Config,
    fleet::{AdminState, Cost, Fleet, Reservation},
    hash,
};

struct Rig {
    fleet: Fleet,
    router: Router,
}

/// Text of about this many tokens, which shares no block with another name's.
fn text(name: impl std::fmt::Display, tokens: usize) -> String {
    format!("{name} ")
        .chars()
        .cycle()
        .take(4 * tokens)
        .collect()
}

fn port(placement: &Placement) -> u16 {
    placement.slot.worker().spec.endpoint.port
}

fn occupy(placement: &Placement, uncached: u64) -> Reservation {
    placement.slot.reserve(Cost {
        uncached,
        context: 0,
    })
}

impl Rig {
    fn new(flags: &str, workers: u16) -> Self {
        Self {
            fleet: Fleet::example(flags, workers, 1),
            router: Router::new(&Config::for_test(flags).routing),
        }
    }

    fn place_avoiding(&self, session: Option<&str>, prompt: &str, avoid: &[WorkerId]) -> Placement {
        let body = JsonBody::scan(json!({"prompt": prompt}).to_string().into()).unwrap();
        let ask = PlacementRequest::new(
            None,
            session.map(|name| hash::of(name.as_bytes())),
            body.prompt(Api::Completions),
        );
        self.router
            .place(&self.fleet.snapshot().all_models.standalone, &ask, avoid)
            .unwrap()
    }

    fn prompt(&self, prompt: &str) -> Placement {
        self.place_avoiding(None, prompt, &[])
    }

    fn session(&self, name: impl ToString) -> Placement {
        self.place_avoiding(Some(&name.to_string()), "", &[])
    }
}

const POLICIES: [&str; 8] = [
    "cache_aware",
    "least_loaded",
    "round_robin",
    "random",
    "power_of_two",
    "consistent_hash",
    "rendezvous_hash",
    "sticky_least_loaded",
];

#[test]
fn every_policy_spreads_unrelated_requests_and_keeps_off_a_failed_worker_if_it_can() {
    fastrand::seed(1);
    for policy in POLICIES {
        let rig = Rig::new(&format!("--policy {policy}"), 4);
        let mut counts = HashMap::<_, u32>::new();
        for index in 0..2000 {
            *counts
                .entry(port(&rig.place_avoiding(
                    Some(&index.to_string()),
                    &text(index, 100),
                    &[],
                )))
                .or_default() += 1;
        }
        assert!(
            counts.len() == 4 && counts.values().all(|count| (380..620).contains(count)),
            "{policy}: {counts:?}"
        );

        let ids: Vec<_> = rig
            .fleet
            .snapshot()
            .members()
            .iter()
            .map(|member| member.worker.id)
            .collect();
        for index in 0..20 {
            let place =
                |avoid| rig.place_avoiding(Some(&index.to_string()), &text(index, 100), avoid);
            assert_eq!(place(&ids[1..]).slot.worker().id, ids[0], "{policy}");
            assert!(ids.contains(&place(&ids).slot.worker().id));
        }
    }
}

#[test]
fn load_is_work_and_not_a_count() {
    for policy in ["least_loaded", "power_of_two", "cache_aware"] {
        let rig = Rig::new(&format!("--policy {policy}"), 2);
        let long = rig.prompt(&text("long", 100));
        let mut open = vec![occupy(&long, 100_000)];
        for index in 0..20 {
            let short = rig.prompt(&text(index, 100));
            assert_ne!(port(&short), port(&long), "{policy}");
            open.push(occupy(&short, 100));
        }
    }
}

#[test]
fn a_hash_moves_only_the_keys_of_a_worker_that_leaves_and_overflows_when_one_key_is_hot() {
    for policy in ["consistent_hash", "rendezvous_hash"] {
        let rig = Rig::new(&format!("--policy {policy}"), 5);
        let homes = || {
            (0..500)
                .map(|key| port(&rig.session(key)))
                .collect::<Vec<_>>()
        };
        let before = homes();
        rig.fleet
            .set_admin_state("10.0.0.1:8002", AdminState::Drained)
            .unwrap();
        assert!(
            before
                .iter()
                .zip(homes())
                .all(|(&old, new)| (old == new) == (old != 8002)),
            "{policy}"
        );

        let placed = (0..40)
            .map(|_| rig.session("hot"))
            .map(|placement| (occupy(&placement, 1000), placement));
        let placed: Vec<_> = placed.collect();
        let at_home = placed
            .iter()
            .filter(|(_, placement)| placement.reason == Reason::Hash)
            .count();
        assert!(
            placed[..4]
                .iter()
                .all(|(_, placement)| port(placement) == port(&placed[0].1))
        );
        assert_eq!(at_home, 13, "{policy}");
    }
}

#[test]
fn a_session_keeps_its_slot_until_it_is_finished_or_idle() {
    let rig = Rig::new("--policy sticky_least_loaded", 3);
    let homes = ["a", "b", "c"].map(|name| port(&rig.session(name)));
    assert_eq!(HashSet::from(homes).len(), 3);
    let again = rig.session("b");
    let _busy = occupy(&again, 1_000_000);
    assert_eq!(
        (port(&rig.session("b")), again.reason),
        (homes[1], Reason::Session)
    );
    rig.router.finish_session("b");
    assert_eq!(port(&rig.session("d")), homes[1]);

    let rig = Rig {
        router: Router {
            sessions: Sessions::new(std::time::Duration::ZERO),
            ..rig.router
        },
        ..rig
    };
    assert_eq!(
        [rig.session("a").reason, rig.session("a").reason],
        [Reason::NewSession; 2]
    );
}

#[test]
fn a_hot_prefix_spills_just_when_waiting_costs_more_than_recomputing() {
    let rig = Rig::new("", 3);
    let prompt = |index| text("system", 4096) + &text(index, 128);
    let home = rig.prompt(&prompt(0));
    let _queue = occupy(&home, 3800);
    let patient = rig.prompt(&prompt(1));
    assert_eq!(
        (port(&patient), patient.reason),
        (port(&home), Reason::CachedPrefix)
    );
    assert!(
        (3970..=4096).contains(&patient.cached),
        "{}",
        patient.cached
    );

    let _more = occupy(&home, 400);
    let spilled = rig.prompt(&prompt(2));
    assert_eq!(
        (
            port(&spilled) != port(&home),
            spilled.reason,
            spilled.cached
        ),
        (true, Reason::Spill, 0)
    );
    let follower = rig.prompt(&prompt(3));
    assert_eq!(
        (port(&follower), follower.reason),
        (port(&spilled), Reason::CachedPrefix)
    );
}

#[test]
fn a_prefix_on_more_slots_than_a_bucket_lists_still_hits_on_all_of_them() {
    let rig = Rig::new("", 64);
    let prompt = |index| text("system", 2048) + &text(index, 128);
    let fill = |round: usize| -> Vec<_> {
        let placed = (0..64).map(|index| rig.prompt(&prompt(64 * round + index)));
        placed
            .map(|placement| (occupy(&placement, 10_000), placement))
            .collect()
    };
    drop(fill(0));
    let placed = fill(1);
    assert_eq!(
        placed
            .iter()
            .map(|(_, placement)| port(placement))
            .collect::<HashSet<_>>()
            .len(),
        64
    );
    assert!(placed.iter().all(|(_, placement)| placement.cached > 1900));

    // The latest holders have a short queue, and should not be waited for.
    drop(placed);
    let mut open = Vec::new();
    for index in 1000..1064 {
        let placement = rig.prompt(&prompt(index));
        assert_eq!(placement.slot.load.work(), 0);
        open.push(occupy(&placement, 128));
    }
}

#[test]
fn separate_daemons_agree_on_an_unseen_prefix() {
    let (one, another) = (Rig::new("", 8), Rig::new("", 8));
    for index in 0..50 {
        let first_turn = text(index, 200);
        let second_turn = first_turn.clone() + &text("more", 200);
        assert_eq!(
            port(&one.prompt(&first_turn)),
            port(&another.prompt(&second_turn))
        );
    }
}

#[test]
fn vllm_routers_thresholds_keep_their_sense() {
    let reason = |flags, legs| {
        let rig = Rig::new(flags, 2);
        let home = rig.prompt(&(text("shared", 4000) + &text("a", 6000)));
        let _open: Vec<_> = (0..legs).map(|_| occupy(&home, 0)).collect();
        rig.prompt(&(text("shared", 4000) + &text("b", 6000)))
            .reason
    };
    assert_eq!(reason("--cache-threshold 0.3", 10), Reason::CachedPrefix);
    assert_eq!(reason("--cache-threshold 0.5", 10), Reason::NewPrefix);
    assert_eq!(
        reason("--balance-abs-threshold 10", 10),
        Reason::CachedPrefix
    );
    assert_eq!(reason("--balance-abs-threshold 9", 10), Reason::Imbalance);
}

#[test]
fn a_prefix_is_forgotten_when_a_cache_or_the_index_has_turned_over() {
    let survives = |flags, others| {
        let rig = Rig::new(flags, 1);
        rig.prompt(&text("first", 1000));
        (0..others).for_each(|index| drop(rig.prompt(&text(index, 1000))));
        rig.prompt(&text("first", 1000)).cached > 0
    };
    assert!(survives("--max-tree-size 40000", 9));
    assert!(!survives("--max-tree-size 40000", 11));
    assert!(survives("--prefix-index-bytes 4096", 10));
    assert!(!survives("--prefix-index-bytes 4096", 200));
}

#[test]
fn a_long_match_that_has_expired_does_not_hide_a_short_one_that_is_in_use() {
    let rig = Rig::new("--max-tree-size 40000", 1);
    let prompt = |index| text("system", 2000) + &text(index, 1000);
    (0..12).for_each(|index| drop(rig.prompt(&prompt(index))));
    let cached = rig.prompt(&prompt(0)).cached;
    assert!((1900..=2000).contains(&cached), "{cached}");
}

#[test]
fn text_before_an_image_is_worth_its_tokens() {
    let rig = Rig::new("", 1);
    let prompt = |image: &str| text("system", 2000) + &image.repeat(100_000);
    rig.prompt(&prompt("iVBORw0KGgo+"));
    let cached = rig.prompt(&prompt("R0lGODlhAQAB")).cached;
    assert!((1900..=2000).contains(&cached), "{cached}");
}

#[test]
fn a_worker_that_joins_a_busy_fleet_is_not_flooded() {
    let share = |flags: &str| {
        let rig = Rig::new(flags, 3);
        let place = || {
            (0..120)
                .map(|_| rig.prompt(""))
                .map(|placement| (occupy(&placement, 1000), port(&placement)))
        };
        let _busy: Vec<_> = place().collect();
        rig.fleet.add_example("10.0.0.1:8003", 1);
        place()
            .collect::<Vec<_>>()
            .iter()
            .take(40)
            .filter(|(_, port)| *port == 8003)
            .count()
    };
    for policy in ["least_loaded", "cache_aware --balance-abs-threshold 10"] {
        let shares =
            [0, 100_000].map(|secs| share(&format!("--policy {policy} --warm-up-secs {secs}")));
        assert_eq!(shares, [40, 10], "{policy}");
    }
}
