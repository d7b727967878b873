//! Learns how long a model's prompts and decode steps take. Times are in microseconds.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::fit::Fit;

/// A leg costs as much as 256 tokens, and a context of 256k doubles a token's cost.
const PREFILL_PRIOR: [f64; 3] = [256.0, 1.0, 1.0 / 262_144.0];
/// A step costs as much as 128 sequences, and a sequence as much as 4,096 tokens of context.
const STEP_PRIOR: [f64; 3] = [128.0, 1.0, 1.0 / 4096.0];
/// A sample counts fully only if its new tokens are well over one part in this many of its cached ones.
const DOUBTFUL_PART: u64 = 4;
const PROMPTS_AVERAGED: u32 = 256;

/// A prompt on one slot, in estimated tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct PromptSize {
    pub tokens: u64,
    pub cached: u64,
}

/// One prefill leg that has been answered.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PrefillSample {
    pub size: PromptSize,
    /// The work that the slot had left before it.
    pub ahead: u64,
    pub took: Duration,
    /// Prefill's count of its tokens, or 0.
    pub counted: u64,
}

impl PromptSize {
    pub fn uncached(self) -> u64 {
        self.tokens.saturating_sub(self.cached)
    }

    /// Each new token attends to all before it.
    pub fn attended_pairs(self) -> f64 {
        self.uncached() as f64 * (self.tokens + self.cached) as f64 / 2.0
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Timing {
    /// By legs, tokens and attended pairs.
    prefill: Fit,
    /// By steps, sequences and tokens of context.
    step: Fit,
    prompts: u32,
    /// The means of recent prompts: their estimated length, their work, and the length that prefill gave.
    mean_tokens: f64,
    mean_work: f64,
    mean_counted: f64,
    /// From prefill's answer to the first token, when decode is not busy.
    handoff: f64,
}

impl Timing {
    pub(super) fn note_prefill(&mut self, sample: PrefillSample) {
        let PrefillSample {
            size,
            ahead,
            took,
            counted,
        } = sample;
        let amounts = [1.0, (ahead + size.uncached()) as f64, size.attended_pairs()];
        // A match ends at a block of the index, so a turn that adds little may have far fewer new tokens than it seems.
        let doubtful = (size.cached / DOUBTFUL_PART) as f64;
        let trust = (size.uncached() as f64 / (size.uncached() as f64 + doubtful + 1.0)).powi(2);
        self.prefill
            .learn(PREFILL_PRIOR, amounts, micros(took), trust);
        self.prompts = PROMPTS_AVERAGED.min(self.prompts + 1);
        let (work, step) = (self.work(size), f64::from(self.prompts).recip());
        let counted = if counted > 0 {
            counted.min(8 * size.tokens)
        } else {
            size.tokens
        };
        self.mean_tokens += step * (size.tokens as f64 - self.mean_tokens);
        self.mean_work += step * (work as f64 - self.mean_work);
        self.mean_counted += step * (counted as f64 - self.mean_counted);
    }

    /// It falls quickly and rises slowly, so that it leaves out decode's queue.
    pub(super) fn note_handoff(&mut self, took: Duration) {
        let took = micros(took);
        self.handoff = match self.handoff {
            0.0 => took,
            known if took < known => known + (took - known) / 4.0,
            known => known * (1.0 + 1.0 / 64.0),
        };
    }

    pub(super) fn note_step(&mut self, sequences: u32, context: u64, took: Duration) {
        let amounts = [1.0, sequences.into(), context as f64];
        self.step.learn(STEP_PRIOR, amounts, micros(took), 1.0);
    }

    /// The time for a unit of work, once prefill has been measured.
    pub fn pace(&self) -> Option<f64> {
        self.prefill.weights().map(|[_, per_token, _]| per_token)
    }

    pub fn time_for(&self, work: u64) -> Duration {
        Duration::from_micros((work as f64 * self.pace().unwrap_or(0.0)) as u64)
    }

    pub fn work_in(&self, time: Duration) -> u64 {
        self.pace().map_or(0, |pace| (micros(time) / pace) as u64)
    }

    /// A prompt's uncached tokens, weighed by their context.
    pub fn work(&self, size: PromptSize) -> u64 {
        size.uncached() + (self.attention() * size.attended_pairs()) as u64
    }

    /// The work of one attended pair.
    pub fn attention(&self) -> f64 {
        (self.prefill.weights()).map_or(0.0, |[_, per_token, per_pair]| per_pair / per_token)
    }

    /// What a leg costs beyond its work: the network, the API server, and the step that it must wait for.
    pub fn overhead(&self) -> u64 {
        (self.prefill.weights()).map_or(0, |[per_leg, per_token, _]| (per_leg / per_token) as u64)
    }

    pub fn mean_tokens(&self) -> u64 {
        self.mean_tokens as u64
    }

    pub fn mean_work(&self) -> u64 {
        self.mean_work as u64
    }

    /// How many of the engine's tokens an estimated one makes.
    pub fn tokens_per_estimate(&self) -> f64 {
        ((self.mean_counted + 1.0) / (self.mean_tokens + 1.0)).clamp(0.25, 4.0)
    }

    pub fn handoff(&self) -> Duration {
        Duration::from_micros(self.handoff as u64)
    }

    /// See `Demand::step_shares`. It is `None` if even an empty step would be too slow.
    pub fn step_shares(&self, target: Duration) -> Option<[f64; 2]> {
        let [per_step, per_sequence, per_token] = self.step.weights()?;
        let spare = micros(target) - per_step;
        (spare > 0.0).then(|| [per_sequence / spare, per_token / spare])
    }
}

fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}
