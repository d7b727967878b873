//! Keeps samples from the last five minutes, so that the status page's charts are full when it
//! opens.

use std::{
    collections::{HashMap, VecDeque},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{
    fleet::{Fleet, WorkerId},
    telemetry::SharedMetrics,
};

const SAMPLES: usize = 150;

/// Rates are per second.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Sample {
    pub requests: f64,
    pub failures: f64,
    pub events: f64,
    /// The mean time to a first token, if any stream began.
    pub first_token_ms: Option<f64>,
}

#[derive(Default)]
pub(crate) struct Trends {
    pub(super) samples: VecDeque<Sample>,
    pub(super) legs: HashMap<WorkerId, VecDeque<u16>>,
    last: Option<(Instant, [u64; 5])>,
}

fn push<T>(samples: &mut VecDeque<T>, sample: T) {
    if samples.len() == SAMPLES {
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
                .sum::<u64>()
        };
        let totals = [
            sum(|shard| &shard.totals.requests),
            sum(|shard| &shard.totals.failures),
            events,
            sum(|shard| &shard.totals.first_tokens),
            sum(|shard| &shard.totals.first_token_micros),
        ];
        let Some((then, before)) = self.last.replace((Instant::now(), totals)) else {
            return;
        };
        let rate =
            |index: usize| (totals[index] - before[index]) as f64 / then.elapsed().as_secs_f64();
        let first_token_ms = (totals[3] > before[3]).then(|| rate(4) / rate(3) / 1e3);
        push(
            &mut self.samples,
            Sample {
                requests: rate(0),
                failures: rate(1),
                events: rate(2),
                first_token_ms,
            },
        );

        let mut before = std::mem::take(&mut self.legs);
        for member in fleet.snapshot().members() {
            let mut legs = before.remove(&member.worker.id).unwrap_or_default();
            push(
                &mut legs,
                member.worker.open_legs().try_into().unwrap_or(u16::MAX),
            );
            self.legs.insert(member.worker.id, legs);
        }
    }
}
