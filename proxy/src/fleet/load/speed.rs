//! Measures how fast each prefill worker computes, so that work on a slow one counts for more.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

/// The time of a leg with less work ahead of it is mostly overhead.
const MIN_WORK_OF_LEG: u64 = 1024;
/// A worker with less measured work than this counts as typical.
const MIN_MEASURED_WORK: u64 = 16 << 10;
/// At two steps a second, a measurement loses half its weight in about 20 s. A slow worker that gets
/// no traffic is therefore tried again.
const DECAY: u64 = 64;
/// Equal workers measure this far apart, because their queues and prompts differ.
const NOISE: f64 = 1.5;
const MAX_SLOWNESS: f64 = 8.0;

/// Decaying sums over a worker's prefill legs.
#[derive(Default)]
pub(crate) struct Speed {
    work: AtomicU64,
    micros: AtomicU64,
}

impl Speed {
    /// `work` is what the slot had left when the leg was sent, that leg included.
    pub fn record(&self, work: u64, took: Duration) {
        if work >= MIN_WORK_OF_LEG {
            self.work.fetch_add(work, Relaxed);
            self.micros.fetch_add(took.as_micros() as u64, Relaxed);
        }
    }

    /// Returns the microseconds for each unit of work, if enough was measured, and ages the sums.
    fn step(&self) -> Option<f64> {
        let [work, micros] =
            [&self.work, &self.micros].map(|sum| sum.fetch_sub(sum.load(Relaxed) / DECAY, Relaxed));
        (work >= MIN_MEASURED_WORK).then(|| micros.max(1) as f64 / work as f64)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Pace {
    /// `None` until enough has been measured.
    pub micros_per_unit: Option<f64>,
    /// How much longer the worker takes than a typical one.
    pub slowness: f64,
}

/// Compares each worker with the median of those that serve the same model. Each speed comes with a hash of its model.
pub(crate) fn compare<'a>(workers: impl Iterator<Item = (u64, &'a Speed)>) -> Vec<Pace> {
    let paces: Vec<_> = workers
        .map(|(model, speed)| (model, speed.step()))
        .collect();
    let mut by_model = HashMap::<_, Vec<_>>::new();
    for &(model, pace) in &paces {
        by_model.entry(model).or_default().extend(pace);
    }
    for paces in by_model.values_mut() {
        paces.sort_by(f64::total_cmp);
    }
    let with_slowness = |(model, pace): (u64, Option<f64>)| {
        let all = &by_model[&model];
        let ratio = pace.map_or(1.0, |pace| pace / all[(all.len() - 1) / 2]);
        let slowness = if ratio.max(ratio.recip()) < NOISE {
            1.0
        } else {
            ratio.clamp(MAX_SLOWNESS.recip(), MAX_SLOWNESS)
        };
        Pace {
            micros_per_unit: pace,
            slowness,
        }
    };
    paces.into_iter().map(with_slowness).collect()
}
