//! Checks what the policies make of a rank's events, against a small model of vLLM's cache.

use std::{cell::Cell, sync::Arc, time::Duration};

use proptest::prelude::*;
use serde_json::{Value, json};

use super::rank::Rank;
use crate::{
    config::Config,
    fleet::{Fleet, Slot, WorkerSpec, health::verdicts},
    role::Role,
    routing::{Placement, Router, Tag, request::with_request},
    util::hash,
};

/// The model's tokens are of three bytes, so the proxy's estimate of four is well off.
const BLOCK_BYTES: usize = 96;
const BLOCK_TOKENS: u64 = 32;

struct Case {
    fleet: Fleet,
    slot: Slot,
    router: Router,
    free_bytes: Cell<usize>,
}

impl Case {
    fn new() -> Self {
        let config = Arc::new(Config::for_test(""));
        let fleet = Fleet::new(config.clone(), None);
        let mut spec = WorkerSpec::for_test("p:80", 1, 1, 0);
        spec.role = Role::Prefill;
        fleet
            .registry
            .register(spec, Duration::from_secs(60))
            .unwrap();
        let worker = fleet.published().views()[0].worker.clone();
        verdicts::probed(&fleet, &worker, Ok(()));
        worker.loads[0].cache.set_has_events(true);
        Self {
            slot: Slot::new(&fleet.published().views()[0], 0),
            fleet,
            router: Router::new(&config.routing),
            free_bytes: Cell::new(1 << 20),
        }
    }

    fn rank(&self) -> Rank<'_> {
        Rank::new(&self.slot.load.cache, &self.router.index, &self.free_bytes)
    }

    fn place(&self, prompt: &str) -> Placement {
        let snapshot = self.fleet.published();
        let set = &snapshot.eligible_for(None).serving;
        with_request(None, prompt, |request| self.router.place(set, request, &[])).unwrap()
    }

    /// Places the prompt and takes it back.
    fn expect(&self, prompt: &str) -> Placement {
        let placement = self.place(prompt);
        self.router.retract(&placement);
        placement
    }

    fn predict(&self, prompt: &str) -> u64 {
        self.expect(prompt).predicted_hits
    }
}

fn text(seed: u64, blocks: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..blocks * BLOCK_BYTES).map(|_| rng.lowercase()).collect()
}

fn hashes(prompt: &str) -> Vec<u64> {
    let ends = (1..=prompt.len() / BLOCK_BYTES).map(|blocks| blocks * BLOCK_BYTES);
    ends.map(|end| hash::of(&prompt.as_bytes()[..end]))
        .collect()
}

fn stored(prompt: &str, blocks: std::ops::Range<usize>) -> Value {
    let hashes = hashes(prompt);
    json!({
        "type": "BlockStored", "parent_block_hash": blocks.start.checked_sub(1).map(|at| hashes[at]),
        "block_hashes": hashes[blocks], "token_ids": [1, 2], "block_size": BLOCK_TOKENS, "medium": "GPU",
        "group_idx": 0, "session_id": with_request(None, prompt, Tag::of).to_string(),
    })
}

/// From the end, as vLLM evicts.
fn removed(prompt: &str, blocks: std::ops::Range<usize>) -> Value {
    let hashes: Vec<_> = hashes(prompt).drain(blocks).rev().collect();
    json!({"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU", "group_idx": 0})
}

fn with(mut event: Value, key: &str, value: impl Into<Value>) -> Value {
    event[key] = value.into();
    event
}

fn payload(events: &[Value]) -> Vec<u8> {
    rmp_serde::to_vec(&json!([1.5, events, 0])).unwrap()
}

fn send(rank: &mut Rank<'_>, events: &[Value]) {
    rank.apply(&payload(events)).unwrap();
}

#[test]
fn a_follow_up_finds_exactly_the_blocks_that_are_left() {
    let (case, first) = (Case::new(), text(1, 40));
    let follow_up = first.clone() + &text(2, 10);
    let mut rank = case.rank();
    send(&mut rank, &[stored(&first, 0..15), stored(&first, 15..40)]);
    for left in (0..=40).rev() {
        assert_eq!(case.predict(&follow_up), left as u64 * BLOCK_TOKENS);
        send(&mut rank, &[removed(&first, left.max(1) - 1..left)]);
    }
    assert_eq!(case.free_bytes.get(), 1 << 20);
}

