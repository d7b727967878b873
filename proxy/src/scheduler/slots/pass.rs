//! Goes through the first requests of a queue, to find one that can go.
//!
//! Each request in order takes the slot where it would cost least, counting those before it. If that slot
//! has room, the request has its turn. If not, it *claims* the slot, so that none after it can take the room.

use std::{cell::OnceCell, ptr};

use smallvec::SmallVec;

use super::{
    fetch::{self, Source},
    follow_up::is_better_alone,
    job::{Job, Verdict, legs_in_prefill},
    look::Scene,
    prefill_room::PrefillRoom,
    working_set::Pressure,
};
use crate::{
    fleet::{Demand, Now, Slot, SlotSet, WORK_PER_LEG},
    routing::{Homes, estimates::PromptSize, new_work_weight, tie_break},
    scheduler::{
        order::{Contender, LaneKey, Waiter, WaiterId},
        peers::{ANY_SLOT, Claim, MAX_CLAIMS, NO_SLOT},
    },
    util::{hash, saturate},
};

/// A request is compared on its homes and on this many of the idlest slots.
const IDLEST_COMPARED: usize = 16;
/// Where most prefixes come back, a second copy of one evicts another, so its tokens weigh at least this.
const SECOND_COPY_WEIGHT: f64 = 4.0;

/// What a pass has found.
#[derive(Default)]
pub(super) struct Findings {
    pub turn: Option<(WaiterId, Verdict)>,
    pub claims: Vec<(LaneKey, Claim)>,
    pub has_held: bool,
    pub is_short_of_decode: bool,
    pub has_peers: bool,
}

/// A slot that a request could take.
pub(super) struct Prospect<'a> {
    slot: &'a Slot,
    work: u64,
    /// The slot's work and that of those who have claimed it.
    ahead: u64,
    source: Option<Source>,
}

impl Prospect<'_> {
    pub fn verdict(&self, job: &Job) -> Verdict {
        match (&job.homes, &self.source) {
            (Some(_), Some(source)) => Verdict::Fetching(self.slot.clone(), source.clone().into()),
            (Some(_), None) => Verdict::On(self.slot.clone()),
            (None, _) => Verdict::Anywhere,
        }
    }
}

pub(super) struct Pass<'a> {
    scene: &'a Scene<'a>,
    progress_at: Now,
    /// The slots that earlier requests have claimed, by hash, with their work.
    claimed: SmallVec<[(u64, u64); 16]>,
    /// How many earlier requests need a place on decode.
    on_decode: u32,
    /// The sets whose requests find no room on decode. A later one must not take what an earlier one waits for.
    short_of_decode: SmallVec<[&'a SlotSet; 2]>,
    /// A cold request at a peer is next, so what room the caches get is left to it.
    has_cold_at_peer: bool,
    /// Peers' claims are being passed over, which only a slot that would stand idle is a reason for.
    needs_idle_slot: bool,
    idlest: Option<(&'a SlotSet, Vec<&'a Slot>)>,
    pressure: OnceCell<Pressure<'a>>,
    found: Findings,
}

impl<'a> Pass<'a> {
    pub fn new(scene: &'a Scene<'a>) -> Self {
        Self {
            scene,
            progress_at: Now::at(scene.now),
            claimed: SmallVec::new(),
            on_decode: 0,
            short_of_decode: SmallVec::new(),
            has_cold_at_peer: false,
            needs_idle_slot: false,
            idlest: None,
            pressure: OnceCell::new(),
            found: Findings::default(),
        }
    }

    pub fn only_for_idle_slots(mut self) -> Self {
        self.needs_idle_slot = true;
        self
    }

