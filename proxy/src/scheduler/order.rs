//! Orders the requests that wait for one thing, by priority and then by start-time fair queueing. It reads
//! no clock, so it runs in virtual time too.
//!
//! Each lane has a virtual *start*, which its requests advance by their tokens divided by its weight. The
//! lowest start goes next. A *clock* follows the starts, so that an idle lane saves up no credit. Daemons
//! add each other's advances to a start. Tags and clocks only rise, so keeping the highest mends a lost report.

use std::{
    cmp::Reverse,
    collections::{HashMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{sync::Notify, time::Instant};

/// How far one token at weight 1 advances a start. This keeps whole numbers exact enough at any weight.
const TIME_PER_TOKEN: f64 = 1024.0;
/// Room is left to peers' requests for only this long, so that a peer that hangs holds nobody up.
pub(super) const LEAVE_ROOM_FOR: Duration = Duration::from_millis(50);
/// A peer's requests are forgotten unless it has repeated them within this time, and so is an empty lane
/// that owes nothing.
pub(super) const FORGET_AFTER: Duration = Duration::from_secs(5);
const FORGET_DEBT_AFTER: Duration = Duration::from_secs(1800);

/// How far into a lane a request is sought that suits the slots with room, and how often one may be passed over.
pub(super) const LOOK_AHEAD: usize = 64;

/// A tenant whose priority changes starts a new lane, because each priority has its own clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LaneKey {
    pub tenant: u64,
    pub priority: i16,
}

/// What a daemon tells its peers about one lane.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LaneReport {
    pub pool: u64,
    pub tenant: u64,
    pub priority: i16,
    /// How many of the sender's requests are in the lane, and how long the first has waited.
    pub waiting: u32,
    pub waited_micros: u32,
    pub start: u64,
    /// How far the sender's own requests have advanced the start since its last report.
    pub advance: u64,
    pub clock: u64,
}

pub(super) struct Waiter {
    request: usize,
    arrived: Instant,
    /// False while the slots that have its prefix are all full.
    suits_room: Box<dyn Fn() -> bool + Send + Sync>,
    times_passed_over: AtomicUsize,
    has_turn: AtomicBool,
    pub wake: Notify,
}

impl Waiter {
    pub fn new(
        request: usize,
        arrived: Instant,
        suits_room: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            request,
            arrived,
            suits_room: Box::new(suits_room),
            times_passed_over: AtomicUsize::new(0),
            has_turn: AtomicBool::new(false),
            wake: Notify::new(),
        })
    }

    /// This changes only while the queue is locked.
    pub fn has_turn(&self) -> bool {
        self.has_turn.load(Relaxed)
    }
}

struct Lane {
    start: u64,
    own: VecDeque<Arc<Waiter>>,
    /// The key is the peer's process.
    peers: HashMap<u64, PeerWaiters>,
    last_used: Instant,
    /// `None` if peers know all, or else the start's advance that they have yet to hear of.
    unreported: Option<u64>,
}

impl Lane {
    fn is_empty(&self) -> bool {
        self.own.is_empty() && self.peers.is_empty()
    }

    /// Giving room to whoever is first would scatter every prefix over all slots.
    fn choose(&self) -> &Waiter {
        let may_go = |waiter: &Arc<Waiter>| {
            waiter.times_passed_over.load(Relaxed) >= LOOK_AHEAD || (waiter.suits_room)()
        };
        let mut first_few = self.own.iter().take(LOOK_AHEAD);
        let place = first_few.position(may_go).unwrap_or(0);
        for waiter in self.own.range(..place) {
            waiter.times_passed_over.fetch_add(1, Relaxed);
        }
        &self.own[place]
    }
}

struct PeerWaiters {
    count: u32,
    first_arrived: Instant,
    heard: Instant,
}

/// The lowest goes first.
type Precedence = (Reverse<i16>, u64, Instant);

#[derive(Default)]
pub(super) struct FairQueue {
    lanes: HashMap<LaneKey, Lane>,
    clocks: HashMap<i16, u64>,
    /// A request has its turn, but its load is not on a slot yet.
    is_placing: bool,
    /// Since when every look has found room.
    room_since: Option<Instant>,
}

