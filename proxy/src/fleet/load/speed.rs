//! Measures how fast each prefill worker computes, so that work on a slow one counts for more.

use std::{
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
    pub(super) fn step(&self) -> Option<f64> {
        let [work, micros] =
            [&self.work, &self.micros].map(|sum| sum.fetch_sub(sum.load(Relaxed) / DECAY, Relaxed));
        (work >= MIN_MEASURED_WORK).then(|| micros.max(1) as f64 / work as f64)
    }
}

/// How much longer a worker takes than the median of `sorted_paces`, which include its own.
pub(super) fn slowness(pace: f64, sorted_paces: &[f64]) -> f64 {
    let ratio = pace / sorted_paces[(sorted_paces.len() - 1) / 2];
    if ratio.max(ratio.recip()) < NOISE {
        1.0
    } else {
        ratio.clamp(MAX_SLOWNESS.recip(), MAX_SLOWNESS)
    }
}
