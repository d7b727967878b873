//! Decides whether a failed attempt gets another, and after what pause.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::Instant;

use crate::{config, error::Fault, observe::series, role::Role, scheduler::RetryBudget};

/// How many of a request's attempts may reach an engine. The request may be what killed the first.
pub(crate) const MAX_ARRIVALS: u32 = 2;

pub(crate) struct FailedAttempt {
    pub role: Role,
    pub fault: Fault,
    /// A worker gets a second attempt only when no other is left to try.
    pub is_second_at_worker: bool,
    pub attempts: u32,
    pub now: Instant,
    pub deadline: Instant,
}

/// One generation's use of its retries.
#[derive(Default)]
pub(crate) struct Retries {
    /// How many attempts may have reached an engine.
    pub arrivals: u32,
    /// How many retries were paid for because a worker was busy.
    after_busy: u32,
    /// For a mode that has a rule of its own.
    pub counted: u32,
    /// Made at the first failure.
    backoff: Option<Box<ExponentialBackoff>>,
}

impl Retries {
    /// Call this for an attempt that left its worker unharmed.
    pub fn refund_arrival(&mut self) {
        self.arrivals = self.arrivals.saturating_sub(1);
    }

    /// Returns `None` if the request must fail with this fault.
    pub fn next_pause(
        &mut self,
        flags: &config::RetryFlags,
        budget: &RetryBudget,
        failed: &FailedAttempt,
    ) -> Option<Duration> {
        let fault = failed.fault;
        if fault.is_busy() {
            if failed.is_second_at_worker {
                return None;
            }
            // The attempt was counted when it was sent, but a worker that turns it away is unharmed.
            self.refund_arrival();
        }
        // Any pool has stale connections, so replacing one needs no pause and no budget.
        let is_free = fault == Fault::Stale;
        let pause = if is_free {
            Duration::ZERO
        } else {
            self.back_off(flags)?
        };
        let is_allowed = fault.allows_retry()
            && self.arrivals < MAX_ARRIVALS
            && failed.now + pause < failed.deadline
            && (is_free || (failed.attempts < flags.max_attempts() && budget.withdraw(failed.now)));
        is_allowed.then(|| {
            count_retry(fault);
            self.after_busy += u32::from(fault.is_busy());
            pause
        })
    }

    /// Call this once the request is served. A busy worker is never ejected, so without a refund it
    /// would use up the budget while other workers have room.
    pub fn refund_after_busy(&self, budget: &RetryBudget) {
        budget.refund(self.after_busy.into());
    }

    fn back_off(&mut self, flags: &config::RetryFlags) -> Option<Duration> {
        let backoff = self.backoff.get_or_insert_with(|| {
            let builder = ExponentialBuilder::new()
                .with_min_delay(flags.initial_backoff)
                .with_max_delay(flags.max_backoff)
                .with_factor(flags.multiplier as f32)
                .without_max_times();
            Box::new(builder.build())
        });
        // backon's own jitter has a fixed size, and `--retry-jitter-factor` sets ours.
        let jitter = flags.jitter * rand::random_range(-1.0..=1.0);
        Some(backoff.next()?.mul_f64(1.0 + jitter))
    }
}

pub(crate) fn count_retry(fault: Fault) {
    metrics::counter!(series::RETRIES, "fault" => fault.label()).increment(1);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_retry_that_gets_past_a_busy_worker_is_refunded() {
        let flags = config::Config::for_test("").retries;
        let now = Instant::now();
        let allowed = |fault, is_served: bool| {
            let budget = RetryBudget::default();
            let failed = FailedAttempt {
                role: Role::Decode,
                fault,
                is_second_at_worker: false,
                attempts: 1,
                now,
                deadline: now + Duration::from_secs(3600),
            };
            let retried = (0..2000).filter_map(|_| {
                let mut retries = Retries::default();
                retries.next_pause(&flags, &budget, &failed)?;
                if is_served {
                    retries.refund_after_busy(&budget);
                }
                Some(())
            });
            retried.count()
        };
        assert_eq!(allowed(Fault::BusyEvent, true), 2000);
        assert_eq!(allowed(Fault::BusyEvent, false), 512);
        assert_eq!(allowed(Fault::ErrorEvent, true), 512);
    }

    #[test]
    fn pauses_grow_by_the_flags_up_to_the_longest() {
        let flags = "--retry-initial-backoff-ms 100 --retry-backoff-multiplier 3 \
                     --retry-max-backoff-ms 1000 --retry-jitter-factor 0";
        let (flags, mut retries) = (config::Config::for_test(flags).retries, Retries::default());
        let pauses = [(); 4].map(|()| retries.back_off(&flags).unwrap().as_secs_f64());
        let milliseconds = pauses.map(|seconds| (seconds * 1e3).round());
        assert_eq!(milliseconds, [100.0, 300.0, 900.0, 1000.0]);
    }
}
