//! Tests routers that pass what they know to peers and successors, with the delivery under the
//! test's control.

use tokio::sync::mpsc;

use super::{PeerChanges, Placement, Router, RoutingChange, request::with_request};
use crate::{
    config::Config,
    fleet::{Fleet, SlotsByHash, WorkerId},
};

const STICKY: &str = "--policy sticky_least_loaded";
/// The hashes of one slot, and of the prefixes of 110 times "word ".
const SLOT: u64 = 0xa4af25c3fa72e869;
const PREFIXES: [u64; 2] = [0x8e6d3b05abf17919, 0x57fcd32a19938acb];

struct Daemon {
    fleet: Fleet,
    router: Router,
    sent: mpsc::Receiver<RoutingChange>,
    received: PeerChanges,
}

impl Daemon {
    fn new(flags: &str) -> Self {
        let router = Router::new(&Config::for_test(flags).routing);
        Self {
            fleet: Fleet::example(flags, 4, 1),
            sent: router.subscribe(),
            router,
            received: PeerChanges::new(),
        }
    }

    fn place(&self, session: u64, prompt: &str, avoid: &[WorkerId]) -> Placement {
        let slots = &self.fleet.published().all_models.standalone;
        with_request(Some(session), prompt, |request| {
            self.router.place(slots, request, avoid).unwrap()
        })
    }

    fn slot_of(&self, session: u64) -> u64 {
        self.place(session, "", &[]).slot.load.hash
    }

    fn take_sent(&mut self) -> Vec<RoutingChange> {
        std::iter::from_fn(|| self.sent.try_recv().ok()).collect()
    }

    fn receive(&mut self, changes: Vec<RoutingChange>) {
        let slots = SlotsByHash::of(&self.fleet);
        for change in changes {
            self.received.apply(change, &self.router, &slots);
        }
    }

    fn clocks(&self) -> Vec<u64> {
        let slots = &self.fleet.published().all_models.standalone.slots;
        slots.iter().map(|slot| slot.load.cache.clock()).collect()
    }
}

#[test]
fn a_peers_placement_ages_a_cache_and_is_retracted_as_our_own_would_be() {
    let (mut a, mut b) = (Daemon::new(""), Daemon::new(""));
    let (opening, longer) = ("word ".repeat(1000), "word ".repeat(1500));
    a.place(0, &opening, &[]);
    let refused = a.place(0, &longer, &[]);
    b.receive(a.take_sent());
    assert_eq!(b.clocks(), a.clocks());
    a.router.retract(&refused);
    b.receive(a.take_sent());
    assert_eq!(b.clocks(), a.clocks());
    assert_eq!(b.place(0, &longer, &[]).cached, refused.cached);
    assert!(refused.cached > 0);
}

#[test]
fn daemons_that_give_a_new_session_different_slots_at_once_agree_afterwards() {
    let (mut a, mut b) = (Daemon::new(STICKY), Daemon::new(STICKY));
    for session in 0..20 {
        let first = a.slot_of(session);
        let taken = SlotsByHash::of(&b.fleet).get(first).unwrap().worker().id;
        assert_ne!(b.place(session, "", &[taken]).slot.load.hash, first);
        let (from_a, from_b) = (a.take_sent(), b.take_sent());
        a.receive(from_b);
        b.receive(from_a);
        assert_eq!(a.slot_of(session), b.slot_of(session));
    }
}

#[test]
fn a_move_outranks_the_old_slot_and_a_daemon_that_missed_it_is_corrected() {
    let (mut a, mut b) = (Daemon::new(STICKY), Daemon::new(STICKY));
    for session in 0..20 {
        let failed = a.place(session, "", &[]).slot.worker().id;
        b.receive(a.take_sent());
        let moved = a.place(session, "", &[failed]).slot.load.hash;
        a.take_sent();
        assert_ne!(b.slot_of(session), moved);
        a.receive(b.take_sent());
        b.receive(a.take_sent());
        assert_eq!([a.slot_of(session), b.slot_of(session)], [moved; 2]);
    }
}

