//! The order of turns, at one daemon and across two. Tenants are named by letters.

use std::sync::Arc;

use tokio::time::Instant;

use super::order::{FORGET_AFTER, FairQueue, LEAVE_ROOM_FOR, LOOK_AHEAD, LaneKey, Waiter};

struct Request {
    lane: LaneKey,
    cost: f64,
    waiter: Arc<Waiter>,
}

#[derive(Default)]
struct Daemon {
    pool: FairQueue,
    requests: Vec<Request>,
}

impl Daemon {
    fn add(&mut self, count: usize, tenant: char, priority: i16, cost: f64) {
        let tenant = tenant.into();
        let lane = LaneKey { tenant, priority };
        for _ in 0..count {
            let waiter = Waiter::new(0, Instant::now(), || true);
            self.pool.enter(lane, waiter.clone());
            self.requests.push(Request { lane, cost, waiter });
        }
    }

    /// The tenant that gets a turn, if one does.
    fn offer(&mut self, room: usize, now: Instant) -> Option<char> {
        self.pool.offer_room(room, now);
        let place = self
            .requests
            .iter()
            .position(|request| request.waiter.has_turn())?;
        assert!(self.pool.next().is_none(), "one turn at a time");
        let request = self.requests.remove(place);
        self.pool.end_turn(request.lane, request.cost, now);
        self.pool.leave(request.lane, &request.waiter, now);
        char::from_u32(request.lane.tenant as u32)
    }

    fn turns(&mut self, count: usize) -> String {
        (0..count)
            .filter_map(|_| self.offer(1, Instant::now()))
            .collect()
    }

    fn tell(&mut self, other: &mut Self, now: Instant) {
        for report in self.pool.take_changes(0, now) {
            other.pool.hear(1, report, now);
        }
    }
}

#[test]
fn a_higher_priority_goes_first_however_late_it_comes_and_however_much_it_has_had() {
    let mut daemon = Daemon::default();
    daemon.add(3, 'b', -1, 1.0);
    assert_eq!(daemon.offer(0, Instant::now()), None);
    assert_eq!(daemon.turns(1), "b");
    daemon.add(3, 'c', 0, 1e6);
    assert_eq!(daemon.turns(9), "cccbb");
    assert!(daemon.pool.is_idle());
}

#[test]
fn equal_priorities_share_by_cost_and_an_idle_tenant_saves_no_credit() {
    let mut daemon = Daemon::default();
    daemon.add(200, 'a', 0, 100.0);
    daemon.turns(100);
    daemon.add(100, 'b', 0, 300.0);
    assert_eq!(daemon.turns(12), "baaabaaabaaa");
}

#[test]
fn two_daemons_keep_one_order_although_each_has_only_one_tenant() {
    let (mut first, mut second) = (Daemon::default(), Daemon::default());
    first.add(100, 'a', 0, 100.0);
    second.add(100, 'b', 0, 300.0);
    let (mut turns, now) = (String::new(), Instant::now());
    for _ in 0..80 {
        first.tell(&mut second, now);
        second.tell(&mut first, now);
        turns.extend(second.offer(1, now).or_else(|| first.offer(1, now)));
    }
    assert_eq!((turns.len(), turns.matches('a').count()), (80, 60));
}

#[test]
fn room_is_left_for_a_peers_better_requests_but_not_for_long() {
    let (mut own, mut peer, now) = (Daemon::default(), Daemon::default(), Instant::now());
    own.add(9, 'b', 0, 1.0);
    peer.add(2, 'c', 1, 1.0);
    peer.tell(&mut own, now);
    assert_eq!(
        [1, 2, 3].map(|room| own.offer(room, now)),
        [None, None, Some('b')]
    );

    let later = now + LEAVE_ROOM_FOR;
    assert_eq!(
        [1, 0, 1].map(|room| own.offer(room, later)),
        [Some('b'), None, None]
    );
    own.pool.expire(now + FORGET_AFTER);
    assert_eq!((own.offer(1, later), own.pool.lane_count()), (Some('b'), 1));
}

#[test]
fn a_request_whose_slots_are_full_is_passed_over_but_only_so_often_and_never_for_nobody() {
    for (others, expected) in [(0, 0), (3, 3), (2 * LOOK_AHEAD, LOOK_AHEAD)] {
        let mut daemon = Daemon::default();
        let waiter = Waiter::new(0, Instant::now(), || false);
        let lane = LaneKey {
            tenant: 'a'.into(),
            priority: 0,
        };
        daemon.pool.enter(lane, waiter.clone());
        daemon.add(others, 'a', 0, 1.0);
        let turns = std::iter::from_fn(|| daemon.offer(1, Instant::now())).count();
        assert_eq!((turns, waiter.has_turn()), (expected, true));
    }
}

#[test]
fn turns_that_two_daemons_give_one_tenant_at_once_both_count() {
    let (mut first, mut second) = (Daemon::default(), Daemon::default());
    first.add(1, 'a', 0, 100.0);
    second.add(1, 'a', 0, 100.0);
    second.add(9, 'b', 0, 60.0);
    second.add(1, 'a', 0, 100.0);
    assert_eq!(first.turns(1) + &second.turns(1), "aa");
    first.tell(&mut second, Instant::now());
    assert_eq!(second.turns(5), "bbbba");
}

#[test]
fn a_lane_pays_for_a_prompt_that_computes_for_longer_than_lanes_are_remembered() {
    let mut daemon = Daemon::default();
    daemon.add(1, 'a', 0, 1000.0);
    daemon.add(20, 'b', 0, 100.0);
    assert_eq!(daemon.turns(1), "a");
    daemon.pool.expire(Instant::now() + 2 * FORGET_AFTER);
    daemon.add(1, 'a', 0, 1000.0);
    assert_eq!(daemon.turns(12), "bbbbbbbbbbba");
}
