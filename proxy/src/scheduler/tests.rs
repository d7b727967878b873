//! The order of turns, at one daemon and across two. Tenants are named by letters.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    order::{Contender, FORGET_AFTER, FairQueue, LaneKey, Urgency, Waiter},
    peers::Claim,
};

/// Each request carries its cost.
#[derive(Default)]
struct Daemon(FairQueue<f64>);

fn waiter(due: Instant, cost: f64) -> Waiter<f64> {
    Waiter {
        request: 0,
        entered: Instant::now(),
        urgency: Urgency {
            is_cold: false,
            due,
        },
        due_if_late: None,
        tokens: 0,
        job: cost,
        wake: Arc::default(),
    }
}

impl Daemon {
    fn add(&mut self, count: usize, tenant: char, priority: i16, cost: f64) {
        let tenant = tenant.into();
        for _ in 0..count {
            self.0
                .enter(LaneKey { tenant, priority }, waiter(Instant::now(), cost));
        }
    }

    /// The tenant that gets a turn, unless a peer's request is first.
    fn offer(&mut self) -> Option<char> {
        self.0.give_turn_to_first();
        let (id, now) = (self.0.turn()?, Instant::now());
        self.0.end_turn(id, self.0.waiter(id)?.job, now);
        self.0.leave(id, now);
        char::from_u32(id.lane.tenant as u32)
    }

    fn turns(&mut self, count: usize) -> String {
        (0..count).filter_map(|_| self.offer()).collect()
    }

    fn tell(&mut self, other: &mut Self, now: Instant) {
        let claims = self
            .0
            .contenders()
            .into_iter()
            .filter_map(|contender| match contender {
                Contender::Own(id, waiter) => Some((
                    id.lane,
                    Claim {
                        slot: 0,
                        work: 0,
                        urgency: waiter.urgency,
                    },
                )),
                Contender::Peer(_) => None,
            });
        let claims: Vec<_> = claims.collect();
        self.0.set_claims(&claims);
        for report in self.0.take_changes(0, now) {
            other.0.hear(1, &report, now);
        }
    }
}

#[test]
fn a_higher_priority_goes_first_however_late_it_comes_and_however_much_it_has_had() {
    let mut daemon = Daemon::default();
    daemon.add(3, 'b', -1, 1.0);
    assert_eq!(daemon.turns(1), "b");
    daemon.add(3, 'c', 0, 1e6);
    assert_eq!(daemon.turns(9), "cccbb");
    assert!(daemon.0.is_idle());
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
fn a_lane_goes_by_deadline_with_the_late_after_the_others_and_the_cold_last() {
    let (mut order, start) = (FairQueue::default(), Instant::now());
    let after = |seconds| start + Duration::from_secs(seconds);
    // Each is its place in the order, whether it is cold, and when it is due in time and once late.
    for (place, is_cold, due, if_late) in [
        (5, true, 0, 0),
        (3, false, 1, 20),
        (2, false, 9, 40),
        (1, false, 6, 30),
        (4, false, 25, 90),
        (0, false, 0, 4),
    ] {
        let mut waiter = waiter(after(due), place.into());
        (waiter.urgency.is_cold, waiter.due_if_late) = (is_cold, Some(after(if_late)));
        order.enter(
            LaneKey {
                tenant: 0,
                priority: 0,
            },
            waiter,
        );
    }
    order.postpone_late(after(5));
    let places = order
        .contenders()
        .into_iter()
        .map(|contender| match contender {
            Contender::Own(_, waiter) => waiter.job as u8,
            Contender::Peer(_) => u8::MAX,
        });
    assert_eq!(places.collect::<Vec<_>>(), [0, 1, 2, 3, 4, 5]);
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
        turns.extend(second.offer().or_else(|| first.offer()));
    }
    assert_eq!((turns.len(), turns.matches('a').count()), (80, 60));
}

#[test]
fn a_peers_better_requests_go_first_until_it_falls_silent() {
    let (mut own, mut peer, now) = (Daemon::default(), Daemon::default(), Instant::now());
    own.add(9, 'b', 0, 1.0);
    peer.add(2, 'c', 1, 1.0);
    peer.tell(&mut own, now);
    assert_eq!(own.offer(), None);
    own.0.expire(now + FORGET_AFTER);
    assert_eq!((own.offer(), own.0.lane_count()), (Some('b'), 1));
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
    daemon.0.expire(Instant::now() + 2 * FORGET_AFTER);
    daemon.add(1, 'a', 0, 1000.0);
    assert_eq!(daemon.turns(12), "bbbbbbbbbbba");
}
