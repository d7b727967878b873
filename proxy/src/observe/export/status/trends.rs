//! Keeps samples from the last five minutes, so that the status page's charts are full when it
//! opens.

use std::{
    collections::{HashMap, VecDeque},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use tokio::time::Instant;

use super::document::Sample;
use crate::{
    fleet::{Fleet, Worker, WorkerId},
    observe::{SharedMetrics, shard::Totals},
};

const SAMPLES: usize = 150;
const SAMPLES_IN_A_MINUTE: usize = 30;

#[derive(Default)]
pub(crate) struct Trends {
    pub(super) samples: VecDeque<Sample>,
    workers: HashMap<WorkerId, WorkerTrend>,
    last: Option<(Instant, [u64; 9])>,
}

#[derive(Default)]
struct WorkerTrend {
    legs: VecDeque<u16>,
    /// Its count of failed legs at each sample of the last minute.
    failures: VecDeque<u64>,
}

/// Drops the oldest sample if there are `limit` already.
pub(super) fn push<T>(samples: &mut VecDeque<T>, sample: T, limit: usize) {
    if samples.len() == limit {
        samples.pop_front();
    }
    samples.push_back(sample);
}

impl Trends {
    /// `events` is the number of stream events that have been relayed since the start.
    pub fn sample(&mut self, shards: &[SharedMetrics], events: u64, fleet: &Fleet) {
        let sum = |total: fn(&Totals) -> &AtomicU64| {
            let values = shards.iter().map(|one| total(&one.totals).load(Relaxed));
            values.fold(0, u64::wrapping_add)
        };
        let totals = [
            sum(|totals| &totals.requests),
            sum(|totals| &totals.failures),
            events,
            sum(|totals| &totals.first_tokens),
            sum(|totals| &totals.first_token_micros),
            sum(|totals| &totals.prompt_tokens),
            sum(|totals| &totals.cached_tokens),
            sum(|totals| &totals.on_time),
            sum(|totals| &totals.with_target),
        ];
        let Some((then, before)) = self.last.replace((Instant::now(), totals)) else {
            return;
        };
        let seconds = then.elapsed().as_secs_f64();
        let [
            requests,
            failures,
            events,
            streams,
            micros,
            prompt,
            cached,
            met,
            targets,
        ] = std::array::from_fn(|at| totals[at].wrapping_sub(before[at]) as f64 / seconds);
        let sample = Sample {
            requests,
            failures,
            events,
            first_token_ms: (streams > 0.0).then(|| micros / streams / 1e3),
            hit_rate: (prompt > 0.0).then(|| cached / prompt),
            on_time: (targets > 0.0).then(|| met / targets),
        };
        push(&mut self.samples, sample, SAMPLES);

        let mut before = std::mem::take(&mut self.workers);
        for view in fleet.snapshot().views() {
            let worker = &view.worker;
            let mut trend = before.remove(&worker.id).unwrap_or_default();
            let legs = worker.open_legs().try_into().unwrap_or(u16::MAX);
            push(&mut trend.legs, legs, SAMPLES);
            let failures = worker.failures.load(Relaxed);
            push(&mut trend.failures, failures, SAMPLES_IN_A_MINUTE);
            self.workers.insert(worker.id, trend);
        }
    }

    pub(super) fn legs_of(&self, worker: &Worker) -> Vec<u16> {
        let trend = self.workers.get(&worker.id);
        trend.map_or(Vec::new(), |trend| trend.legs.clone().into())
    }

    /// The worker's legs that have failed in the last minute.
    pub(super) fn recent_failures_of(&self, worker: &Worker) -> u64 {
        let counts = self.workers.get(&worker.id).map(|trend| &trend.failures);
        let minute_ago = counts.filter(|counts| counts.len() == SAMPLES_IN_A_MINUTE);
        worker.failures.load(Relaxed) - minute_ago.map_or(0, |counts| counts[0])
    }
}
