//! Measures the time between a stream's events, in buckets that each shard has to itself.
//!
//! A `metrics` histogram is shared between threads and keeps every sample until its next upkeep,
//! which costs too much for each token. The control thread copies these buckets into one instead.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use super::series::{self, GAP_BOUNDS_MICROS};

const BUCKETS: usize = GAP_BOUNDS_MICROS.len() + 1;

/// A bucket is one word, so that a reader never sees a count without its sum. This many low bits
/// hold the sum in microseconds, and the rest hold the count. Both may wrap, because only
/// differences are read.
const SUM_BITS: u32 = 40;

/// Written by one shard only.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct GapRecorder([AtomicU64; BUCKETS]);

impl GapRecorder {
    /// Records `events` that arrived together, the first after `gap`.
    pub fn record(&self, gap: Duration, events: u64) {
        let micros = gap.as_micros() as u64;
        let bucket = GAP_BOUNDS_MICROS.partition_point(|&bound| bound < micros);
        self.add(bucket, (1 << SUM_BITS) + micros);
        if events > 1 {
            self.add(0, (events - 1) << SUM_BITS);
        }
    }

    fn add(&self, bucket: usize, amount: u64) {
        let word = &self.0[bucket];
        word.store(word.load(Relaxed).wrapping_add(amount), Relaxed);
    }
}

#[derive(Default)]
pub(crate) struct GapReader {
    seen: [u64; BUCKETS],
    /// The number of events that have been published so far.
    pub events: u64,
}

impl GapReader {
    /// Moves what is new into the histogram. A bucket's mean lies within the bucket, so recording
    /// it for each sample keeps both the counts and the sum exact.
    pub fn publish(&mut self, recorder: &GapRecorder) {
        let histogram = metrics::histogram!(series::EVENT_GAP);
        for (word, seen) in recorder.0.iter().zip(&mut self.seen) {
            let now = word.load(Relaxed);
            let fresh = now.wrapping_sub(std::mem::replace(seen, now));
            let (count, micros) = (fresh >> SUM_BITS, fresh & ((1 << SUM_BITS) - 1));
            self.events += count;
            if count > 0 {
                histogram.record_many(micros as f64 / count as f64 / 1e6, count as usize);
            }
        }
    }
}
