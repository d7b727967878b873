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
    observe::shard::SharedMetrics,
};

const SAMPLES: usize = 150;
const SAMPLES_IN_A_MINUTE: usize = 30;

#[derive(Default)]
pub(crate) struct Trends {
    pub(super) samples: VecDeque<Sample>,
    workers: HashMap<WorkerId, WorkerTrend>,
    last: Option<(Instant, [u64; 7])>,
}

#[derive(Default)]
struct WorkerTrend {
    legs: VecDeque<u16>,
    /// Its count of failed legs at each sample of the last minute.
    failures: VecDeque<u64>,
}

fn push<T>(samples: &mut VecDeque<T>, sample: T, limit: usize) {
    if samples.len() == limit {
        samples.pop_front();
    }
    samples.push_back(sample);
}

impl Trends {
    /// `events` is the number of stream events that have been relayed since the start.
    pub fn sample(&mut self, shards: &[SharedMetrics], events: u64, fleet: &Fleet) {
        let sum = |total: fn(&SharedMetrics) -> &AtomicU64| {
            shards
                .iter()
                .map(|shard| total(shard).load(Relaxed))
                .fold(0, u64::wrapping_add)
        };
        let totals = [
            sum(|shard| &shard.totals.requests),
            sum(|shard| &shard.totals.failures),
            events,
            sum(|shard| &shard.totals.first_tokens),
            sum(|shard| &shard.totals.first_token_micros),
            sum(|shard| &shard.totals.prompt_tokens),
            sum(|shard| &shard.totals.cached_tokens),
        ];
        let Some((then, before)) = self.last.replace((Instant::now(), totals)) else {
            return;
        };
        let rate = |index: usize| {
            totals[index].wrapping_sub(before[index]) as f64 / then.elapsed().as_secs_f64()
        };
        let first_token_ms = (totals[3] > before[3]).then(|| rate(4) / rate(3) / 1e3);
        let sample = Sample {
            requests: rate(0),
            failures: rate(1),
            events: rate(2),
            first_token_ms,
            hit_rate: (totals[5] > before[5]).then(|| rate(6) / rate(5)),
        };
        push(&mut self.samples, sample, SAMPLES);

        let mut before = std::mem::take(&mut self.workers);
        for view in fleet.snapshot().views() {
            let worker = &view.worker;
            let mut trend = before.remove(&worker.id).unwrap_or_default();
            let legs = worker.open_legs().try_into().unwrap_or(u16::MAX);
            push(&mut trend.legs, legs, SAMPLES);
            push(
                &mut trend.failures,
                worker.failures.load(Relaxed),
                SAMPLES_IN_A_MINUTE,
            );
            self.workers.insert(worker.id, trend);
        }
    }

    pub(super) fn legs_of(&self, worker: &Worker) -> Vec<u16> {
        let trend = self.workers.get(&worker.id);
        trend
            .map(|trend| trend.legs.iter().copied().collect())
            .unwrap_or_default()
    }

    /// The worker's legs that have failed in the last minute.
    pub(super) fn recent_failures_of(&self, worker: &Worker) -> u64 {
        let counts = self.workers.get(&worker.id).map(|trend| &trend.failures);
        let minute_ago = counts.filter(|counts| counts.len() == SAMPLES_IN_A_MINUTE);
        worker.failures.load(Relaxed) - minute_ago.map_or(0, |counts| counts[0])
    }
}
