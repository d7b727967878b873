//! Judges one request: whether it can go as it arrives, and what the queue must know of it if not.

use std::sync::Arc;

use tokio::time::Instant;

use super::{
    SlotScheduler, Ticket,
    fetch::{self, Holders, Source, would_gain},
    job::{Job, Verdict, is_cold},
    prefill_room::PrefillRoom,
    turn::Turn,
};
use crate::{
    fleet::{Demand, Fleet, Now, Slot, SlotSet, Snapshot},
    routing::{
        Homes, Outlook,
        estimates::{PromptSize, Timing},
        planner::{Chosen, Need, PlanRequest, Planner, Suited},
    },
    scheduler::order::{Urgency, Waiter},
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Arrival {
    Goes,
    /// It has room, but only a look at the queue weighs what it would evict, or could fetch.
    IsWeighed,
    Waits,
}

/// One request, with all that is needed to schedule it.
pub(super) struct Candidate<'a> {
    pub scheduler: &'a SlotScheduler,
    pub fleet: &'a Fleet,
    pub planner: &'a Planner,
    pub ticket: &'a Ticket<'a>,
    pub wanted: &'a PlanRequest<'a>,
    pub suited: Suited<'a>,
    pub family: u64,
}

impl Candidate<'_> {
    pub fn tokens(&self) -> u64 {
        self.wanted.prompt_tokens()
    }

    pub fn pool(&self) -> u64 {
        self.suited.pool(self.family)
    }

    pub fn demand(&self, timing: &Timing) -> Option<Demand> {
        let decodes = self.scheduler.is_on && matches!(self.wanted.need, Need::Generation(_));
        decodes.then(|| self.ticket.demand(timing, self.tokens()))
    }

    pub fn is_scheduled_on_prefill(&self) -> bool {
        self.scheduler.is_on && self.suited.are_prefill
    }

    pub fn try_at_once(&self, snapshot: &Snapshot, set: &SlotSet, turn: &mut Turn) -> Arrival {
        let (router, now, tokens) = (&self.planner.router, Instant::now(), self.tokens());
        let outlook = match self.is_scheduled_on_prefill() {
            true => router.outlook(set, self.family, &self.wanted.placement, now),
            false => Outlook {
                choice: None,
                timing: self.timing(),
                is_reuse_common: false,
            },
        };
        let Outlook {
            choice,
            timing,
            is_reuse_common,
        } = outlook;
        let size = PromptSize {
            tokens,
            cached: choice.as_ref().map_or(0, |choice| choice.cached),
        };
        let work = timing.work(size);
        turn.due =
            (self.ticket.allowance(&timing, work)).map(|allowance| self.ticket.arrived + allowance);

        let limit = self
            .scheduler
            .config
            .load()
            .routing
            .max_prefill_backlog_tokens;
        let room = PrefillRoom::new(limit, self.suited.are_prefill.then_some(&timing));
        // With that flag the policy is asked later, because it then passes over full slots.
        let choice = choice.filter(|_| limit.is_none());
        let slots = choice
            .as_ref()
            .map_or(&set.slots[..], |choice| std::slice::from_ref(&choice.slot));
        let first = slots
            .iter()
            .find(|slot| room.admits(&slot.load, tokens, work, Now::at(now)));
        let advice = &mut turn.advice;
        (advice.demand, advice.attention) = (self.demand(&timing), timing.attention());
        let has_room = first.is_some_and(|first| {
            let decode = self.suited.decode_for(first, snapshot);
            advice
                .demand
                .zip(decode)
                .is_none_or(|(demand, decode)| decode.has_room_for(&demand, 0))
        });
        if !has_room || !self.scheduler.queue.is_idle(self.pool()) {
            Arrival::Waits
        } else if is_cold(size, &timing, is_reuse_common)
            || (choice.as_ref()).is_some_and(|choice| {
                choice.slot.view.fetches && self.could_fetch_to(&choice.slot, snapshot, size)
            })
        {
            Arrival::IsWeighed
        } else {
            advice.chosen.set(choice.map(Chosen::Prefill));
            Arrival::Goes
        }
    }

    fn could_fetch_to(&self, slot: &Slot, snapshot: &Snapshot, size: PromptSize) -> bool {
        let (router, set) = (&self.planner.router, self.suited.slots(snapshot));
        let estimate = router.estimates.of(self.family);
        would_gain(size, size.tokens, &estimate) && {
            let holders = self.holders(snapshot, &router.homes_of(set, &self.wanted.placement));
            let gap = self.ticket.targets.strictest_gap;
            let sources =
                Source::all_for(holders, &self.suited, gap, snapshot, &estimate, Now::read());
            fetch::cheapest(&sources, slot, size, &estimate).is_some()
        }
    }

    /// See `Job::holders`.
    fn holders(&self, snapshot: &Snapshot, homes: &Homes) -> Holders {
        let (prefill, decode) = (
            self.suited.slots(snapshot),
            self.suited.standalone(snapshot),
        );
        if !matches!(self.wanted.need, Need::Generation(text) if text.can_be_cut)
            || !self.is_scheduled_on_prefill()
            || !prefill.slots.iter().any(|slot| slot.view.fetches)
        {
            return [None; 2];
        }
        let on_decode = self
            .planner
            .router
            .home_on_decode(decode, &self.wanted.placement);
        let is_fit =
            |&(hash, _): &(u64, u64)| decode.slot(hash).is_some_and(|slot| slot.view.fetches);
        [homes.listed.first().copied(), on_decode.filter(is_fit)]
    }

    pub fn timing(&self) -> Timing {
        let estimates = &self.planner.router.estimates;
        estimates.with(self.family, |estimate| estimate.timing)
    }

    /// What the queue needs to know of the request, by the index as it is now.
    pub fn describe(&self, entered: Instant) -> Waiter<Job> {
        let (router, snapshot) = (&self.planner.router, self.fleet.snapshot());
        let (set, request) = (self.suited.slots(&snapshot), &self.wanted.placement);
        let homes = router
            .is_cache_aware(set)
            .then(|| router.homes_of(set, request));
        let mut size = PromptSize {
            tokens: self.tokens(),
            cached: homes.as_ref().map_or(0, Homes::most),
        };
        let estimate = router.estimates.of(self.family);
        let timing = &estimate.timing;
        let holders = homes.as_ref().filter(|_| timing.pace().is_some());
        let holders = holders.map_or([None; 2], |homes| self.holders(&snapshot, homes));

        if let [_, Some((hash, cached))] = holders
            && would_gain(size, cached, &estimate)
            && let Some(decode) = self.suited.standalone(&snapshot).slot(hash)
            && fetch::has_room_to_spare(decode, size, &estimate, Instant::now())
        {
            size.cached = cached;
        }
        let is_cold = homes.is_some()
            && self.suited.are_prefill
            && is_cold(size, timing, estimate.reuse.is_common());
        let (urgency, due_if_late) = match self.scheduler.is_on {
            true => self.ticket.urgency(timing, timing.work(size), is_cold),
            false => (
                Urgency {
                    is_cold,
                    due: entered,
                },
                None,
            ),
        };
        let may_go_alone = self.is_scheduled_on_prefill() && estimate.reuse.is_common();
        let on_decode =
            may_go_alone.then(|| router.home_on_decode(self.suited.standalone(&snapshot), request));
        Waiter {
            request: self.ticket.request,
            entered,
            urgency,
            due_if_late,
            tokens: size.tokens,
            job: Job {
                suited: self.suited.to_owned(),
                homes,
                on_decode: on_decode
                    .flatten()
                    .filter(|&(_, cached)| cached > size.tokens / 2),
                holders,
                demand: self.demand(timing),
                gap: self.ticket.targets.strictest_gap,
                outranks_others: self
                    .ticket
                    .tenant
                    .is_some_and(|tenant| tenant.standing.outranks_others),
                verdict: Verdict::Anywhere,
            },
            wake: Arc::default(),
        }
    }
}