#[test]
fn placing_goes_on_while_nobody_takes_the_changes() {
    let mut daemon = Daemon::new(STICKY);
    for session in 0..5000 {
        daemon.slot_of(session);
    }
    assert_eq!(daemon.take_sent().len(), 4096);
}

/// Daemons of different releases, and a process and its successor, compare these hashes.
#[test]
fn prompts_and_slots_have_the_hashes_of_version_1() {
    let mut daemon = Daemon::new("");
    daemon.place(0, &"word ".repeat(110), &[]);
    let [RoutingChange::Placed { slot, prefixes, .. }] = &daemon.take_sent()[..] else {
        panic!("one placement");
    };
    assert_eq!((*slot, &prefixes[..]), (SLOT, &PREFIXES[..]));
}

fn hand_over(old: &Daemon, flags: &str) -> Daemon {
    let record = old.router.to_record(&SlotsByHash::of(&old.fleet));
    let record = serde_json::from_str(&serde_json::to_string(&record).unwrap()).unwrap();
    let new = Daemon::new(flags);
    new.router.add_record(record, &SlotsByHash::of(&new.fleet));
    new
}

#[test]
fn a_successor_finds_each_prompt_whatever_the_size_of_its_index() {
    // Each is 4,000 tokens, of which the last full block ends after about 3,900.
    let prompt = |topic: usize| format!("text {topic:02} ").repeat(2000);
    let old = Daemon::new("--prefix-index-bytes 4000000");
    let homes: Vec<_> = (0..50)
        .map(|topic| old.place(0, &prompt(topic), &[]))
        .collect();
    for (bytes, least_cached) in [(4_000_000, 3900), (1_500_000, 3000), (8_000_000, 2500)] {
        let new = hand_over(&old, &format!("--prefix-index-bytes {bytes}"));
        for (topic, home) in homes.iter().enumerate() {
            let placement = new.place(0, &prompt(topic), &[]);
            assert_eq!(placement.slot.load.hash, home.slot.load.hash);
            assert!(
                placement.cached >= least_cached,
                "{bytes}: {}",
                placement.cached
            );
        }
    }
}

#[test]
fn a_prefix_keeps_its_age_in_a_takeover() {
    // A cache holds 4,000 tokens.
    let (flags, prompt) = ("--max-tree-size 16000", "word ".repeat(400));
    for (tokens_since, is_cached) in [(0, true), (1500, false)] {
        let old = Daemon::new(flags);
        let slot = old.place(0, &prompt, &[]).slot;
        slot.load.cache.admit(3000);
        let new = hand_over(&old, flags);
        let slots = SlotsByHash::of(&new.fleet);
        let same_slot = slots.get(slot.load.hash).unwrap();
        same_slot.load.cache.admit(tokens_since);
        assert_eq!(new.place(0, &prompt, &[]).cached > 0, is_cached);
    }
}

/// Every later release must read this.
#[test]
fn a_version_1_router_record_is_read_whole() {
    let daemon = Daemon::new("");
    let slots = SlotsByHash::of(&daemon.fleet);
    let record = serde_json::json!({
        "caches": [{"slot": SLOT, "prefixes": [[PREFIXES[1], 512]]}],
        "sessions": [[5, 6, SLOT, 1, 1000]],
    });
    daemon
        .router
        .add_record(serde_json::from_value(record).unwrap(), &slots);
    let placement = daemon.place(0, &"word ".repeat(110), &[]);
    assert_eq!((placement.slot.load.hash, placement.cached), (SLOT, 128));
    let [used] = daemon.router.latest_sessions(2)[..] else {
        panic!("one session");
    };
    assert_eq!(
        (used.session, used.model, used.slot, used.moves),
        (5, 6, SLOT, 1)
    );
    assert!(used.idle_ms >= 1000);
}
