//! Decides whether a failed attempt gets another, and after what pause.

use std::{cell::Cell, time::Duration};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::Instant;

use crate::{
    config::{self, SidecarSettings},
    error::{Error, Fault},
    observe::series,
    role::Role,
};

/// How many of a request's attempts may reach an engine. The request may be what killed the first.
const MAX_ARRIVALS: u32 = 2;

/// One request's use of its retries.
#[derive(Default)]
pub(crate) struct Retries {
    pub arrivals: u32,
    /// How many retries were paid for because a worker was busy.
    after_busy: u32,
    /// How many of a sidecar's `--prefill-max-retries` are used.
    of_prefill: u32,
    /// Made at the first failure.
    backoff: Option<Box<ExponentialBackoff>>,
}

impl Retries {
    /// A broken stream's new legs have as many arrivals among them as a request has before its first
    /// token. If it may have another leg, this pays for that.
    pub fn allows_resume(arrivals: u32, budget: &RetryBudget) -> bool {
        arrivals < MAX_ARRIVALS && budget.withdraw()
    }

    /// Counts an attempt that may have reached an engine.
    pub fn count_arrival(&mut self) {
        self.arrivals += 1;
    }

    /// Call this for such an attempt if it left its worker unharmed.
    pub fn refund_arrival(&mut self) {
        self.arrivals = self.arrivals.saturating_sub(1);
    }

    /// Returns `None` if the request must fail with this fault.
    pub fn next_pause(
        &mut self,
        flags: &config::RetryFlags,
        budget: &RetryBudget,
        fault: Fault,
        attempts: u32,
        deadline: Instant,
    ) -> Option<Duration> {
        if fault.is_busy() {
            // The attempt was counted when it was sent, but a worker that turns it away is unharmed.
            self.refund_arrival();
        }
        // Any pool has stale connections, so replacing one needs no pause and no budget.
        let is_free = fault == Fault::Stale;
        let pause = match is_free {
            true => Duration::ZERO,
            false => self.back_off(flags)?,
        };
        let is_allowed = fault.allows_retry()
            && self.arrivals < MAX_ARRIVALS
            && Instant::now() + pause < deadline
            && (is_free || (attempts < flags.max_attempts() && budget.withdraw()));
        is_allowed.then(|| {
            count_retry(fault);
            self.after_busy += u32::from(fault.is_busy());
            pause
        })
    }

    /// llm-d's rule. There is no other worker to turn to, so most retries are left to the gateway.
    pub fn next_pause_in_sidecar(
        &mut self,
        flags: &SidecarSettings,
        error: &Error,
        deadline: Instant,
    ) -> Option<Duration> {
        let &Error::Leg {
            role: Role::Prefill,
            fault,
            ..
        } = error
        else {
            return None;
        };
        let is_allowed = fault.allows_retry()
            && (502..=504).contains(&error.sidecar_status().as_u16())
            && self.of_prefill < flags.prefill_retries
            && Instant::now() + flags.prefill_retry_pause < deadline;
        is_allowed.then(|| {
            count_retry(fault);
            self.of_prefill += 1;
            flags.prefill_retry_pause
        })
    }

    /// Call this once the request is served. A busy worker is never ejected, so without a refund it
    /// would use up the budget while other workers have room.
    pub fn refund_after_busy(&self, budget: &RetryBudget) {
        budget.deposit(self.after_busy.into());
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

fn count_retry(fault: Fault) {
    metrics::counter!(series::RETRIES, "fault" => fault.label()).increment(1);
}

/// Keeps retries from multiplying the load on a fleet that is failing everywhere. Each shard has one.
pub(crate) struct RetryBudget(Cell<f64>);

impl RetryBudget {
    /// Enough for the requests that are waiting on a worker when it dies.
    const BURST: f64 = 512.0;
    const PER_REQUEST: f64 = 0.2;
    const PER_SECOND: f64 = 10.0;

    pub fn full() -> Self {
        Self(Cell::new(Self::BURST))
    }

    pub fn refill_for_a_request(&self) {
        self.deposit(Self::PER_REQUEST);
    }

    pub fn refill_for_a_second(&self) {
        self.deposit(Self::PER_SECOND);
    }

    fn deposit(&self, amount: f64) {
        self.0.update(|balance| (balance + amount).min(Self::BURST));
    }

    fn withdraw(&self) -> bool {
        let is_covered = self.0.get() >= 1.0;
        match is_covered {
            true => self.0.update(|balance| balance - 1.0),
            false => metrics::counter!(series::RETRY_BUDGET_EXHAUSTED).increment(1),
        }
        is_covered
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_budget_allows_a_burst_and_then_a_fifth_of_the_requests() {
        let budget = RetryBudget::full();
        assert_eq!((0..2000).filter(|_| budget.withdraw()).count(), 512);
        let earned = (0..1001).filter(|_| {
            budget.refill_for_a_request();
            budget.withdraw()
        });
        assert_eq!(earned.count(), 200);
    }

    #[test]
    fn only_a_retry_that_gets_past_a_busy_worker_is_refunded() {
        let flags = config::Config::for_test("").retries;
        let deadline = Instant::now() + Duration::from_secs(3600);
        let allowed = |fault, is_served: bool| {
            let budget = RetryBudget::full();
            let retried = (0..2000).filter_map(|_| {
                let mut retries = Retries::default();
                retries.next_pause(&flags, &budget, fault, 1, deadline)?;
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
