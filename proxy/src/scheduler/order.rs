//! Orders the requests that wait for one thing: by priority, then by start-time fair queueing, then by
//! urgency. It reads no clock, so it runs in virtual time too.
//!
//! Each lane has a virtual *start*, which its requests advance by their tokens divided by its weight. The
//! lowest start goes next. A *clock* follows the starts, so that an idle lane saves up no credit. Daemons
//! add each other's advances to a start. Starts and clocks only rise, so keeping the highest mends a lost report.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use tokio::{sync::Notify, time::Instant};

use super::{
    WaitReason,
    peers::{Claim, LaneReport, MAX_CLAIMS},
};
use crate::util::saturate;

/// How far one token at weight 1 advances a start. This keeps whole numbers exact enough at any weight.
const TIME_PER_TOKEN: f64 = 1024.0;
/// A peer's requests are forgotten unless it has repeated them within this time, and so is an empty lane
/// that owes nothing.
pub(super) const FORGET_AFTER: Duration = Duration::from_secs(5);
const FORGET_DEBT_AFTER: Duration = Duration::from_secs(1800);
/// How many requests are compared at a time: those that are not cold, and those that are. The lanes share these.
const LOOK_AHEAD: [usize; 2] = [64, 8];
const MAX_COMPARED: usize = 256;

/// A tenant whose priority changes starts a new lane, because each priority has its own clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LaneKey {
    pub tenant: u64,
    pub priority: i16,
}

/// The order within a lane. The lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Urgency {
    /// It would evict prefixes that are in use, so it goes after all that would not.
    pub is_cold: bool,
    pub due: Instant,
}

pub(super) struct Waiter<T> {
    /// The prompts of one list have the same, and take one place.
    pub request: usize,
    pub entered: Instant,
    pub urgency: Urgency,
    /// When it is due instead, once it can no longer be on time.
    pub due_if_late: Option<Instant>,
    pub tokens: u64,
    pub job: T,
    pub wake: Arc<Notify>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct WaiterId {
    pub lane: LaneKey,
    number: u64,
}

/// One who may be next.
pub(super) enum Contender<'a, T> {
    Own(WaiterId, &'a Waiter<T>),
    Peer(&'a Claim),
}

struct Lane<T> {
    start: u64,
    /// By their numbers, which follow the order of arrival.
    waiters: BTreeMap<u64, Waiter<T>>,
    /// Those that are not cold, and those that are.
    by_due: [BTreeSet<(Instant, u64)>; 2],
    cold_tokens: u64,
    /// The slots that its first requests wait for.
    claims: Vec<Claim>,
    /// Each process's last report, while it has requests in the lane.
    peers: HashMap<u64, PeerLane>,
    last_used: Instant,
    /// `None` if peers know all, or else the start's advance that they have yet to hear of.
    unreported: Option<u64>,
}

struct PeerLane {
    claims: Vec<Claim>,
    cold_tokens: u64,
    heard: Instant,
}

impl<T> Lane<T> {
    fn is_empty(&self) -> bool {
        self.waiters.is_empty() && self.peers.is_empty()
    }

    fn insert(&mut self, number: u64, waiter: Waiter<T>) {
        let Urgency { is_cold, due } = waiter.urgency;
        self.by_due[usize::from(is_cold)].insert((due, number));
        self.cold_tokens += u64::from(is_cold) * waiter.tokens;
        self.waiters.insert(number, waiter);
    }

    fn remove(&mut self, number: u64) -> Option<Waiter<T>> {
        let waiter = self.waiters.remove(&number)?;
        let Urgency { is_cold, due } = waiter.urgency;
        self.by_due[usize::from(is_cold)].remove(&(due, number));
        self.cold_tokens -= u64::from(is_cold) * waiter.tokens;
        Some(waiter)
    }

    /// The numbers of the first few of each kind, where this many lanes have requests.
    fn first_few(&self, lanes: usize) -> impl Iterator<Item = u64> {
        let kinds = self.by_due.iter().zip(LOOK_AHEAD);
        let first = kinds.flat_map(move |(kind, count)| kind.iter().take(count.div_ceil(lanes)));
        first.map(|&(_, number)| number)
    }
}

pub(super) struct FairQueue<T> {
    lanes: HashMap<LaneKey, Lane<T>>,
    clocks: HashMap<i16, u64>,
    entered: u64,
    /// The request that has its turn, but whose load is not on a slot yet.
    turn: Option<WaiterId>,
    /// Since when every look has found room that only peers' requests stood in the way of.
    pub left_to_peers_since: Option<Instant>,
    /// When a request was last held for the caches' sake, and when one last found no room on decode.
    pub last_held: Option<Instant>,
    pub last_short_of_decode: Option<Instant>,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self {
            lanes: HashMap::new(),
            clocks: HashMap::new(),
            entered: 0,
            turn: None,
            left_to_peers_since: None,
            last_held: None,
            last_short_of_decode: None,
        }
    }
}

impl<T> FairQueue<T> {
    fn lane(&mut self, key: LaneKey, now: Instant) -> &mut Lane<T> {
        let lane = self.lanes.entry(key).or_insert_with(|| Lane {
            start: 0,
            waiters: BTreeMap::new(),
            by_due: Default::default(),
            cold_tokens: 0,
            claims: Vec::new(),
            peers: HashMap::new(),
            last_used: now,
            unreported: None,
        });
        lane.last_used = now;
        lane
    }

