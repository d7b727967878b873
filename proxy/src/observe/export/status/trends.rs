//! Keeps samples from the last five minutes, so that the status page's charts are full when it
//! opens.
//!
//! Each figure is a mean over 10 s. One that counts something rare goes back further, or it would
//! jump between nothing and several times its true rate.

use std::{
    collections::VecDeque,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use tokio::time::Instant;

use super::document::Sample;
use crate::observe::{SharedMetrics, shard::Totals};

/// Samples are two seconds apart.
pub(super) const SAMPLES: usize = 150;
const SHORTEST_WINDOW: usize = 5;
const LONGEST_WINDOW: usize = 15;
/// A window grows until it has this many of what it counts.
const ENOUGH: u64 = 20;

/// The sums of all shards at one time.
#[derive(Clone, Copy, Default)]
struct Counts {
    arrivals: u64,
    ends: u64,
    failures: u64,
    events: u64,
    first_tokens: u64,
    first_token_micros: u64,
    prompt_tokens: u64,
    cached_tokens: u64,
    on_time: u64,
    with_target: u64,
}

type Count = fn(&Counts) -> u64;

/// The counts at the two ends of a stretch of time.
struct Window<'a>(&'a (Instant, Counts), &'a (Instant, Counts));

/// The requests that have ended lately.
pub(super) struct Ends {
    pub since: Instant,
    pub all: u64,
    pub failed: u64,
}

pub(crate) struct Trends {
    pub(super) samples: VecDeque<Sample>,
    /// Those of the longest window, from the oldest to the latest. There is always one.
    counts: VecDeque<(Instant, Counts)>,
}

/// Drops the oldest sample if there are `limit` already.
pub(super) fn push<T>(samples: &mut VecDeque<T>, sample: T, limit: usize) {
    if samples.len() == limit {
        samples.pop_front();
    }
    samples.push_back(sample);
}

fn sum(shards: &[SharedMetrics], total: fn(&Totals) -> &AtomicU64) -> u64 {
    let values = shards.iter().map(|one| total(&one.totals).load(Relaxed));
    values.fold(0, u64::wrapping_add)
}

pub(super) fn open_requests(shards: &[SharedMetrics]) -> u64 {
    let ends = sum(shards, |totals| &totals.requests);
    sum(shards, |totals| &totals.arrivals).saturating_sub(ends)
}

impl Window<'_> {
    fn growth(&self, count: Count) -> u64 {
        count(&self.1.1).wrapping_sub(count(&self.0.1))
    }

    fn rate(&self, count: Count) -> f64 {
        self.growth(count) as f64 / (self.1.0 - self.0.0).as_secs_f64()
    }
}

impl Default for Trends {
    fn default() -> Self {
        Self {
            samples: VecDeque::new(),
            counts: [(Instant::now(), Counts::default())].into(),
        }
    }
}

impl Trends {
    /// `events` is the number of stream events that have been relayed since the start.
    pub fn sample(&mut self, shards: &[SharedMetrics], events: u64) {
        let counts = Counts {
            // Read before the ends, so that no request has failed without having ended.
            failures: sum(shards, |totals| &totals.failures),
            ends: sum(shards, |totals| &totals.requests),
            arrivals: sum(shards, |totals| &totals.arrivals),
            events,
            first_tokens: sum(shards, |totals| &totals.first_tokens),
            first_token_micros: sum(shards, |totals| &totals.first_token_micros),
            prompt_tokens: sum(shards, |totals| &totals.prompt_tokens),
            cached_tokens: sum(shards, |totals| &totals.cached_tokens),
            on_time: sum(shards, |totals| &totals.on_time),
            with_target: sum(shards, |totals| &totals.with_target),
        };
        self.add(Instant::now(), counts);
    }

    fn add(&mut self, now: Instant, counts: Counts) {
        push(&mut self.counts, (now, counts), LONGEST_WINDOW + 1);
        let rate = |count| self.window(count).rate(count);
        let mean = |part: Count, whole: Count| {
            let window = self.window(whole);
            let whole = window.growth(whole);
            (whole > 0).then(|| window.growth(part) as f64 / whole as f64)
        };
        let first_token = mean(|all| all.first_token_micros, |all| all.first_tokens);
        let sample = Sample {
            arrivals: Some(rate(|all| all.arrivals)),
            requests: rate(|all| all.ends),
            failures: self.window(|all| all.ends).rate(|all| all.failures),
            events: rate(|all| all.events),
            first_token_ms: first_token.map(|micros| micros / 1e3),
            hit_rate: mean(|all| all.cached_tokens, |all| all.prompt_tokens),
            on_time: mean(|all| all.on_time, |all| all.with_target),
        };
        push(&mut self.samples, sample, SAMPLES);
    }

    /// The shortest window that ends now and has enough of `count`, or else the longest.
    fn window(&self, count: Count) -> Window<'_> {
        let last = self.counts.len() - 1;
        let from = |start: usize| Window(&self.counts[start], &self.counts[last]);
        let mut windows = (0..=last.saturating_sub(SHORTEST_WINDOW)).rev().map(from);
        let full = windows.find(|window| window.growth(count) >= ENOUGH);
        full.unwrap_or(from(0))
    }

    pub(super) fn latest_ends(&self) -> Ends {
        let window = self.window(|all| all.ends);
        Ends {
            since: window.0.0,
            all: window.growth(|all| all.ends),
            failed: window.growth(|all| all.failures),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// The rate at each sample of two minutes, given the arrivals up to each second.
    fn rates(arrivals: impl Fn(u64) -> u64) -> Vec<f64> {
        let mut trends = Trends::default();
        let start = trends.counts[0].0;
        for second in (2..=120).step_by(2) {
            let counts = Counts {
                arrivals: arrivals(second),
                ..Counts::default()
            };
            trends.add(start + Duration::from_secs(second), counts);
        }
        let samples = trends.samples.iter();
        samples.map(|sample| sample.arrivals.unwrap()).collect()
    }

    #[test]
    fn a_rare_request_gives_a_steady_rate_and_a_busy_fleet_a_prompt_one() {
        assert_eq!(rates(|second| second / 5)[14..], [0.2; 46]);
        let for_the_second_half_minute = rates(|second| 5 * (second.clamp(30, 60) - 30));
        assert_eq!(for_the_second_half_minute[19..30], [5.0; 11]);
        assert_eq!(for_the_second_half_minute[44..], [0.0; 16]);
    }
}
