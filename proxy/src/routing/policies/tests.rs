//! Tests the policies on fleets with no servers behind them.

use std::collections::{HashMap, HashSet};

use crate::{
    config::Config,
    fleet::{AdminState, Cost, Fleet, Reservation, WorkerId},
    role::Role,
    routing::{Placement, Reason, Router, request::with_request},
    util::hash,
};

struct Fixture {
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
        ..Cost::default()
    })
}

impl Fixture {
    fn new(flags: &str, workers: u16) -> Self {
        Self {
            fleet: Fleet::example(flags, workers, 1),
            router: Router::new(&Config::for_test(flags).routing),
        }
    }

    fn place_avoiding(&self, session: Option<&str>, prompt: &str, avoid: &[WorkerId]) -> Placement {
        let session = session.map(|name| hash::of(name.as_bytes()));
        let slots = &self.fleet.published().all_models.standalone;
        with_request(session, prompt, |request| {
            self.router.place(slots, request, avoid).unwrap()
        })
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
        let fixture = Fixture::new(&format!("--policy {policy}"), 4);
        let place = |index: usize, avoid: &[WorkerId]| {
            fixture.place_avoiding(Some(&index.to_string()), &text(index, 100), avoid)
        };
        let mut counts = HashMap::<_, u32>::new();
        for index in 0..2000 {
            *counts.entry(port(&place(index, &[]))).or_default() += 1;
        }
        assert!(
            counts.len() == 4 && counts.values().all(|count| (380..620).contains(count)),
            "{policy}: {counts:?}"
        );

        let snapshot = fixture.fleet.published();
        let ids: Vec<_> = snapshot.views().iter().map(|view| view.worker.id).collect();
        for index in 0..20 {
            assert_eq!(place(index, &ids[1..]).slot.worker().id, ids[0], "{policy}");
            assert!(ids.contains(&place(index, &ids).slot.worker().id));
        }
    }
}

#[test]
fn load_is_work_and_not_a_count() {
    for policy in ["least_loaded", "power_of_two", "cache_aware"] {
        let fixture = Fixture::new(&format!("--policy {policy}"), 2);
        let long = fixture.prompt(&text("long", 100));
        let mut open = vec![occupy(&long, 100_000)];
        for index in 0..20 {
            let short = fixture.prompt(&text(index, 100));
            assert_ne!(port(&short), port(&long), "{policy}");
            open.push(occupy(&short, 100));
        }
    }
}