    pub fn run<'c>(
        mut self,
        contenders: impl Iterator<Item = &'c Contender<'c, Job>> + Clone,
    ) -> Findings {
        if let Some(Contender::Own(_, first)) = contenders
            .clone()
            .find(|one| matches!(one, Contender::Own(..)))
        {
            let key = first.job.homes.as_ref().map_or(0, |homes| homes.key);
            self.find_idlest(first.job.suited.slots(self.scene.snapshot), key);
        }
        // `--max-prefill-backlog-tokens` holds a request only while every slot is full.
        let mut first_with_any_room = None;
        for contender in contenders {
            match *contender {
                Contender::Peer(claim) => self.yield_to(claim),
                Contender::Own(id, waiter) if self.is_short_of_decode(&waiter.job) => {
                    if self.found.claims.len() < 2 * MAX_CLAIMS && !waiter.urgency.is_cold {
                        self.claim(id, waiter, NO_SLOT, 0);
                    }
                }
                Contender::Own(id, waiter) => {
                    let has_any_room =
                        first_with_any_room.is_none() && self.has_slot_under_limit(waiter);
                    if let Some(verdict) = self.consider(id, waiter) {
                        self.found.turn = Some((id, verdict));
                        return self.found;
                    } else if has_any_room && !self.is_short_of_decode(&waiter.job) {
                        first_with_any_room = Some((id, Verdict::Anywhere));
                    }
                }
            }
        }
        self.found.turn = first_with_any_room;
        self.found
    }

    fn yield_to(&mut self, claim: &Claim) {
        self.found.has_peers = true;
        self.has_cold_at_peer |= claim.urgency.is_cold;
        if claim.is_held() {
            return;
        }
        let idlest = self
            .idlest
            .iter()
            .flat_map(|(_, slots)| slots)
            .filter(|_| claim.slot == ANY_SLOT);
        let first_free = idlest.min_by_key(|slot| self.ahead_on(slot));
        self.take(
            first_free.map_or(claim.slot, |slot| slot.load.hash),
            claim.work.into(),
        );
    }

    /// Returns where the request goes now, or else notes what it waits for.
    fn consider(&mut self, id: WaiterId, waiter: &Waiter<Job>) -> Option<Verdict> {
        let Scene {
            snapshot,
            flags,
            estimate,
            ..
        } = *self.scene;
        let (job, set) = (&waiter.job, waiter.job.suited.slots(snapshot));
        // Waiting is pointless, and the planner says why.
        if set.slots.is_empty() {
            return Some(Verdict::Anywhere);
        }
        let Some(best) = self.best_slot(set, job, waiter.tokens, waiter.urgency.is_cold, true)
        else {
            self.found.has_held = true;
            self.claim(id, waiter, NO_SLOT, 0);
            let whole = PromptSize {
                tokens: waiter.tokens,
                cached: 0,
            };
            return self.alone(waiter, estimate.timing.work(whole));
        };
        let Some(best) = self.with_room_on_decode(best, set, waiter) else {
            self.found.is_short_of_decode = true;
            self.short_of_decode.push(set);
            self.claim(id, waiter, NO_SLOT, 0);
            return None;
        };
        let timing = job.suited.are_prefill.then_some(&estimate.timing);
        let room = PrefillRoom::new(flags.max_prefill_backlog_tokens, timing);
        let is_free =
            matches!(room, PrefillRoom::Unlimited) || self.claimed_on(best.slot).is_none();
        let is_left_to_peers = self.needs_idle_slot
            && matches!(room, PrefillRoom::Learned { .. })
            && best.slot.load.known_legs() > 0;
        if is_free
            && !is_left_to_peers
            && room.admits(&best.slot.load, waiter.tokens, best.work, self.progress_at)
        {
            return Some(best.verdict(job));
        }
        let alone = self.alone(waiter, best.ahead + best.work);
        let is_choosy = waiter.urgency.is_cold
            || (job.homes.as_ref())
                .is_some_and(|homes| homes.cached_on(best.slot) > homes.elsewhere);
        self.take(best.slot.load.hash, best.work);
        self.claim(
            id,
            waiter,
            if is_choosy {
                best.slot.load.hash
            } else {
                ANY_SLOT
            },
            best.work,
        );
        alone
    }

    /// The slot with the least sum of wait, work and harm to others. `None` if the request is held.
    pub fn best_slot(
        &mut self,
        set: &'a SlotSet,
        job: &Job,
        tokens: u64,
        is_cold: bool,
        may_hold: bool,
    ) -> Option<Prospect<'a>> {
        let no_homes = Homes::default();
        let homes = job.homes.as_ref().unwrap_or(&no_homes);
        self.find_idlest(set, homes.key);
        let (scene, weight) = (self.scene, new_work_weight(set));
        let weight = if scene.estimate.reuse.is_common() {
            weight.max(SECOND_COPY_WEIGHT)
        } else {
            weight
        };
        // A request that outranks others has more, so that it is they who wait.
        let leeway = if job.outranks_others { 2.0 } else { 1.0 }
            * if self.has_cold_at_peer { 0.5 } else { 1.0 };
        let listed = homes.listed.iter().filter_map(|&(hash, _)| set.slot(hash));
        let idlest = self
            .idlest
            .iter()
            .flat_map(|(_, slots)| slots.iter().copied());
        let sources = Source::all_for(
            job.holders,
            &job.suited,
            job.gap,
            scene.snapshot,
            scene.estimate,
            self.progress_at,
        );
        let costs = listed.chain(idlest).filter_map(|slot| {
            let size = PromptSize {
                tokens,
                cached: homes.cached_on(slot),
            };
            let fetch = fetch::cheapest(&sources, slot, size, scene.estimate);
            let work = fetch.as_ref().map_or_else(
                || scene.estimate.timing.work(size),
                |fetch| fetch.time + fetch.rest,
            );
            let ahead = self.ahead_on(slot);
            let mut cost = slot
                .load
                .time_for(slot.weigh(ahead) + (work as f64 * weight) as u64);
            if let Some(fetch) = &fetch {
                let lost = fetch::hits_lost(&sources, slot, size, scene.estimate, scene.now);
                // The first copy goes on taking room too, and nothing will use it again.
                let wasted = size.uncached() * u64::from(homes.most() > tokens / 2);
                cost += fetch.harm + wasted + (lost as f64 * weight) as u64;
            }
            if is_cold {
                let pressure = (self.pressure)
                    .get_or_init(|| Pressure::measure(set, scene.estimate, scene.now));
                let harm = pressure.harm(slot, size, leeway);
                let decode = job.suited.standalone(scene.snapshot);
                if harm.must_wait
                    && may_hold
                    && !fetch::loses_nothing(slot, decode, size, scene.estimate, scene.now)
                {
                    return None;
                }
                cost += harm.work;
            }
            let rank = (cost, work, tie_break(homes.key, slot, set));
            Some((rank, slot, ahead, fetch.map(|fetch| fetch.source)))
        });
        let ((_, work, _), slot, ahead, source) = costs.min_by_key(|&(rank, ..)| rank)?;
        Some(Prospect {
            slot,
            work,
            ahead,
            source: source.cloned(),
        })
    }

    /// Adapters can have other sets than their model, though they share its queue.
    fn find_idlest(&mut self, set: &'a SlotSet, key: u64) {
        if self
            .idlest
            .as_ref()
            .is_some_and(|(known, _)| ptr::eq(*known, set))
        {
            return;
        }
        // Loads change meanwhile, so each is read once.
        let rank = |slot: &'a Slot| {
            let wait = slot
                .load
                .time_for(slot.weigh(slot.load.work_left(self.progress_at)));
            ((wait, hash::join(key, slot.load.hash)), slot)
        };
        let mut ranked: Vec<_> = set.slots.iter().map(rank).collect();
        if ranked.len() > IDLEST_COMPARED {
            ranked.select_nth_unstable_by_key(IDLEST_COMPARED, |&(rank, _)| rank);
        }
        let idlest = ranked.into_iter().take(IDLEST_COMPARED);
        self.idlest = Some((set, idlest.map(|(_, slot)| slot).collect()));
    }

    /// `best` if its partners have room, or else the idlest slot of which others have.
    fn with_room_on_decode(
        &self,
        best: Prospect<'a>,
        set: &'a SlotSet,
        waiter: &Waiter<Job>,
    ) -> Option<Prospect<'a>> {
        let (job, mut known) = (&waiter.job, SmallVec::<[(&SlotSet, bool); 2]>::new());
        let mut has_room = |first: &Slot| {
            let (Some(demand), Some(decode)) = (
                job.demand,
                job.suited.decode_for(first, self.scene.snapshot),
            ) else {
                return true;
            };
            if let Some(&(_, has_room)) = known.iter().find(|(other, _)| ptr::eq(*other, decode)) {
                return has_room;
            }
            let in_prefill = legs_in_prefill(set, decode) * u32::from(job.suited.are_prefill);
            let has_room = decode.has_room_for(
                &Demand {
                    in_prefill,
                    ..demand
                },
                self.on_decode,
            );
            known.push((decode, has_room));
            has_room
        };
        if has_room(best.slot) {
            return Some(best);
        }
        let others = set.slots.iter().filter(|slot| has_room(slot));
        let (ahead, slot) = others
            .map(|slot| (self.ahead_on(slot), slot))
            .min_by_key(|&(ahead, _)| ahead)?;
        let cached = job.homes.as_ref().map_or(0, |homes| homes.cached_on(slot));
        let work = self.scene.estimate.timing.work(PromptSize {
            tokens: waiter.tokens,
            cached,
        });
        Some(Prospect {
            slot,
            work,
            ahead,
            source: None,
        })
    }

    fn is_short_of_decode(&self, job: &Job) -> bool {
        let mut sets = self.short_of_decode.iter();
        sets.any(|&set| ptr::eq(set, job.suited.slots(self.scene.snapshot)))
    }

    fn ahead_on(&self, slot: &Slot) -> u64 {
        slot.load.work_left(self.progress_at) + self.claimed_on(slot).unwrap_or(0)
    }

    fn has_slot_under_limit(&self, waiter: &Waiter<Job>) -> bool {
        let limit = self.scene.flags.max_prefill_backlog_tokens;
        limit
            .filter(|_| !waiter.urgency.is_cold)
            .is_some_and(|limit| {
                let mut slots = waiter.job.suited.slots(self.scene.snapshot).slots.iter();
                slots.any(|slot| {
                    slot.load.backlog() < limit.into() && self.claimed_on(slot).is_none()
                })
            })
    }

    /// `on_prefill` is what the request would otherwise wait for.
    fn alone(&self, waiter: &Waiter<Job>, on_prefill: u64) -> Option<Verdict> {
        let (job, timing) = (&waiter.job, &self.scene.estimate.timing);
        let (hash, cached) = job.on_decode?;
        let slot = job.suited.standalone(self.scene.snapshot).slot(hash)?;
        let work = timing.work(PromptSize {
            tokens: waiter.tokens,
            cached,
        });
        let is_better = slot.load.room_for(&job.demand?) > 0
            && is_better_alone(slot, work, on_prefill, job.gap, timing);
        is_better.then(|| Verdict::Alone(slot.clone()))
    }

    fn claimed_on(&self, slot: &Slot) -> Option<u64> {
        let claimed = self
            .claimed
            .iter()
            .find(|(hash, _)| *hash == slot.load.hash);
        claimed.map(|&(_, work)| work)
    }

    fn take(&mut self, slot: u64, work: u64) {
        self.on_decode += 1;
        match self.claimed.iter_mut().find(|(hash, _)| *hash == slot) {
            Some((_, claimed)) => *claimed += work + WORK_PER_LEG,
            None => self.claimed.push((slot, work + WORK_PER_LEG)),
        }
    }

    /// Notes what peers are to be told.
    fn claim(&mut self, id: WaiterId, waiter: &Waiter<Job>, slot: u64, work: u64) {
        let claim = Claim {
            slot,
            work: saturate(work),
            urgency: waiter.urgency,
        };
        self.found.claims.push((id.lane, claim));
    }
}