impl FairQueue {
    fn lane(&mut self, key: LaneKey, now: Instant) -> &mut Lane {
        let lane = self.lanes.entry(key).or_insert_with(|| Lane {
            start: 0,
            own: VecDeque::new(),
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

    fn rank(&self, key: LaneKey, lane: &Lane, arrived: Instant) -> Precedence {
        let start = lane.start.max(self.clock(key));
        (Reverse(key.priority), start, arrived)
    }

    /// The lane of this daemon's first request.
    fn first_lane(&self) -> Option<(Precedence, &Lane)> {
        let ranked = self.lanes.iter().filter_map(|(&key, lane)| {
            Some((self.rank(key, lane, lane.own.front()?.arrived), lane))
        });
        ranked.min_by_key(|&(rank, _)| rank)
    }

    /// The request that is to look for room.
    pub fn next(&self) -> Option<&Arc<Waiter>> {
        let (_, lane) = self.first_lane().filter(|_| !self.is_placing)?;
        lane.own.front()
    }

    pub fn is_idle(&self) -> bool {
        self.lanes.values().all(Lane::is_empty)
    }

    pub fn enter(&mut self, key: LaneKey, waiter: Arc<Waiter>) {
        let lane = self.lane(key, waiter.arrived);
        lane.own.push_back(waiter);
        lane.unreported.get_or_insert(0);
    }

    /// Gives a request of the first lane its turn, if `room` slots are enough for it and for the peers'
    /// requests that go before it.
    pub fn offer_room(&mut self, room: usize, now: Instant) {
        self.room_since = (room > 0).then(|| self.room_since.unwrap_or(now));
        let is_unused = self
            .room_since
            .is_some_and(|since| now - since >= LEAVE_ROOM_FOR);
        if let Some((rank, lane)) = self.first_lane()
            && (is_unused || room as u64 > self.ahead_at_peers(rank))
        {
            let waiter = lane.choose();
            waiter.has_turn.store(true, Relaxed);
            waiter.wake.notify_one();
            self.is_placing = true;
        }
    }

    /// At an equal priority, only the first of a peer's lane is sure to be ahead.
    fn ahead_at_peers(&self, own: Precedence) -> u64 {
        let mut ahead = 0;
        for (&key, lane) in &self.lanes {
            for peer in lane.peers.values() {
                ahead += match self.rank(key, lane, peer.first_arrived) {
                    (priority, ..) if priority < own.0 => peer.count.into(),
                    rank => u64::from(rank < own),
                };
            }
        }
        ahead
    }

    /// Ends the turn of one of the lane's requests. `cost` is its tokens divided by its weight.
    pub fn end_turn(&mut self, key: LaneKey, cost: f64, now: Instant) {
        // A turn may have come before a peer's better request, whose lane must not lose by that.
        let in_use = self
            .lanes
            .iter()
            .filter(|(other, lane)| other.priority == key.priority && !lane.is_empty());
        let clock = (in_use.map(|(_, lane)| lane.start).min().unwrap_or(0)).max(self.clock(key));
        self.clocks.insert(key.priority, clock);
        let (lane, advance) = (self.lane(key, now), (cost * TIME_PER_TOKEN) as u64);
        lane.start = lane.start.max(clock).saturating_add(advance);
        lane.unreported = Some(advance.saturating_add(lane.unreported.unwrap_or(0)));
        self.is_placing = false;
    }

    pub fn leave(&mut self, key: LaneKey, waiter: &Arc<Waiter>, now: Instant) {
        let lane = self.lane(key, now);
        let place = lane.own.iter().position(|other| Arc::ptr_eq(other, waiter));
        place.map(|place| lane.own.remove(place));
        lane.unreported.get_or_insert(0);
        if self.first_lane().is_none() {
            self.room_since = None;
        }
    }

    pub fn hear(&mut self, process: u64, report: LaneReport, now: Instant) {
        let (tenant, priority) = (report.tenant, report.priority);
        let clock = self.clocks.entry(priority).or_default();
        *clock = report.clock.max(*clock);
        let lane = self.lane(LaneKey { tenant, priority }, now);
        lane.start = lane.start.saturating_add(report.advance).max(report.start);
        lane.peers.remove(&process);
        if report.waiting > 0 {
            let waited = Duration::from_micros(report.waited_micros.into());
            let waiters = PeerWaiters {
                count: report.waiting,
                first_arrived: now.checked_sub(waited).unwrap_or(now),
                heard: now,
            };
            lane.peers.insert(process, waiters);
        }
    }

    pub fn forget_peer(&mut self, process: u64) {
        for lane in self.lanes.values_mut() {
            lane.peers.remove(&process);
        }
    }

    /// Forgets silent peers and unused lanes.
    pub fn expire(&mut self, now: Instant) {
        let is_in_use = |lane: &Lane| !lane.own.is_empty() || now - lane.last_used < FORGET_AFTER;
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
        let occupied = self.lanes.iter().filter(|(_, lane)| !lane.own.is_empty());
        occupied
            .map(|(&key, _)| self.report(pool, key, now))
            .collect()
    }

    fn report(&self, pool: u64, key: LaneKey, now: Instant) -> LaneReport {
        let lane = &self.lanes[&key];
        let first = lane.own.front();
        let waited = first.map_or(Duration::ZERO, |first| now - first.arrived);
        LaneReport {
            pool,
            tenant: key.tenant,
            priority: key.priority,
            waiting: lane.own.len() as u32,
            waited_micros: waited.as_micros().try_into().unwrap_or(u32::MAX),
            // An advance that peers have yet to be told of would count twice.
            start: lane.start.saturating_sub(lane.unreported.unwrap_or(0)),
            advance: 0,
            clock: self.clock(key),
        }
    }

    /// The request of each of a tenant's waiters.
    pub fn requests_of(&self, tenant: u64) -> impl Iterator<Item = usize> + Clone {
        let lanes = self
            .lanes
            .iter()
            .filter(move |(key, _)| key.tenant == tenant);
        lanes
            .flat_map(|(_, lane)| &lane.own)
            .map(|waiter| waiter.request)
    }
}
