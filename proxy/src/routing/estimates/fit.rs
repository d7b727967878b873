//! Fits a time to a sum of three costs, one sample at a time.
//!
//! Each weight is multiplied by a bounded factor, in proportion to its part in the prediction. Unlike least
//! squares, that keeps weights positive, needs no units, and lets no stalled leg throw the fit far off.

use std::array::from_fn;

use serde::{Deserialize, Serialize};

const SAMPLES_NEEDED: u32 = 8;
/// How far a sample moves a fit that has had many.
const LEAST_STEP: f64 = 0.125;
/// How far the weights may stray from the prior's proportions. A weight near 0 could never grow again.
const MAX_STRAY: f64 = 1024.0;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Fit {
    weights: [f64; 3],
    samples: u32,
}

impl Fit {
    /// `None` until there have been enough samples.
    pub fn weights(&self) -> Option<[f64; 3]> {
        (self.samples >= SAMPLES_NEEDED).then_some(self.weights)
    }

    /// `prior` gives the proportions that the weights start from. `trust`, up to 1, is how much the sample counts
    /// for all weights but the first.
    pub fn learn(&mut self, prior: [f64; 3], amounts: [f64; 3], time: f64, trust: f64) {
        let weights = if self.samples == 0 {
            prior
        } else {
            self.weights
        };
        let parts: [f64; 3] = from_fn(|at| weights[at] * amounts[at]);
        let (predicted, time) = (parts.iter().sum::<f64>(), time.max(1.0));
        if self.samples == 0 {
            self.weights = prior.map(|weight| weight * time / predicted);
        } else {
            let step = LEAST_STEP.max(4.0 / (4.0 + f64::from(self.samples)));
            let error = step * (time - predicted) / (time + predicted);
            let changes: [f64; 3] =
                from_fn(|at| error * parts[at] / predicted * [1.0, trust, trust][at]);
            let moved: [f64; 3] =
                from_fn(|at| weights[at] * (1.0 + changes[at]) / (1.0 - changes[at]));
            let highest = (0..3).map(|at| moved[at] / prior[at]).fold(0.0, f64::max);
            self.weights = from_fn(|at| moved[at].max(prior[at] * highest / MAX_STRAY));
        }
        self.samples = self.samples.saturating_add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_the_weights_at_any_speed_although_some_samples_are_far_off() {
        for speed in [0.001, 1.0, 1000.0] {
            let truth = [4000.0, 5.0, 0.05].map(|weight| weight * speed);
            let (mut fit, mut rng) = (Fit::default(), fastrand::Rng::with_seed(1));
            for sample in 1..=2010 {
                let tokens = 10_f64.powf(1.0 + 3.0 * rng.f64());
                let amounts = [1.0, tokens, tokens * 400.0 * rng.f64()];
                let time: f64 = (0..3).map(|at| truth[at] * amounts[at]).sum();
                let stall = if sample % 50 == 0 { 100.0 } else { 1.0 };
                fit.learn([100.0, 1.0, 0.001], amounts, time * stall, 1.0);
            }
            for (found, truth) in fit.weights().unwrap().into_iter().zip(truth) {
                assert!(
                    (0.8..1.25).contains(&(found / truth)),
                    "{found} for {truth}"
                );
            }
        }
    }
}