#[test]
fn what_is_left_of_one_conversation_does_not_count_for_another() {
    let (case, system) = (Case::new(), text(1, 13));
    let [first, second, third] = [2, 3, 4].map(|seed| system.clone() + &text(seed, 9));
    let mut rank = case.rank();
    send(
        &mut rank,
        &[
            stored(&first, 0..22),
            stored(&second, 13..22),
            removed(&second, 14..22),
        ],
    );
    send(&mut rank, &[stored(&(second + &text(5, 8)), 14..30)]);
    assert_eq!(case.predict(&third), 13 * BLOCK_TOKENS);
}

#[test]
fn two_prompts_that_part_show_the_boundary_and_it_outlives_them() {
    let (case, system) = (Case::new(), text(1, 13));
    let [first, second, third] = [2, 3, 4].map(|seed| system.clone() + &text(seed, 9));
    let mut rank = case.rank();
    send(
        &mut rank,
        &[
            stored(&first, 0..22),
            stored(&second, 13..17),
            stored(&second, 17..22),
        ],
    );
    assert_eq!(case.predict(&third), 13 * BLOCK_TOKENS);
    assert_eq!(case.predict(&second), 22 * BLOCK_TOKENS);
    send(
        &mut rank,
        &[removed(&first, 13..22), removed(&second, 13..22)],
    );
    for prompt in [first, second, third] {
        assert_eq!(case.predict(&prompt), 13 * BLOCK_TOKENS);
    }
}

#[test]
fn a_block_is_gone_with_its_last_copy_and_an_offloaded_one_is_worth_less() {
    let (case, prompt) = (Case::new(), text(1, 40));
    let mut rank = case.rank();
    let (store, remove) = (stored(&prompt, 0..40), removed(&prompt, 0..40));
    send(&mut rank, &[store.clone(), store.clone(), remove.clone()]);
    let on_gpu = case.expect(&prompt).cached;
    assert!(on_gpu > 800);
    send(
        &mut rank,
        &["CPU", "STORAGE"].map(|medium| with(store.clone(), "medium", medium)),
    );
    for (medium, share) in [("GPU", 0.8), ("CPU", 0.3), ("STORAGE", 0.0)] {
        send(&mut rank, &[with(remove.clone(), "medium", medium)]);
        assert_eq!(case.expect(&prompt).cached, (on_gpu as f64 * share) as u64);
    }
}

#[test]
fn a_partial_block_and_a_parent_that_was_never_stored_leave_nothing_behind() {
    let (case, prompt, other) = (Case::new(), text(1, 40), text(2, 40));
    let mut rank = case.rank();
    let partial = with(stored(&prompt, 39..40), "block_size", BLOCK_TOKENS / 4);
    send(
        &mut rank,
        &[stored(&prompt, 0..38), partial, stored(&other, 30..40)],
    );
    assert_eq!(case.predict(&prompt), 38 * BLOCK_TOKENS);
    assert!(case.predict(&other) > 0);
    send(
        &mut rank,
        &[removed(&prompt, 0..38), removed(&other, 30..40)],
    );
    assert_eq!([&prompt, &other].map(|prompt| case.predict(prompt)), [0, 0]);
    // Memory is counted before a message's changes are published.
    send(&mut rank, &[]);
    assert_eq!(case.free_bytes.get(), 1 << 20);
}

#[test]
fn other_groups_of_a_hybrid_model_change_nothing_and_a_clear_removes_all() {
    let (case, prompt) = (Case::new(), text(1, 40));
    let mut rank = case.rank();
    let window = with(
        stored(&prompt, 30..40),
        "kv_cache_spec_kind",
        "sliding_window",
    );
    let full = with(stored(&prompt, 0..40), "group_idx", 1);
    send(&mut rank, &[window, full, removed(&prompt, 0..40)]);
    assert_eq!(case.predict(&prompt), 40 * BLOCK_TOKENS);
    send(&mut rank, &[json!({"type": "AllBlocksCleared"})]);
    assert_eq!(case.predict(&prompt), 0);
}