#[test]
fn a_hash_moves_only_the_keys_of_a_worker_that_leaves_and_overflows_when_one_key_is_hot() {
    for policy in ["consistent_hash", "rendezvous_hash"] {
        let fixture = Fixture::new(&format!("--policy {policy}"), 5);
        let homes = || {
            (0..500)
                .map(|key| port(&fixture.session(key)))
                .collect::<Vec<_>>()
        };
        let before = homes();
        fixture
            .fleet
            .registry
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
            .map(|_| fixture.session("hot"))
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
    let fixture = Fixture::new("--policy sticky_least_loaded", 3);
    let homes = ["a", "b", "c"].map(|name| port(&fixture.session(name)));
    assert_eq!(HashSet::from(homes).len(), 3);
    let again = fixture.session("b");
    let _busy = occupy(&again, 1_000_000);
    assert_eq!(
        (port(&fixture.session("b")), again.reason),
        (homes[1], Reason::Session)
    );
    fixture.router.finish_session("b");
    assert_eq!(port(&fixture.session("d")), homes[1]);

    let mut flags = Config::for_test("--policy sticky_least_loaded").routing;
    flags.session_idle = std::time::Duration::ZERO;
    let fixture = Fixture {
        router: Router::new(&flags),
        ..fixture
    };
    assert_eq!(
        [fixture.session("a").reason, fixture.session("a").reason],
        [Reason::NewSession; 2]
    );
}

#[test]
fn a_hot_prefix_spills_just_when_waiting_costs_more_than_recomputing() {
    let fixture = Fixture::new("", 3);
    let prompt = |index| text("system", 4096) + &text(index, 128);
    let home = fixture.prompt(&prompt(0));
    let _queue = occupy(&home, 3800);
    let patient = fixture.prompt(&prompt(1));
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
    let spilled = fixture.prompt(&prompt(2));
    assert_ne!(port(&spilled), port(&home));
    assert_eq!((spilled.reason, spilled.cached), (Reason::Spill, 0));
    let follower = fixture.prompt(&prompt(3));
    assert_eq!(
        (port(&follower), follower.reason),
        (port(&spilled), Reason::CachedPrefix)
    );
}

#[test]
fn a_prefix_on_more_slots_than_a_bucket_lists_still_hits_on_all_of_them() {
    let fixture = Fixture::new("", 64);
    let prompt = |index| text("system", 2048) + &text(index, 128);
    let fill = |round: usize| -> Vec<_> {
        let placed = (0..64).map(|index| fixture.prompt(&prompt(64 * round + index)));
        placed
            .map(|placement| (occupy(&placement, 10_000), placement))
            .collect()
    };
    drop(fill(0));
    let placed = fill(1);
    let ports: HashSet<_> = placed.iter().map(|(_, placed)| port(placed)).collect();
    assert_eq!(ports.len(), 64);
    assert!(placed.iter().all(|(_, placement)| placement.cached > 1900));

    // The latest holders have a short queue, and should not be waited for.
    drop(placed);
    let mut open = Vec::new();
    for index in 1000..1064 {
        let placement = fixture.prompt(&prompt(index));
        assert_eq!(placement.slot.load.work(), 0);
        open.push(occupy(&placement, 128));
    }
}

#[test]
fn separate_daemons_agree_on_an_unseen_prefix() {
    let (one, another) = (Fixture::new("", 8), Fixture::new("", 8));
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
        let fixture = Fixture::new(flags, 2);
        let home = fixture.prompt(&(text("shared", 4000) + &text("a", 6000)));
        let _open: Vec<_> = (0..legs).map(|_| occupy(&home, 0)).collect();
        fixture
            .prompt(&(text("shared", 4000) + &text("b", 6000)))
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
        let fixture = Fixture::new(flags, 1);
        fixture.prompt(&text("first", 1000));
        (0..others).for_each(|index| drop(fixture.prompt(&text(index, 1000))));
        fixture.prompt(&text("first", 1000)).cached > 0
    };
    assert!(survives("--max-tree-size 40000", 9));
    assert!(!survives("--max-tree-size 40000", 11));
    assert!(survives("--prefix-index-bytes 4096", 10));
    assert!(!survives("--prefix-index-bytes 4096", 200));
}

#[test]
fn a_long_match_that_has_expired_does_not_hide_a_short_one_that_is_in_use() {
    let fixture = one_small_cache();
    let prompt = |index| text("system", 2000) + &text(index, 1000);
    (0..12).for_each(|index| drop(fixture.prompt(&prompt(index))));
    assert_only_system_text_is_cached(&fixture, &prompt(0));
}

/// A worker whose cache holds 10,000 tokens.
fn one_small_cache() -> Fixture {
    Fixture::new("--max-tree-size 40000", 1)
}

/// The system text that these prompts share is 2,000 tokens long.
fn with_system_text(name: &str, tokens: usize) -> String {
    text("system", 2000) + &text(name, tokens)
}

#[track_caller]
fn assert_only_system_text_is_cached(fixture: &Fixture, prompt: &str) {
    let cached = fixture.prompt(prompt).cached;
    assert!((1900..=2000).contains(&cached), "{cached}");
}

#[test]
fn a_retracted_prompt_keeps_shared_prefixes_evicts_nothing_and_leaves_no_block_of_its_own() {
    for tokens in [100, 3000, 50_000] {
        let (fixture, refused) = (one_small_cache(), with_system_text("refused", tokens));
        fixture.prompt(&text("unrelated", 1000));
        fixture.prompt(&with_system_text("served", 100));
        for _ in 0..5 {
            fixture.router.retract(&fixture.prompt(&refused));
        }
        assert!(fixture.prompt(&text("unrelated", 1000)).cached > 900);
        assert_only_system_text_is_cached(&fixture, &refused);
    }
}

#[test]
fn a_late_retraction_keeps_what_was_placed_in_between() {
    // The shortest of these leaves the clock within one tick, so both prompts get the same stamp.
    for tokens in [1, 1000] {
        let (fixture, refused) = (one_small_cache(), with_system_text("refused", 5000));
        let placement = fixture.prompt(&refused);
        fixture.prompt(&with_system_text("served", tokens));
        fixture.prompt(&text("unrelated", 1000));
        fixture.router.retract(&placement);
        assert!(fixture.prompt(&text("unrelated", 1000)).cached > 900);
        assert_only_system_text_is_cached(&fixture, &refused);
    }
}