    fn clock(&self, key: LaneKey) -> u64 {
        self.clocks.get(&key.priority).copied().unwrap_or(0)
    }

    fn occupied_count(&self) -> usize {
        let occupied = self.lanes.values().filter(|lane| !lane.waiters.is_empty());
        occupied.count().max(1)
    }

    /// The first requests here and at the peers, in order.
    pub fn contenders(&self) -> Vec<Contender<'_, T>> {
        let (mut ranked, lanes) = (Vec::new(), self.occupied_count());
        for (&key, lane) in &self.lanes {
            let rank = (Reverse(key.priority), lane.start.max(self.clock(key)));
            ranked.extend(lane.first_few(lanes).map(|number| {
                let (id, waiter) = (WaiterId { lane: key, number }, &lane.waiters[&number]);
                ((rank, waiter.urgency, number), Contender::Own(id, waiter))
            }));
            let claims = lane.peers.values().flat_map(|peer| &peer.claims);
            ranked.extend(claims.map(|claim| ((rank, claim.urgency, 0), Contender::Peer(claim))));
        }
        ranked.sort_by_key(|&(precedence, _)| precedence);
        // Daemons together compare no more cold requests than one would, or more of them would slip in.
        let mut cold_left = LOOK_AHEAD[1].max(self.lanes.len());
        ranked.retain(|((_, urgency, _), _)| {
            let is_compared = !urgency.is_cold || cold_left > 0;
            cold_left -= usize::from(urgency.is_cold && is_compared);
            is_compared
        });
        let first = ranked.into_iter().take(MAX_COMPARED);
        first.map(|(_, contender)| contender).collect()
    }

    /// Puts those that can no longer be on time after those that can.
    pub fn postpone_late(&mut self, now: Instant) {
        let lanes = self.occupied_count();
        for lane in self.lanes.values_mut() {
            let is_late = |number: &u64| {
                let waiter = &lane.waiters[number];
                waiter.due_if_late.is_some() && waiter.urgency.due < now
            };
            let late: Vec<_> = lane.first_few(lanes).filter(is_late).collect();
            for number in late {
                if let Some(mut waiter) = lane.remove(number) {
                    waiter.urgency.due = waiter.due_if_late.take().unwrap_or(now);
                    lane.insert(number, waiter);
                }
            }
        }
    }

    /// The request that has waited longest, which looks for room on behalf of all.
    pub fn oldest(&self) -> Option<(WaiterId, &Waiter<T>)> {
        let firsts = self.lanes.iter().filter_map(|(&lane, own)| {
            let (&number, waiter) = own.waiters.first_key_value()?;
            Some((WaiterId { lane, number }, waiter))
        });
        firsts.min_by_key(|(id, _)| id.number)
    }

    pub fn is_idle(&self) -> bool {
        self.lanes.values().all(Lane::is_empty)
    }

