//! What a request needs from the workers, and how urgent it is.

use std::time::Duration;

use tokio::time::Instant;

use super::fetch::{Holders, Source};
use crate::{
    config::Routing,
    fleet::{Demand, Slot, SlotSet},
    routing::{
        Homes,
        estimates::{PromptSize, Timing},
        planner::Suited,
    },
    scheduler::{Tenant, order::Urgency},
};

/// A request that is late is due after this many times the wait that it was allowed, so it cannot starve.
const PATIENCE: u32 = 4;
/// The same for a cold one. Its allowance grows with its length, so those that evict less get more turns.
const COLD_PATIENCE: u32 = 10;
/// A prompt is never cold if the mean one is this many times as long.
const NEGLIGIBLE: u64 = 8;
/// More slots than this are not counted for their legs.
const SLOTS_SAMPLED: usize = 32;

/// What counts as on time for one request.
#[derive(Clone, Copy, Default)]
pub(crate) struct Targets {
    /// `None` leaves it to what has been learned.
    pub first_token: Option<Duration>,
    /// The client's own, which can only loosen the other.
    pub first_token_at_least: Duration,
    pub gap: Option<Duration>,
    /// The shortest gap that any request of its priority or a higher one is promised.
    pub strictest_gap: Option<Duration>,
}

impl Targets {
    /// A tenant's own go before the flags'.
    pub fn of(flags: &Routing, tenant: Option<&Tenant>) -> Self {
        let settings = tenant.map(|tenant| &tenant.settings);
        let gaps = [
            flags.itl_target,
            tenant.and_then(|tenant| tenant.standing.strictest_gap),
        ];
        Self {
            first_token: settings
                .and_then(|own| own.ttft_target())
                .or(flags.ttft_target),
            first_token_at_least: Duration::ZERO,
            gap: settings
                .and_then(|own| own.itl_target())
                .or(flags.itl_target),
            strictest_gap: gaps.into_iter().flatten().min(),
        }
    }
}

/// Who asks for a turn.
pub(crate) struct Ticket<'a> {
    /// The prompts of one list have the same.
    pub request: usize,
    pub is_of_list: bool,
    pub tenant: Option<&'a Tenant>,
    pub arrived: Instant,
    pub targets: Targets,
}

impl Ticket<'_> {
    /// The time in which the first token is on time. By default that is a mean prompt's and twice its own.
    pub(super) fn allowance(&self, timing: &Timing, work: u64) -> Option<Duration> {
        let learned = || {
            let prefill = timing.time_for(timing.mean_work() + 2 * (timing.overhead() + work));
            timing.pace().map(|_| prefill + 2 * timing.handoff())
        };
        let target = self.targets.first_token.or_else(learned)?;
        Some(target.max(self.targets.first_token_at_least))
    }

    /// When it must be sent to be on time, and when it is due once that has passed.
    pub(super) fn urgency(
        &self,
        timing: &Timing,
        work: u64,
        is_cold: bool,
    ) -> (Urgency, Option<Instant>) {
        let allowance = self.allowance(timing, work).unwrap_or_default();
        let needed = timing.time_for(timing.overhead() + work) + timing.handoff();
        let (due, due_if_late) = if is_cold {
            // A fixed target would give a huge prompt as many turns as a small one.
            (COLD_PATIENCE * allowance.max(2 * needed), None)
        } else {
            let if_late = PATIENCE * allowance.max(needed);
            (
                allowance.saturating_sub(needed),
                Some(self.arrived + if_late),
            )
        };
        let due = self.arrived + due;
        (Urgency { is_cold, due }, due_if_late)
    }

    pub(super) fn demand(&self, timing: &Timing, context: u64) -> Demand {
        Demand {
            context,
            higher_priorities: self
                .tenant
                .map_or(0, |tenant| tenant.standing.higher_priorities),
            in_prefill: 0,
            step_shares: (self.targets.strictest_gap).and_then(|gap| timing.step_shares(gap)),
        }
    }
}

/// Whether placing this prompt could push out prefixes that are worth more than it is.
pub(super) fn is_cold(size: PromptSize, timing: &Timing, is_reuse_common: bool) -> bool {
    is_reuse_common
        && size.cached < size.tokens / 2
        && size.uncached() >= timing.mean_tokens() / NEGLIGIBLE
        && timing.pace().is_some()
}

/// How many legs on each decode slot still wait for their prompts.
pub(super) fn legs_in_prefill(prefill: &SlotSet, decode: &SlotSet) -> u32 {
    let sample = &prefill.slots[..prefill.slots.len().min(SLOTS_SAMPLED)];
    let legs: usize = sample
        .iter()
        .map(|slot| slot.load.known_legs() as usize)
        .sum();
    (legs * prefill.slots.len()).div_ceil((sample.len() * decode.slots.len()).max(1)) as u32
}

/// What the queue keeps of a request. Any shard may read it.
pub(crate) struct Job {
    pub(super) suited: Suited<'static>,
    /// `None` unless the scheduler chooses its slot, in place of `cache_aware`.
    pub(super) homes: Option<Homes>,
    /// The decode slot that has most of its prompt, by its hash, and how much.
    pub(super) on_decode: Option<(u64, u64)>,
    /// Those that it could fetch a prefix from.
    pub(super) holders: Holders,
    /// `None` if it does not wait for decode.
    pub(super) demand: Option<Demand>,
    pub(super) gap: Option<Duration>,
    pub(super) outranks_others: bool,
    /// Set with its turn.
    pub(super) verdict: Verdict,
}

#[derive(Clone, Default)]
pub(super) enum Verdict {
    /// The policy chooses.
    #[default]
    Anywhere,
    On(Slot),
    /// The slot is to fetch a prefix first.
    Fetching(Slot, Box<Source>),
    /// This decode slot is to compute it, with no transfer.
    Alone(Slot),
}
