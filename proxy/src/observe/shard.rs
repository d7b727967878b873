//! Holds the metrics that one shard records, and the part of them that the control thread reads.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use metrics::{Counter, Histogram};

use super::{
    Awaiting,
    failures::RecentFailures,
    gaps::GapRecorder,
    handles::Handles,
    series,
    waiting::{LongestWaits, WaitingRequests},
};
use crate::{
    error::{Error, Outcome},
    util::lock,
};

/// Sums since the start, from which the status page draws its trends.
#[derive(Default)]
pub(crate) struct Totals {
    /// The requests that have come, and those that have ended.
    pub arrivals: AtomicU64,
    pub requests: AtomicU64,
    pub failures: AtomicU64,
    pub first_tokens: AtomicU64,
    pub first_token_micros: AtomicU64,
    /// The targets that streams have met, and all that they had.
    pub on_time: AtomicU64,
    pub with_target: AtomicU64,
    /// Prefill's own counts.
    pub prompt_tokens: AtomicU64,
    pub cached_tokens: AtomicU64,
}

/// The part of a shard's metrics that the control thread reads.
#[derive(Clone, Default)]
pub(crate) struct SharedMetrics {
    pub gaps: Arc<GapRecorder>,
    waits: LongestWaits,
    pub totals: Arc<Totals>,
    pub failures: Arc<RecentFailures>,
}

impl SharedMetrics {
    /// With a `worker`, only the legs that wait for that one count.
    pub fn longest_wait(shards: &[Self], awaiting: Awaiting, worker: Option<u64>) -> Duration {
        let longest = |shard: &Self| lock(&shard.waits).get(&(awaiting, worker)).copied();
        shards.iter().filter_map(longest).max().unwrap_or_default()
    }
}

pub(crate) struct ShardMetrics {
    pub gaps: Arc<GapRecorder>,
    pub waiting: WaitingRequests,
    pub failures: Arc<RecentFailures>,
    pub placements: Handles<Counter>,
    pub waits: Handles<Counter>,
    on_time: Handles<Counter>,
    pub prompt_tokens: Handles<Counter>,
    pub prefill_duration: Histogram,
    pub phases: Handles<Histogram>,
    prefill_cached_tokens: Handles<Counter>,
    first_token: Histogram,
    requests: Handles<Counter>,
    durations: Handles<Histogram>,
    pd_requests: Handles<Counter>,
    pd_durations: Handles<Histogram>,
    totals: Arc<Totals>,
}

impl ShardMetrics {
    pub fn new(shared: SharedMetrics) -> Self {
        Self {
            gaps: shared.gaps,
            waiting: WaitingRequests::new(shared.waits),
            failures: shared.failures,
            placements: Handles::new(series::PLACEMENTS, &["role", "reason"]),
            waits: Handles::new(series::WAITS, &["reason"]),
            on_time: Handles::new(series::TARGETS, &["target", "result"]),
            prompt_tokens: Handles::new(series::PROMPT_TOKENS, &["expected"]),
            prefill_duration: metrics::histogram!(series::PREFILL_DURATION),
            phases: Handles::new(series::FIRST_TOKEN_PHASE, &["phase"]),
            prefill_cached_tokens: Handles::new(series::PREFILL_CACHED_TOKENS, &["source"]),
            first_token: metrics::histogram!(series::FIRST_TOKEN),
            requests: Handles::new(series::REQUESTS, &["route", "outcome"]),
            durations: Handles::new(series::REQUEST_DURATION, &["route"]),
            pd_requests: Handles::new(series::PD_REQUESTS, &["route"]),
            pd_durations: Handles::new(series::PD_DURATION, &["route"]),
            totals: shared.totals,
        }
    }

    pub fn request_arrived(&self) {
        self.totals.arrivals.fetch_add(1, Relaxed);
    }

    pub fn first_token(&self, waited: Duration) {
        self.first_token.record(waited);
        self.totals.first_tokens.fetch_add(1, Relaxed);
        let micros = waited.as_micros() as u64;
        self.totals.first_token_micros.fetch_add(micros, Relaxed);
    }

    pub fn on_time(&self, target: &'static str, is_met: bool) {
        self.on_time
            .add(&[target, if is_met { "met" } else { "missed" }], 1);
        self.totals.on_time.fetch_add(is_met.into(), Relaxed);
        self.totals.with_target.fetch_add(1, Relaxed);
    }

    /// The counts are added together, so that they always cover the same requests.
    pub fn prefill_hits(&self, predicted: u64, actual: u64, prompt: Option<u64>) {
        if let Some(prompt) = prompt {
            self.totals.prompt_tokens.fetch_add(prompt, Relaxed);
            let cached = actual.min(prompt);
            self.totals.cached_tokens.fetch_add(cached, Relaxed);
        }
        self.prefill_cached_tokens.add(&["predicted"], predicted);
        self.prefill_cached_tokens.add(&["actual"], actual);
    }

    pub fn request_ended(
        &self,
        route: &'static str,
        outcome: Outcome,
        length: Duration,
        is_forwarded: bool,
    ) {
        self.requests.add(&[route, outcome.label()], 1);
        self.durations.record(&[route], length);
        if is_forwarded {
            self.totals.requests.fetch_add(1, Relaxed);
            if outcome.is_our_failure() {
                self.totals.failures.fetch_add(1, Relaxed);
            }
        }
    }

    pub fn as_vllm_router(&self, route: &'static str, waited: Duration, error: Option<&Error>) {
        self.pd_requests.add(&[route], 1);
        self.pd_durations.record(&[route], waited);
        let error_type = match error {
            None => return,
            Some(Error::Leg { fault, .. }) => fault.label(),
            Some(_) => "server_selection",
        };
        metrics::counter!(series::PD_ERRORS, "error_type" => error_type).increment(1);
    }
}
