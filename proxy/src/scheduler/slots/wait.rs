//! Keeps one request in the queue until its turn, or until it has waited as long as it may.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::{
    Queued, WaitReason,
    candidate::{Arrival, Candidate},
    job::{Job, Verdict, legs_in_prefill},
    look::Scene,
    prefill_room::look_interval,
    turn::{QUEUE_IS_FULL, Turn},
};
use crate::{
    error::Error,
    fleet::Slot,
    routing::{
        Homes, Reason,
        estimates::PromptSize,
        planner::{Advice, Chosen, Need},
    },
    scheduler::{
        order::{FairQueue, Waiter},
        waits::weight_of,
    },
};

/// A waiting request first reads the index again after this many looks, and then ever more rarely.
const LOOKS_UNTIL_REFRESH: u32 = 32;
/// A turn is given back if the slots have since gained or lost more than one part in this many of the prompt.
const STALE_PART: u64 = 8;

impl Candidate<'_> {
    fn with_scene<T>(&self, now: Instant, use_it: impl FnOnce(&Scene<'_>) -> T) -> T {
        use_it(&Scene {
            snapshot: &self.fleet.snapshot(),
            flags: &self.scheduler.config.load().routing,
            estimate: &self.planner.router.estimates.of(self.family),
            now,
        })
    }

    fn look(&self, order: &mut FairQueue<Job>, now: Instant) -> Duration {
        let (pause, has_news) = self.with_scene(now, |scene| scene.look(order));
        if has_news {
            self.scheduler.queue.changed.notify_one();
        }
        pause
    }

    pub async fn wait(&self, arrival: Arrival, turn: &mut Turn) -> Result<(), Error> {
        let (scheduler, ticket, entered) = (self.scheduler, self.ticket, Instant::now());
        let size = scheduler
            .queue_size(ticket.tenant)
            .filter(|_| arrival == Arrival::Waits && !ticket.is_of_list);
        let waiter = self.describe(entered);
        let mut known = gist(&waiter);
        let place = scheduler
            .queue
            .enter(self.pool(), ticket.tenant, size, waiter);
        let place = place.ok_or(QUEUE_IS_FULL)?;
        let give_up = entered + self.longest_wait();
        let mut pause = LOOKS_UNTIL_REFRESH * look_interval(&self.timing());
        let mut has_waited = false;
        let (verdict, reason, homes) = loop {
            let wait = place.until_turn(|order, now| self.look(order, now));
            let waited = timeout_at(give_up.min(Instant::now() + pause), wait).await;
            has_waited |= waited != Ok(false);
            let found = place.read(|job, reason| (job.verdict.clone(), reason));
            let (verdict, reason) = found.unwrap_or((Verdict::Anywhere, WaitReason::Prefill));
            let fresh = self.describe(entered);
            let mut changes = known
                .iter()
                .zip(gist(&fresh))
                .map(|(old, new)| old.abs_diff(new));
            let is_stale = changes.any(|change| change > fresh.tokens / STALE_PART);
            if waited.is_ok() && !is_stale {
                break (verdict, reason, fresh.job.homes);
            } else if Instant::now() >= give_up {
                break (self.last_resort(&fresh, reason)?, reason, fresh.job.homes);
            }
            (known, pause) = (gist(&fresh), self.longest_wait().min(2 * pause));
            // A turn that came since the time-out is given back too, and comes again at the next look.
            place.edit(|waiter| {
                *waiter = Waiter {
                    wake: waiter.wake.clone(),
                    ..fresh
                }
            });
        };
        let decode_cost = self.settle(verdict, &homes.unwrap_or_default(), &mut turn.advice);
        let queued = Queued {
            place,
            weight: weight_of(ticket.tenant),
            decode_cost: decode_cost.filter(|_| reason == WaitReason::Decode),
        };
        (turn.waited_for, turn.queued) = (has_waited.then_some(reason), Some(Box::new(queued)));
        Ok(())
    }

    /// Half of the request's deadline, so that the wait alone never fails one that would have been served.
    fn longest_wait(&self) -> Duration {
        let config = &self.scheduler.config.load();
        let deadlines = &config.deadlines;
        match (config.routing.max_prefill_backlog_tokens, self.wanted.need) {
            (Some(_), _) => config.limits.queue_timeout,
            (None, Need::Generation(text)) if text.streams => {
                deadlines.first_token.min(deadlines.request) / 2
            }
            (None, _) => deadlines.request / 2,
        }
    }

    fn last_resort(&self, waiter: &Waiter<Job>, reason: WaitReason) -> Result<Verdict, Error> {
        if reason == WaitReason::Prefill && self.scheduler.queue_size(None).is_some() {
            return Err(Error::Overloaded(
                "no worker had room within --queue-timeout-secs",
            ));
        }
        let choose = |scene: &Scene<'_>| {
            scene.last_resort(&waiter.job, waiter.tokens, waiter.urgency.is_cold)
        };
        Ok(self.with_scene(Instant::now(), choose))
    }

    /// Tells the planner of the verdict. Returns what the request takes of decode, in tokens of output.
    fn settle(&self, verdict: Verdict, homes: &Homes, advice: &mut Advice) -> Option<u64> {
        let (router, snapshot) = (&self.planner.router, self.fleet.snapshot());
        let assess = |slot| router.assess(slot, homes, &self.wanted.placement);
        advice.chosen.set(match &verdict {
            Verdict::On(slot) if self.suited.are_prefill => Some(Chosen::Prefill(assess(slot))),
            Verdict::Fetching(slot, source) => {
                let (placement, estimate) = (assess(slot), router.estimates.of(self.family));
                let size = PromptSize {
                    tokens: self.tokens(),
                    cached: placement.cached,
                };
                let tokens_on = |source: &Slot| {
                    router.tokens_on(source, &self.wanted.placement, &estimate.timing)
                };
                advice.fetch.set(
                    source
                        .advise(slot, size, &estimate, tokens_on)
                        .map(Box::new),
                );
                Some(Chosen::Prefill(placement))
            }
            Verdict::Alone(slot) => {
                let mut placement = assess(slot);
                placement.reason = Reason::CachedPrefix;
                Some(Chosen::Alone(placement))
            }
            _ => None,
        });
        let set = self.suited.slots(&snapshot);
        let decode = self.suited.decode_for(set.slots.first()?, &snapshot)?;
        let demand = advice.demand.as_mut()?;
        demand.in_prefill = legs_in_prefill(set, decode) * u32::from(self.suited.are_prefill);
        let Need::Generation(text) = self.wanted.need else {
            return None;
        };
        let output = self.ticket.tenant?.typical_output(text.max_tokens);
        // A long context takes as much KV as several short ones would.
        let is_by_kv = decode.slots.first()?.load.is_short_of_kv(demand);
        let size = if is_by_kv {
            demand.context.div_ceil(1024)
        } else {
            1
        };
        Some(output * size)
    }
}

/// How much of the prompt prefill and decode have at most.
fn gist(waiter: &Waiter<Job>) -> [u64; 2] {
    let job = &waiter.job;
    [
        job.homes.as_ref().map_or(0, Homes::most),
        job.holders[1]
            .or(job.on_decode)
            .map_or(0, |(_, cached)| cached),
    ]
}