    pub fn enter(&mut self, lane: LaneKey, waiter: Waiter<T>) -> WaiterId {
        self.entered += 1;
        let number = self.entered;
        let own = self.lane(lane, waiter.entered);
        own.insert(number, waiter);
        own.unreported.get_or_insert(0);
        WaiterId { lane, number }
    }

    pub fn edit<R>(&mut self, id: WaiterId, edit: impl FnOnce(&mut Waiter<T>) -> R) -> Option<R> {
        let lane = self.lanes.get_mut(&id.lane)?;
        let mut waiter = lane.remove(id.number)?;
        let result = edit(&mut waiter);
        lane.insert(id.number, waiter);
        Some(result)
    }

    pub fn turn(&self) -> Option<WaiterId> {
        self.turn
    }

    pub fn give_turn(&mut self, id: WaiterId) {
        self.edit(id, |waiter| waiter.wake.notify_one());
        self.turn = Some(id);
    }

    /// For a thing of which one part is as good as another.
    pub fn give_turn_to_first(&mut self) {
        if let Some(&Contender::Own(id, _)) = self.contenders().first() {
            self.give_turn(id);
        }
    }

    /// Does nothing unless the request has its turn. `cost` is its tokens divided by its weight.
    pub fn end_turn(&mut self, id: WaiterId, cost: f64, now: Instant) {
        if self.turn.take_if(|turn| *turn == id).is_none() {
            return;
        }
        // A turn may have come before a peer's better request, whose lane must not lose by that.
        let key = id.lane;
        let in_use = self
            .lanes
            .iter()
            .filter(|(other, lane)| other.priority == key.priority && !lane.is_empty());
        let clock = (in_use.map(|(_, lane)| lane.start).min().unwrap_or(0)).max(self.clock(key));
        self.clocks.insert(key.priority, clock);
        let (lane, advance) = (self.lane(key, now), (cost * TIME_PER_TOKEN) as u64);
        lane.start = lane.start.max(clock).saturating_add(advance);
        lane.unreported = Some(advance.saturating_add(lane.unreported.unwrap_or(0)));
    }

    pub fn leave(&mut self, id: WaiterId, now: Instant) {
        let lane = self.lane(id.lane, now);
        if let Some(waiter) = lane.remove(id.number) {
            lane.claims.retain(|claim| claim.urgency != waiter.urgency);
        }
        lane.unreported.get_or_insert(0);
        if self.oldest().is_none() {
            self.left_to_peers_since = None;
        }
    }

    /// Replaces every lane's claims, and returns whether peers have anything to hear.
    pub fn set_claims(&mut self, claims: &[(LaneKey, Claim)]) -> bool {
        let mut has_changed = false;
        for (key, lane) in &mut self.lanes {
            let own = claims.iter().filter(|(other, _)| other == key);
            let own: Vec<_> = own.take(MAX_CLAIMS).map(|&(_, claim)| claim).collect();
            // Their work drifts with every answer, which is no news.
            let gist = |claim: &Claim| (claim.slot, claim.urgency);
            if own.iter().map(gist).ne(lane.claims.iter().map(gist)) {
                (lane.claims, has_changed) = (own, true);
                lane.unreported.get_or_insert(0);
            }
        }
        has_changed
    }

    /// The most that has kept a request waiting.
    pub fn reason_for(&self, waiter: &Waiter<T>) -> WaitReason {
        if waiter.urgency.is_cold && self.last_held >= Some(waiter.entered) {
            WaitReason::Cache
        } else if self.last_short_of_decode >= Some(waiter.entered) {
            WaitReason::Decode
        } else {
            WaitReason::Prefill
        }
    }

    pub fn waiter(&self, id: WaiterId) -> Option<&Waiter<T>> {
        self.lanes.get(&id.lane)?.waiters.get(&id.number)
    }

    /// This daemon's requests.
    pub fn waiters(&self) -> impl Iterator<Item = &Waiter<T>> {
        self.lanes.values().flat_map(|lane| lane.waiters.values())
    }

