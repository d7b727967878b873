//! What the proxy learns about each model's workers and traffic, for the scheduler to go by.

mod fetches;
mod fit;
mod reuse;
mod timing;

use std::{sync::Mutex, time::Duration};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

pub(crate) use self::{
    fetches::{FetchSample, Fetches},
    reuse::Reuse,
    timing::{PrefillSample, PromptSize, Timing},
};
use crate::{fleet::Slot, util::lock};

/// With more models than this, all is learned anew.
const MAX_MODELS: usize = 1024;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Estimate {
    pub timing: Timing,
    pub reuse: Reuse,
    pub fetches: Fetches,
}

/// The key is the workers' family, which a model shares with its adapters.
#[derive(Default)]
pub(crate) struct Estimates(Mutex<HashMap<u64, Estimate>>);

impl Estimates {
    pub fn with<T>(&self, family: u64, use_it: impl FnOnce(&mut Estimate) -> T) -> T {
        let mut all = lock(&self.0);
        if all.len() > MAX_MODELS {
            all.clear();
        }
        use_it(all.entry(family).or_default())
    }

    pub fn of(&self, family: u64) -> Estimate {
        self.with(family, |estimate| estimate.clone())
    }

    pub(super) fn note_prefill(&self, slot: &Slot, mut sample: PrefillSample) {
        sample.took = sample.took.div_f64(slot.load.slowness());
        let ratio = self.with(
            slot.view.family,
            |Estimate {
                 timing, fetches, ..
             }| {
                fetches.note_prompt();
                timing.note_prefill(sample);
                timing.tokens_per_estimate()
            },
        );
        slot.load.cache.set_tokens_per_estimate(ratio);
    }

    pub fn note_fetch(&self, to: &Slot, sample: FetchSample) {
        self.with(to.view.family, |estimate| estimate.fetches.note(sample));
    }

    pub fn note_handoff(&self, decode: &Slot, took: Duration) {
        self.with(decode.view.family, |estimate| {
            estimate.timing.note_handoff(took)
        });
    }

    /// `gap` is the mean of a stream that has just ended. Its worker's steps were those of its busiest rank.
    pub fn note_gap(&self, decode: &Slot, gap: Duration) {
        let ranks = decode.worker().loads.iter();
        let busiest = ranks
            .max_by_key(|load| load.known_work())
            .unwrap_or(&decode.load);
        let (sequences, context) = (busiest.known_legs(), busiest.known_context());
        self.with(decode.view.family, |estimate| {
            estimate.timing.note_step(sequences, context, gap)
        });
    }

    pub(super) fn to_record(&self) -> Vec<(u64, Estimate)> {
        lock(&self.0).clone().into_iter().collect()
    }

    pub(super) fn add_record(&self, record: Vec<(u64, Estimate)>) {
        lock(&self.0).extend(record);
    }
}