#[test]
fn the_estimate_covers_what_events_cannot_have_reported() {
    let (case, [early, reported, late]) = (Case::new(), [1, 2, 3].map(|seed| text(seed, 40)));
    let mut rank = case.rank();
    case.place(&early);
    case.place(&reported);
    // Events without tags, as from an old release, replace nothing.
    send(
        &mut rank,
        &[with(stored(&reported, 0..40), "session_id", "alice")],
    );
    assert!(case.expect(&reported).cached > 0);

    rank.start_again();
    send(
        &mut rank,
        &[stored(&reported, 0..40), removed(&reported, 0..40)],
    );
    case.place(&late);
    let found = [&early, &reported, &late].map(|prompt| case.expect(prompt).cached > 0);
    assert_eq!(found, [true, false, true]);
}

#[test]
fn a_rank_that_outgrows_the_memory_fails_and_gives_it_back() {
    let (case, prompt) = (Case::new(), text(1, 400));
    case.free_bytes.set(5_000);
    let error = case
        .rank()
        .apply(&payload(&[stored(&prompt, 0..400)]))
        .unwrap_err();
    assert!(error.to_string().contains("--kv-events-bytes"));
    assert_eq!((case.free_bytes.get(), case.predict(&prompt)), (5_000, 0));
}

#[test]
fn the_default_budget_holds_256_ranks_of_a_million_tokens_and_counts_what_they_take() {
    const PROMPTS: u64 = 125;
    const BLOCKS: u64 = 500;
    let case = Case::new();
    let budget = Config::for_test("").routing.kv_events.kv_events_bytes;
    case.free_bytes.set(budget);
    let blocks = |prompt: u64| prompt * BLOCKS..(prompt + 1) * BLOCKS;
    // Each prompt has 8,000 tokens, and the cache turns over three times.
    let messages = Vec::from_iter((0..4 * PROMPTS).map(|prompt| {
        let evicted = prompt.checked_sub(PROMPTS).map_or(0..0, blocks).rev();
        let tag = with_request(None, &text(prompt, 32_000 / BLOCK_BYTES), Tag::of);
        payload(&[
            json!({"type": "BlockRemoved", "block_hashes": Value::from_iter(evicted)}),
            json!({"type": "BlockStored", "block_hashes": Value::from_iter(blocks(prompt)),
                   "block_size": 16, "session_id": tag.to_string()}),
        ])
    }));

    let mut rank = case.rank();
    let apply = || {
        messages
            .iter()
            .for_each(|message| rank.apply(message).unwrap())
    };
    let taken = allocation_counter::measure(apply).bytes_current as usize;
    let counted = budget - case.free_bytes.get();
    println!("{taken} bytes taken, {counted} counted");
    assert!(taken.abs_diff(counted) < counted / 5, "{taken} {counted}");
    assert!(256 * counted <= budget, "{counted}");
}

fn any_event() -> impl Strategy<Value = Value> {
    let hashes = prop::collection::vec(0..8u64, 0..5);
    let tag = "pdp1-(0|9|ffffffff)(-[0-5]\\.[0-9]){0,4}";
    let kind = prop::sample::select(&["BlockStored", "BlockStored", "BlockRemoved"][..]);
    let medium = prop::sample::select(&["GPU", "GPU", "CPU"][..]);
    let size = prop::sample::select(&[0, 1, u32::MAX][..]);
    (kind, hashes, prop::option::of(0..8u64), size, medium, tag).prop_map(
        |(kind, hashes, parent, size, medium, tag)| {
            json!({"type": kind, "block_hashes": hashes, "parent_block_hash": parent,
                   "block_size": size, "medium": medium, "session_id": tag})
        },
    )
}

proptest! {
    #![proptest_config(crate::util::testing::seeded(256))]

    #[test]
    fn no_events_panic_or_leave_anything_once_their_blocks_are_removed(
        events in prop::collection::vec(any_event(), 0..30),
        damage in any::<(prop::sample::Index, u8)>(),
    ) {
        let case = Case::new();
        let mut rank = case.rank();
        send(&mut rank, &events);
        let all = json!({"type": "BlockRemoved", "block_hashes": (0..8).cycle().take(8 * 160).collect::<Value>()});
        send(&mut rank, &[all.clone(), with(all, "medium", "CPU")]);
        prop_assert_eq!(case.free_bytes.get(), 1 << 20);
        prop_assert_ne!(case.slot.load.cache.read_reported(|left| left.prefixes.is_empty()), Some(false));

        let mut damaged = payload(&events);
        *damage.0.get_mut(&mut damaged) = damage.1;
        let _ = rank.apply(&damaged);
    }
}
