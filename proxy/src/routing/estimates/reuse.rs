//! Learns how soon prefixes come back, and so how likely it is that an idle one still will.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Each bin's gaps are 1.41 times the last one's. They run from a millisecond to over four hours.
const BINS: usize = 48;
/// After this many prompts, all counts are halved.
const HALF_LIFE: u32 = 512;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Reuse {
    prompts: u32,
    /// The tokens of all prompts, and of those the ones that had been sent before.
    sent: f32,
    repeated: f32,
    /// The repeated tokens' gaps, summed, in seconds.
    gap_sum: f32,
    /// The repeated tokens by their gap. serde takes no array of more than 32.
    by_gap: [[f32; BINS / 2]; 2],
}

impl Default for Reuse {
    fn default() -> Self {
        Self {
            prompts: 0,
            sent: 0.0,
            repeated: 0.0,
            gap_sum: 0.0,
            by_gap: [[0.0; _]; _],
        }
    }
}

fn bin_of(gap: Duration) -> usize {
    let millis = gap.as_millis().max(1);
    ((millis * millis).ilog2() as usize).min(BINS - 1)
}

impl Reuse {
    /// `repeated` are the prompt's parts that were sent before, each with the time since then.
    pub fn note_prompt(&mut self, tokens: u64, repeated: &[(u64, Duration)]) {
        self.sent += tokens as f32;
        for &(tokens, gap) in repeated {
            self.repeated += tokens as f32;
            self.gap_sum += tokens as f32 * gap.as_secs_f32();
            self.by_gap.as_flattened_mut()[bin_of(gap)] += tokens as f32;
        }
        self.prompts += 1;
        if self.prompts >= HALF_LIFE {
            self.prompts = 0;
            let totals = [&mut self.sent, &mut self.repeated, &mut self.gap_sum];
            for count in totals.into_iter().chain(self.by_gap.as_flattened_mut()) {
                *count /= 2.0;
            }
        }
    }

    /// Whether most tokens come back. If not, no token is ever more likely to than not.
    pub fn is_common(&self) -> bool {
        self.repeated > self.sent / 2.0
    }

    pub fn mean_gap(&self) -> Duration {
        Duration::try_from_secs_f32(self.gap_sum / self.repeated).unwrap_or_default()
    }

    /// The chance that a token which has been unused for this long is used again.
    pub fn chance_after(&self, idle: Duration) -> f64 {
        let bins = &self.by_gap.as_flattened()[bin_of(idle)..];
        let later = bins.iter().sum::<f32>() - bins[0] / 2.0;
        let never = (self.sent - self.repeated).max(1.0);
        (later / (later + never)).into()
    }

    /// How many of these tokens, each part idle for its own time, would have been used again.
    pub fn expected_hits(&self, parts: impl Iterator<Item = (u64, Duration)>) -> u64 {
        let hits = parts.map(|(tokens, idle)| tokens as f64 * self.chance_after(idle));
        hits.sum::<f64>() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_likely_to_come_back_only_until_its_usual_gap_has_passed() {
        let (mut reuse, seconds) = (Reuse::default(), Duration::from_secs);
        for _ in 0..2000 {
            reuse.note_prompt(1000, &[(500, Duration::ZERO), (400, seconds(20))]);
        }
        let percent = [5, 60].map(|idle| (100.0 * reuse.chance_after(seconds(idle))).round());
        assert_eq!((reuse.is_common(), percent), (true, [80.0, 0.0]));
        for _ in 0..2000 {
            reuse.note_prompt(1000, &[]);
        }
        assert!(!reuse.is_common());
    }
}
