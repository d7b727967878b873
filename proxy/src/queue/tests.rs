//! The order of turns, at one daemon and across two. Tenants are named by letters.

use std::sync::Arc;

use tokio::{sync::Notify, time::Instant};

use super::pool::{FORGET_AFTER, LEAVE_ROOM_FOR, LaneKey, Pool, Waiter};

struct Request {
    lane: LaneKey,
    cost: f64,
    waiter: Arc<Waiter>,
}

#[derive(Default)]
struct Daemon {
    pool: Pool,
    requests: Vec<Request>,
}

impl Daemon {
    fn add(&mut self, count: usize, tenant: char, priority: i16, cost: f64) {
        let tenant = tenant.into();
        let lane = LaneKey { tenant, priority };
        for _ in 0..count {
            let (arrived, wake) = (Instant::now(), Notify::new());
            let waiter = Arc::new(Waiter { arrived, wake });
            self.pool.enter(lane, waiter.clone());
            self.requests.push(Request { lane, cost, waiter });
        }
    }

    /// The tenant that gets a turn, if one does.
    fn offer(&mut self, room: usize, now: Instant) -> Option<char> {
        let next = self.pool.next()?.clone();
        self.pool.take_turn(room, now).then_some(())?;
        assert!(self.pool.next().is_none(), "one turn at a time");
        let is_next = |request: &&Request| Arc::ptr_eq(&request.waiter, &next);
        let request = self.requests.iter().find(is_next).unwrap();
        self.pool.end_turn(request.lane, request.cost, now);
        self.pool.leave(request.lane, &next, now);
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
