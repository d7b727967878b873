//! Says whether a prefill slot should be given a prompt now. Nothing can be reordered inside an engine's
//! queue, so a slot gets only what keeps it busy.

use std::time::Duration;

use crate::{
    fleet::{Load, Now, WORK_PER_LEG},
    routing::estimates::Timing,
    scheduler::queue::LOOK_EVERY,
};

/// vLLM's usual budget for one step. An engine is efficient only if short prompts can share a step.
const LEAST_BATCH: u64 = 8192;
/// A leg's overhead includes the wait for a step, so this grows to about two of the engine's own steps.
const OVERHEADS_IN_BATCH: u64 = 4;
/// An engine's pace varies, so the next prompt leaves when one part in this many of the last is left.
const LAST_PART: u64 = 16;
/// It also leaves early by one part in this many of its own work, which costs it little and spares the engine a pause.
const OWN_PART: u64 = 16;
/// A tokenizer takes about one part in this many of the time that prefill does.
const TOKENIZING_PART: u64 = 64;
const LOOKS_PER_PROMPT: u32 = 64;
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub(super) enum PrefillRoom {
    /// Nothing has been measured yet, or the slots serve whole requests.
    Unlimited,
    /// `--max-prefill-backlog-tokens`.
    Backlog(u64),
    Learned {
        /// How much work passes between a slot's nearing its end and the next prompt's reaching its engine.
        lead: u64,
        batch: u64,
    },
}

/// How often waiting requests are looked at.
pub(super) fn look_interval(timing: &Timing) -> Duration {
    (timing.time_for(timing.mean_work()) / LOOKS_PER_PROMPT).clamp(LOOK_EVERY, LONGEST_PAUSE)
}

impl PrefillRoom {
    pub fn new(max_backlog: Option<u32>, timing: Option<&Timing>) -> Self {
        match (max_backlog, timing.filter(|timing| timing.pace().is_some())) {
            (Some(limit), _) => Self::Backlog(limit.into()),
            (None, None) => Self::Unlimited,
            (None, Some(timing)) => Self::Learned {
                lead: timing.overhead() + timing.work_in(2 * look_interval(timing)),
                batch: LEAST_BATCH.max(OVERHEADS_IN_BATCH * timing.overhead()),
            },
        }
    }

    /// `tokens` is the prompt's length, and `work` what it would take on this slot.
    pub fn admits(self, load: &Load, tokens: u64, work: u64, now: Now) -> bool {
        match self {
            Self::Unlimited => true,
            Self::Backlog(limit) => load.backlog() < limit,
            Self::Learned { lead, batch } => {
                let lead = lead
                    + load.known_work() / LAST_PART
                    + work / OWN_PART
                    + tokens / TOKENIZING_PART;
                (u64::from(load.known_legs()) + 1) * (work + WORK_PER_LEG) <= batch
                    || load.known_work_left(now) <= lead
                    || load.is_long_overdue(now)
            }
        }
    }
}
