//! Estimates how far a prefill slot has come with its open legs. Without this, a long prompt would
//! count in full until the moment that it is done.

use std::sync::{
    LazyLock,
    atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
};

use tokio::time::Instant;

/// A time in microseconds, which an atomic can hold.
#[derive(Clone, Copy)]
pub(crate) struct Now(u64);

impl Now {
    pub fn read() -> Self {
        Self::at(Instant::now())
    }

    pub fn at(time: Instant) -> Self {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        Self((time - *START).as_micros() as u64)
    }
}

#[derive(Default)]
pub(super) struct Progress {
    /// This is 0 unless the slot prefills and its speed has been measured.
    work_per_second: AtomicU32,
    /// When the slot last finished a leg or stopped being idle, and the work that it had then.
    since: AtomicU64,
    work_then: AtomicU64,
}

impl Progress {
    pub fn set_pace(&self, micros_per_unit: Option<f64>) {
        let per_second = micros_per_unit.map_or(0.0, |micros| 1e6 / micros);
        self.work_per_second.store(per_second as u32, Relaxed);
    }

    /// Call this when the slot begins on another leg.
    pub fn restart(&self, work: u64, now: impl FnOnce() -> Now) {
        if self.work_per_second.load(Relaxed) > 0 {
            self.since.store(now().0, Relaxed);
            self.work_then.store(work, Relaxed);
        }
    }

    /// Only a leg's end shows that it is done, so a sixteenth always remains. Work that is overdue
    /// comes back at the same pace, or a slot that hangs would look idle.
    #[inline]
    pub fn work_done(&self, now: Now) -> u64 {
        let work = self.work_then.load(Relaxed);
        work - work.abs_diff(self.expected(now)).clamp(work / 16, work)
    }

    /// Whether the slot could have done its work several times over since it last finished any.
    pub fn is_long_overdue(&self, now: Now) -> bool {
        self.expected(now) / 4 > self.work_then.load(Relaxed)
    }

    #[inline]
    fn expected(&self, now: Now) -> u64 {
        let micros = now.0.saturating_sub(self.since.load(Relaxed));
        micros.saturating_mul(self.work_per_second.load(Relaxed).into()) / 1_000_000
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_is_done_at_the_measured_pace_but_never_all_and_not_once_long_overdue() {
        let progress = Progress::default();
        progress.restart(3000, || Now(0));
        assert_eq!(progress.work_done(Now(10_000)), 0);
        progress.set_pace(Some(5.0));
        progress.restart(3000, || Now(1000));
        let times = [0, 6000, 16_000, 26_000, 1 << 60];
        let done = times.map(|micros| progress.work_done(Now(micros)));
        assert_eq!(done, [0, 1000, 2813, 1000, 0]);
    }
}
