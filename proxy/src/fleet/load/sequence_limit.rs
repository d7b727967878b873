//! Finds an engine's `--max-num-seqs`, which vLLM does not report, from what its gauges do under load.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    fleet::{LoadReport, Worker},
    role::Role,
};

/// Requests also queue for KV or for a step's tokens, but then the number that run seldom stays the same.
const READINGS_NEEDED: u8 = 3;
/// With more of its KV in use, that may be what the queue waits for.
const MAX_KV_USAGE: f64 = 0.9;
/// Lower priorities stay below a limit, and so would never show that it is wrong. It is therefore raised for a
/// moment after this long, and after four times as long each time that it holds.
const FIRST_RECHECK: Duration = Duration::from_secs(60);
const RAREST_RECHECK: Duration = Duration::from_secs(4 * 3600);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Sequences {
    pub running: u32,
    /// Those that wait for the engine, and not for their KV to arrive.
    pub queued: u32,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct SequenceLimit {
    most_running: u32,
    times_full: u8,
    found: Option<Found>,
}

#[derive(Clone, Copy)]
struct Found {
    limit: u32,
    recheck_at: Instant,
    pause: Duration,
    readings_raised: u8,
}

impl Found {
    fn new(limit: u32, pause: Duration, now: Instant) -> Self {
        Self {
            limit,
            recheck_at: now + pause,
            pause,
            readings_raised: 0,
        }
    }

    /// The limit to go by. A third more is enough for the lowest priority to pass it.
    fn in_force(&mut self, is_full: bool, now: Instant) -> u32 {
        if now < self.recheck_at {
            return self.limit;
        } else if !is_full && self.readings_raised < READINGS_NEEDED {
            self.readings_raised += 1;
            return self.limit.saturating_add(self.limit / 3 + 6);
        }
        let pause = if is_full {
            RAREST_RECHECK.min(4 * self.pause)
        } else {
            self.pause
        };
        *self = Self::new(self.limit, pause, now);
        self.limit
    }
}

impl SequenceLimit {
    /// Returns the limit after one more reading. `inherited` is what another process may have found.
    fn observe(
        &mut self,
        seen: Sequences,
        kv_usage: f64,
        inherited: Option<u32>,
        now: Instant,
    ) -> Option<u32> {
        let is_full =
            seen.running >= self.most_running.max(1) && seen.queued > 0 && kv_usage < MAX_KV_USAGE;
        if seen.running >= self.most_running {
            let earlier = if seen.running == self.most_running {
                self.times_full
            } else {
                0
            };
            self.times_full = if is_full {
                earlier.saturating_add(1)
            } else {
                0
            };
            self.most_running = seen.running;
        }
        let fresh = (self.times_full >= READINGS_NEEDED)
            .then_some(self.most_running)
            .or(inherited);
        let found = self
            .found
            .or(fresh.map(|limit| Found::new(limit, FIRST_RECHECK, now)));
        self.found = found.filter(|found| seen.running <= found.limit);
        Some(self.found.as_mut()?.in_force(is_full, now))
    }
}

/// Takes one reading of a decode worker's gauges, and adds each rank's limit to its report.
pub(crate) fn find_sequence_limits(
    worker: &Worker,
    reports: &mut [LoadReport],
    sequences: &[Sequences],
) {
    if worker.spec.role != Role::Decode {
        return;
    }
    let limits = &mut worker.state().sequence_limits;
    limits.resize(sequences.len(), SequenceLimit::default());
    for (report, load) in reports.iter().zip(&worker.loads) {
        // Some engines state it.
        report
            .max_sequences
            .inspect(|&stated| load.set_max_sequences(Some(stated)));
    }
    let ranks = limits
        .iter_mut()
        .zip(sequences)
        .zip(reports)
        .zip(&worker.loads);
    for (((limit, &seen), report), load) in ranks {
        report.max_sequences =
            limit.observe(seen, report.kv_usage, load.max_sequences(), Instant::now());
        load.set_max_sequences(report.max_sequences);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The limit after each reading, which is its second, the running and the queued.
    fn limits(readings: &[(u64, u32, u32)], kv_usage: f64) -> Vec<u32> {
        let (mut limit, start, mut known) = (SequenceLimit::default(), Instant::now(), None);
        let observe = |&(second, running, queued): &(u64, u32, u32)| {
            let now = start + Duration::from_secs(second);
            known = limit.observe(Sequences { running, queued }, kv_usage, known, now);
            known.unwrap_or(0)
        };
        readings.iter().map(observe).collect()
    }

    #[test]
    fn a_limit_is_the_most_that_ran_three_times_while_others_queued() {
        let full = [
            (0, 8, 5),
            (1, 7, 9),
            (2, 8, 2),
            (3, 8, 1),
            (4, 3, 0),
            (5, 8, 0),
            (6, 9, 1),
        ];
        assert_eq!(limits(&full, 0.1), [0, 0, 0, 8, 8, 8, 0]);
        assert_eq!(limits(&full, 0.95), [0; 7]);
        assert_eq!(
            limits(&[(0, 8, 5), (1, 8, 0), (2, 8, 2), (3, 8, 1)], 0.1),
            [0; 4]
        );
        assert_eq!(limits(&[(0, 6, 5), (1, 7, 5), (2, 8, 5)], 0.1), [0; 3]);
    }

    #[test]
    fn a_limit_is_raised_now_and_then_and_stays_only_if_no_more_run() {
        let found = [(0, 9, 1), (1, 9, 1), (2, 9, 1), (61, 8, 0), (62, 8, 0)];
        let after = |more: &[_]| limits(&[&found, more].concat(), 0.1).split_off(3);
        assert_eq!(
            after(&[(63, 9, 7), (300, 8, 0), (304, 8, 0)]),
            [9, 18, 9, 9, 18]
        );
        assert_eq!(after(&[(63, 16, 0), (64, 16, 0)]), [9, 18, 0, 0]);
    }
}
