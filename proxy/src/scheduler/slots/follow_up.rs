//! Decides whether a turn that would wait for prefill should be computed by the decode slot that has its prefix.

use std::time::Duration;

use crate::{fleet::Slot, routing::estimates::Timing};

/// The steps in which decode computes a prompt are slow for every sequence of its worker, on all ranks. So it
/// does that only if their delays together are less than the wait that is saved. `work` is the prompt's on
/// decode, `on_prefill` the wait and the work there, and `gap` the longest pause that those sequences were promised.
pub(super) fn is_better_alone(
    decode: &Slot,
    work: u64,
    on_prefill: u64,
    gap: Option<Duration>,
    timing: &Timing,
) -> bool {
    let ranks = &decode.worker().loads;
    let sequences: u64 = ranks.iter().map(|load| u64::from(load.requests())).sum();
    let keeps_promise = sequences == 0 || gap.is_none_or(|gap| timing.time_for(work) < gap);
    keeps_promise
        && ranks.iter().all(|load| load.backlog() == 0)
        && work * (sequences + 1) < on_prefill
}
