//! What a worker's answers to two fixed requests show of its weights and of its chat template.
//!
//! A path says nothing: new weights arrive under the old one, and equal weights under two.

use std::{num::NonZeroU16, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::util::hash;

/// Later tokens of the prompt are not compared.
const MAX_TOKENS: usize = 64;
/// The mean difference between two workers' margins, in hundredths, that counts as other weights.
/// `docs/internals/measurements.md` has the measurements.
const TOLERANCE: usize = 25;
/// Logits on a finer grid than this many binary places count as having full precision.
const MAX_PLACES: u8 = 15;
/// What float32 loses in a log-probability.
const ROUNDING: f64 = 4e-6;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Weights {
    /// How far each of the prompt's tokens lay below the likeliest one, in hundredths. Unlike a
    /// log-probability, this does not depend on the worker's `--logprobs-mode`.
    margins: Arc<[u16]>,
    /// How many binary places the logits have. vLLM shows its `--dtype` in no other way.
    places: u8,
}

impl Weights {
    /// `logprobs` is that member of a completion which echoes its prompt and adds one token.
    pub fn read(logprobs: &Value) -> Option<Self> {
        let own = logprobs["token_logprobs"].as_array()?;
        let likeliest = logprobs["top_logprobs"].as_array()?;
        let (mut margins, mut places) = (Vec::new(), Vec::new());
        // The first token has no score, and the last was sampled.
        let (_, prompt) = own.split_last()?;
        for (own, top) in prompt.iter().zip(likeliest).skip(1).take(MAX_TOKENS) {
            let top = top.as_object()?.values();
            let top: Vec<_> = top.filter_map(Value::as_f64).collect();
            let best = top.iter().copied().reduce(f64::max)?;
            margins.push(((best - own.as_f64()?) * 100.0).round() as u16);
            places.push(top.iter().map(|other| places_of(best - other)).max()?);
        }
        places.sort_unstable();
        Some(Self {
            places: *places.get(places.len() / 2)?,
            margins: margins.into(),
        })
    }

    pub fn agrees_with(&self, other: &Self) -> bool {
        let pairs = self.margins.iter().zip(&*other.margins);
        let distance: usize = pairs.map(|(a, b)| usize::from(a.abs_diff(*b))).sum();
        self.margins.len() == other.margins.len() && distance <= TOLERANCE * self.margins.len()
    }

    /// bfloat16 has three places fewer than float16. Rounding alone can make a difference of one.
    pub(super) fn has_precision_of(&self, other: &Self) -> bool {
        self.places.abs_diff(other.places) < 2
    }
}

fn places_of(difference: f64) -> u8 {
    let is_on_grid = |&places: &u8| {
        let step = 0.5_f64.powi(places.into());
        (difference - (difference / step).round() * step).abs() <= ROUNDING
    };
    (0..MAX_PLACES).find(is_on_grid).unwrap_or(MAX_PLACES)
}

/// A `system_fingerprint` is like `vllm-0.36.0-tp2-3f60f830`, and leaves out a TP size of 1.
pub(crate) fn tp_size_in(system_fingerprint: &str) -> Option<NonZeroU16> {
    let mut words = system_fingerprint.strip_prefix("vllm-")?.split('-');
    let size = words.find_map(|word| word.strip_prefix("tp")?.parse().ok());
    size.or(Some(NonZeroU16::MIN))
}

/// What a worker's template makes of a chat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Rendering {
    /// A hash of the ids.
    Fixed(u64),
    /// It prints the time of day, so no two legs are sure to have one prompt.
    Timed,
}

impl Rendering {
    /// `answer` is that of `/tokenize`, for a chat that has no time of day in it.
    pub fn read(answer: &Value) -> Option<Self> {
        let tokens = answer["tokens"].as_array()?;
        let ids = tokens.iter().filter_map(Value::as_u64);
        let pieces = answer["token_strs"].as_array().into_iter().flatten();
        let text: String = pieces.filter_map(Value::as_str).collect();
        let is_time = |text: &[u8]| matches!(text, [b'0'..=b'9', b':', b'0'..=b'5', b'0'..=b'9']);
        Some(if text.as_bytes().windows(4).any(is_time) {
            Self::Timed
        } else {
            Self::Fixed(ids.fold(hash::of(b"ids"), hash::join))
        })
    }
}

#[cfg(test)]
impl Weights {
    /// The answer of a model whose logits follow from `seed`, lie between 8 and 16, and are rounded
    /// to this many places. `noise` is the most that another kernel adds to each.
    pub fn for_test(seed: u64, noise: f64, places: i32) -> Self {
        let (mut model, mut kernel) = (fastrand::Rng::with_seed(seed), fastrand::Rng::with_seed(7));
        let scale = 2_f64.powi(places);
        let top = (0..32).map(|_| {
            let total = 20.0 + kernel.f64();
            let logprob = |name: &str| {
                let logit = 8.0 + 8.0 * model.f64() + noise * kernel.f64();
                let logprob = ((logit * scale).round() / scale - total) as f32;
                (name.to_owned(), f64::from(logprob))
            };
            Value::from_iter(["own", "a", "b", "c"].map(logprob))
        });
        let top: Vec<_> = top.collect();
        let own: Vec<_> = top.iter().map(|top| &top["own"]).collect();
        Self::read(&serde_json::json!({"token_logprobs": own, "top_logprobs": top})).unwrap()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn noise_and_rounding_are_not_other_weights_but_the_rounding_shows() {
        let [bfloat16, float16, float32] =
            [4, 7, 20].map(|places| Weights::for_test(1, 0.0, places));
        let noisy = Weights::for_test(1, 0.2, 4);
        assert!(bfloat16.agrees_with(&noisy) && bfloat16.has_precision_of(&noisy));
        for (one, other) in [
            (&bfloat16, &float16),
            (&bfloat16, &float32),
            (&float16, &float32),
        ] {
            assert!(one.agrees_with(other) && !one.has_precision_of(other));
        }
        assert!(!bfloat16.agrees_with(&Weights::for_test(2, 0.0, 4)));
    }

    #[test]
    fn an_answer_without_the_prompts_scores_is_no_evidence() {
        for logprobs in [
            json!(null),
            json!({"token_logprobs": [], "top_logprobs": []}),
            json!({"token_logprobs": [-1.0], "top_logprobs": [{"a": -1.0}]}),
            json!({"token_logprobs": [null, null, -1.0], "top_logprobs": [null, null, {}]}),
        ] {
            assert_eq!(Weights::read(&logprobs), None, "{logprobs}");
        }
    }

    #[test]
    fn a_date_is_a_fixed_rendering_and_a_time_of_day_is_not() {
        let read = |pieces| Rendering::read(&json!({"tokens": [1], "token_strs": pieces}));
        assert!(matches!(
            read(["Date:", "2026-12", "-31"]),
            Some(Rendering::Fixed(_))
        ));
        assert_eq!(read(["at 9", ":", "41"]), Some(Rendering::Timed));
    }
}