    /// The request of each of a tenant's waiters.
    pub fn requests_of(&self, tenant: u64) -> impl Iterator<Item = usize> + Clone {
        let lanes = self
            .lanes
            .iter()
            .filter(move |(key, _)| key.tenant == tenant);
        lanes
            .flat_map(|(_, lane)| lane.waiters.values())
            .map(|waiter| waiter.request)
    }

    /// The length of the cold prompts that wait, here and at the peers.
    pub fn cold_tokens(&self) -> u64 {
        let of_lane = |lane: &Lane<T>| {
            let peers = lane.peers.values().map(|peer| peer.cold_tokens);
            peers.fold(lane.cold_tokens, u64::saturating_add)
        };
        self.lanes
            .values()
            .map(of_lane)
            .fold(0, u64::saturating_add)
    }

    pub fn hear(&mut self, process: u64, report: &LaneReport, now: Instant) {
        let (tenant, priority) = (report.tenant, report.priority);
        let clock = self.clocks.entry(priority).or_default();
        *clock = report.clock.max(*clock);
        let lane = self.lane(LaneKey { tenant, priority }, now);
        lane.start = lane.start.saturating_add(report.advance).max(report.start);
        lane.peers.remove(&process);
        if report.waiting > 0 {
            let claims = report.claims.iter().map(|claim| claim.heard_at(now));
            let peer = PeerLane {
                claims: claims.collect(),
                cold_tokens: report.cold_tokens,
                heard: now,
            };
            lane.peers.insert(process, peer);
        }
    }

    pub fn forget_peer(&mut self, process: u64) {
        for lane in self.lanes.values_mut() {
            lane.peers.remove(&process);
        }
    }

    /// Forgets silent peers and unused lanes.
    pub fn expire(&mut self, now: Instant) {
        let is_in_use =
            |lane: &Lane<T>| !lane.waiters.is_empty() || now - lane.last_used < FORGET_AFTER;
        // A prompt may compute for longer than that, and its lane must still pay for it while others wait.
        let is_contended = self.lanes.values().any(is_in_use);
        self.lanes.retain(|key, lane| {
            lane.peers.retain(|_, peer| now - peer.heard < FORGET_AFTER);
            is_in_use(lane)
                || (is_contended
                    && Some(&lane.start) > self.clocks.get(&key.priority)
                    && now - lane.last_used < FORGET_DEBT_AFTER)
        });
        let lanes = &self.lanes;
        (self.clocks).retain(|&priority, _| lanes.keys().any(|key| key.priority == priority));
    }

    pub fn lane_count(&self) -> usize {
        self.lanes.len()
    }

    /// The lanes that have changed since the last call. `pool` names this queue's slots.
    pub fn take_changes(&mut self, pool: u64, now: Instant) -> Vec<LaneReport> {
        let changed = self
            .lanes
            .iter_mut()
            .filter_map(|(&key, lane)| Some((key, lane.unreported.take()?)));
        let changed: Vec<_> = changed.collect();
        let report = |(key, advance)| LaneReport {
            advance,
            ..self.report(pool, key, now)
        };
        changed.into_iter().map(report).collect()
    }

    /// The lanes in which this daemon has requests.
    pub fn occupied_lanes(&self, pool: u64, now: Instant) -> Vec<LaneReport> {
        let occupied = self
            .lanes
            .iter()
            .filter(|(_, lane)| !lane.waiters.is_empty());
        occupied
            .map(|(&key, _)| self.report(pool, key, now))
            .collect()
    }

    fn report(&self, pool: u64, key: LaneKey, now: Instant) -> LaneReport {
        let lane = &self.lanes[&key];
        let first = lane.waiters.values().next();
        let waited = first.map_or(Duration::ZERO, |first| now - first.entered);
        LaneReport {
            pool,
            tenant: key.tenant,
            priority: key.priority,
            waiting: lane.waiters.len() as u32,
            waited_micros: saturate(waited.as_micros()),
            // An advance that peers have yet to be told of would count twice.
            start: lane.start.saturating_sub(lane.unreported.unwrap_or(0)),
            advance: 0,
            clock: self.clock(key),
            cold_tokens: lane.cold_tokens,
            claims: lane.claims.iter().map(|claim| claim.told_at(now)).collect(),
        }
    }
}
