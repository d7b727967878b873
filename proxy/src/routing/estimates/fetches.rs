//! Learns what it costs to fetch a prefix from another worker.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Timing, fit::Fit};

/// In units of work, for a fetch, a fetched token and a token of the prompt, which two more workers tokenize.
const PRIOR: [f64; 3] = [512.0, 1.0 / 64.0, 1.0 / 128.0];
/// A source computes at least its last block.
const LEAST_ON_SOURCE: f64 = 16.0;
/// After this many prompts with no fetch, the cost is forgotten. Otherwise a bad spell would end fetching for good.
const FORGET_AFTER: u32 = 1024;

/// One fetch that has ended. Lengths are estimates.
#[derive(Clone, Copy)]
pub(crate) struct FetchSample {
    pub fetched: u64,
    pub prompt: u64,
    /// Without the wait for the source's other work. If it failed, this includes the time that it was to save.
    pub took: Duration,
    /// The tokens that a decode worker computed as the source.
    pub computed_on_decode: Option<u64>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Fetches {
    time: Fit,
    computed_on_decode: f64,
    prompts_since: u32,
}

fn amounts(fetched: u64, prompt: u64) -> [f64; 3] {
    [1.0, fetched as f64, prompt as f64]
}

impl Fetches {
    pub fn note(&mut self, sample: FetchSample) {
        let micros = sample.took.as_secs_f64() * 1e6;
        (self.time).learn(PRIOR, amounts(sample.fetched, sample.prompt), micros, 1.0);
        if let Some(computed) = sample.computed_on_decode {
            self.computed_on_decode += (computed as f64 - self.computed_on_decode) / 8.0;
        }
        self.prompts_since = 0;
    }

    pub(super) fn note_prompt(&mut self) {
        self.prompts_since += 1;
        if self.prompts_since >= FORGET_AFTER {
            *self = Self::default();
        }
    }

    pub fn is_measured(&self) -> bool {
        self.time.weights().is_some()
    }

    /// How long a fetch takes, as the work that prefill would do meanwhile.
    pub fn work(&self, fetched: u64, prompt: u64, timing: &Timing) -> u64 {
        let sum = |weights: [f64; 3]| {
            let parts = weights.into_iter().zip(amounts(fetched, prompt));
            parts.map(|(weight, amount)| weight * amount).sum::<f64>()
        };
        match self.time.weights().zip(timing.pace()) {
            Some((weights, pace)) => (sum(weights) / pace) as u64,
            None => sum(PRIOR) as u64,
        }
    }

    /// The tokens that decode is expected to compute as a source.
    pub fn tokens_on_decode(&self) -> u64 {
        self.computed_on_decode.max(LEAST_ON_SOURCE) as u64
    }
}