#[test]
fn overlapping_prompts_can_be_retracted_in_either_order() {
    for order in [[0, 1], [1, 0]] {
        for second in ["first", "second"] {
            let fixture = one_small_cache();
            fixture.prompt(&with_system_text("served", 100));
            let prompts = ["first", second].map(|name| with_system_text(name, 50_000));
            let placements = prompts.each_ref().map(|prompt| fixture.prompt(prompt));
            for index in order {
                fixture.router.retract(&placements[index]);
            }
            assert_only_system_text_is_cached(&fixture, &prompts[1]);
        }
    }
}

#[test]
fn a_retracted_prompt_neither_revives_a_prefix_nor_prolongs_its_life() {
    for (before, after) in [(11, 0), (6, 5)] {
        let fixture = one_small_cache();
        let fill = |name, count| {
            (0..count).for_each(|index| drop(fixture.prompt(&text(format!("{name}{index}"), 1000))))
        };
        fixture.prompt(&with_system_text("served", 100));
        fill("before", before);
        fixture
            .router
            .retract(&fixture.prompt(&with_system_text("refused", 3000)));
        fill("after", after);
        assert_eq!(fixture.prompt(&with_system_text("next", 100)).cached, 0);
    }
}

#[test]
fn text_before_an_image_is_worth_its_tokens() {
    let fixture = Fixture::new("", 1);
    let prompt = |image: &str| text("system", 2000) + &image.repeat(100_000);
    fixture.prompt(&prompt("iVBORw0KGgo+"));
    assert_only_system_text_is_cached(&fixture, &prompt("R0lGODlhAQAB"));
}

#[test]
fn a_worker_that_joins_a_busy_fleet_is_not_flooded() {
    let share = |flags: &str| {
        let fixture = Fixture::new(flags, 3);
        let place = || {
            (0..120)
                .map(|_| fixture.prompt(""))
                .map(|placement| (occupy(&placement, 1000), port(&placement)))
        };
        let _busy: Vec<_> = place().collect();
        fixture.fleet.add_example(Role::Regular, "10.0.0.1:8003", 1);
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

/// More workers than are compared whole.
const LARGE: u16 = 600;

#[test]
fn a_large_fleet_keeps_each_prompt_on_its_slot_even_after_a_flush() {
    let fixture = Fixture::new("--policy cache_aware", LARGE);
    for round in 0..2 {
        for index in 0..200 {
            let first = fixture.prompt(&text(index, 1000));
            assert_eq!(first.reason, Reason::NewPrefix, "{round}");
            let next = fixture.prompt(&(text(index, 1000) + &text("more", 500)));
            assert_eq!(next.reason, Reason::CachedPrefix);
            assert_eq!(port(&next), port(&first));
        }
        for view in fixture.fleet.published().views() {
            fixture.router.forget_prefixes(&view.worker);
        }
    }
}

#[test]
fn separate_daemons_of_a_large_fleet_choose_the_same_slot_for_a_new_prompt() {
    let daemons = [(); 2].map(|()| Fixture::new("--policy cache_aware", LARGE));
    for index in 0..100 {
        let [one, other] = daemons
            .each_ref()
            .map(|daemon| port(&daemon.prompt(&text(index, 500))));
        assert_eq!(one, other);
    }
}

#[test]
fn a_sample_spreads_load_over_a_large_fleet_almost_evenly() {
    fastrand::seed(1);
    for (policy, are_equal) in [
        ("least_loaded", true),
        ("cache_aware", false),
        ("cache_aware", true),
    ] {
        let fixture = Fixture::new(&format!("--policy {policy}"), LARGE);
        let prompts = (0..10 * LARGE).map(|index| text(if are_equal { 0 } else { index }, 100));
        let _legs: Vec<_> = prompts
            .map(|prompt| occupy(&fixture.prompt(&prompt), 1000))
            .collect();
        let snapshot = fixture.fleet.published();
        let slots = snapshot.all_models.standalone.slots.iter();
        let most = slots.map(|slot| slot.load.legs()).max().unwrap();
        assert!(most <= 12, "{policy}, {are_equal}: {most}");
    }
}
