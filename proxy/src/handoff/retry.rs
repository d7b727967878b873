//! Whether a failed attempt gets another, and whom its failure counts against.

use std::{cell::Cell, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};
use tracing::warn;

use super::{Handoff, Trail, job::TimeLimit, trail::Steps};
use crate::{
    connector::AttemptId,
    error::{Blame, Error, Fault},
    fleet::{Worker, WorkerId},
    policy::Placement,
    telemetry::series,
    upstream::Reuse,
};

/// A request may be what killed the engine that it reached, so it gets only one more.
const MAX_ARRIVALS: u32 = 2;

/// Keeps retries from multiplying the load on a fleet that is failing everywhere. One per shard.
pub(super) struct RetryBudget(Cell<f64>);

impl RetryBudget {
    /// Enough for the requests that are waiting on a worker when it dies.
    const BURST: f64 = 512.0;
    const PER_REQUEST: f64 = 0.2;
    const PER_SECOND: f64 = 10.0;

    pub fn full() -> Self {
        Self(Cell::new(Self::BURST))
    }

    pub fn second_passed(&self) {
        self.deposit(Self::PER_SECOND);
    }

    fn deposit(&self, amount: f64) {
        self.0.update(|balance| (balance + amount).min(Self::BURST));
    }

    fn withdraw(&self) -> bool {
        let covered = self.0.get() >= 1.0;
        self.0
            .update(|balance| if covered { balance - 1.0 } else { balance });
        covered
    }
}

pub(super) struct LegFailure {
    pub worker: Arc<Worker>,
    pub fault: Fault,
    /// Some leg of the attempt may have reached an engine.
    pub arrived: bool,
}

impl LegFailure {
    pub fn on(worker: &Arc<Worker>, fault: Fault) -> Self {
        let worker = worker.clone();
        Self {
            worker,
            fault,
            arrived: fault.may_have_arrived(),
        }
    }

    /// Logs the failure, with the address that the client's error leaves out.
    pub fn report(&self, id: AttemptId) -> Error {
        let Self { worker, fault, .. } = self;
        warn!(
            "request {id}: {} worker {} {fault}",
            worker.spec.role, worker.name
        );
        self.to_error()
    }

    fn to_error(&self) -> Error {
        let (role, fault) = (self.worker.spec.role, self.fault);
        Error::Leg { role, fault }
    }
}

/// The attempts of one request.
pub(super) struct Attempts<'a> {
    handoff: &'a Handoff,
    trail: &'a Trail,
    limit: TimeLimit,
    arrivals: u32,
    failures: Vec<LegFailure>,
    avoid: Vec<WorkerId>,
}

impl<'a> Attempts<'a> {
    pub fn new(handoff: &'a Handoff, trail: &'a Trail, limit: TimeLimit) -> Self {
        handoff.retry_budget.deposit(RetryBudget::PER_REQUEST);
        Self {
            handoff,
            trail,
            limit,
            arrivals: 0,
            failures: Vec::new(),
            avoid: Vec::new(),
        }
    }

    /// Starts an attempt. Workers remember finished ids, so each gets its own.
    pub fn begin(&mut self, prefill: Option<Placement>, decode: Placement) -> AttemptId {
        let (mut steps, now) = (self.trail.steps.borrow_mut(), Instant::now());
        if steps.attempts > 0 {
            self.trail.id.set(AttemptId::mint());
        }
        for placement in prefill.iter().chain([&decode]) {
            let (role, reason) = (placement.slot.worker().spec.role, placement.reason);
            self.handoff
                .meters
                .placements
                .add(&[role.name(), reason.label()], 1);
        }
        *steps = Steps {
            attempts: steps.attempts + 1,
            first_attempt: steps.first_attempt.or(Some(now)),
            began: Some(now),
            alone: steps.alone,
            prefill,
            decode: Some(decode),
            ..Steps::default()
        };
        self.trail.id.get()
    }

    /// For an attempt that reached an engine, and neither failed nor served the request.
    pub fn count_arrival(&mut self) {
        self.arrivals += 1;
    }

    pub fn avoid(&self) -> &[WorkerId] {
        &self.avoid
    }

    /// Whatever closed one pooled connection has likely closed the others.
    pub fn reuse(&self) -> Reuse {
        if self.failures.is_empty() {
            Reuse::Allowed
        } else {
            Reuse::Never
        }
    }

    /// Waits out the pause before another attempt, or returns the error for the client.
    pub async fn failed(&mut self, failure: LegFailure) -> Result<(), Error> {
        let LegFailure {
            worker,
            fault,
            arrived,
        } = &failure;
        let (fault, fleet) = (*fault, &self.handoff.fleet);
        let error = failure.report(self.trail.id.get());
        if fault != Fault::NoSockets {
            worker.note_failure();
        }
        if fault.blame() == Blame::Worker {
            fleet.leg_failed(worker, fault, Instant::now());
        }
        self.arrivals += u32::from(*arrived);
        self.avoid.push(worker.id);

        // A stale connection is the price of pooling, not a failure to be rationed.
        let pause = if fault == Fault::Stale {
            Duration::ZERO
        } else {
            self.backoff()
        };
        let allowed = fault.allows_retry()
            && self.arrivals < MAX_ARRIVALS
            && Instant::now() + pause < self.limit.at
            && (fault == Fault::Stale || self.may_spend_a_retry());
        if !allowed {
            return Err(error);
        }
        metrics::counter!(series::RETRIES, "fault" => fault.label()).increment(1);
        self.failures.push(failure);
        sleep(pause).await;
        Ok(())
    }

    fn may_spend_a_retry(&self) -> bool {
        if self.trail.steps.borrow().attempts >= self.handoff.config.retries.max_attempts() {
            return false;
        }
        let covered = self.handoff.retry_budget.withdraw();
        if !covered {
            metrics::counter!(series::RETRY_BUDGET_EXHAUSTED).increment(1);
        }
        covered
    }

    fn backoff(&self) -> Duration {
        let retries = &self.handoff.config.retries;
        let growth = retries.multiplier.powi(self.failures.len().min(64) as i32);
        let pause =
            (retries.initial_backoff.as_secs_f64() * growth).min(retries.max_backoff.as_secs_f64());
        Duration::from_secs_f64(pause * (1.0 + retries.jitter * rand::random_range(-1.0..=1.0)))
    }

    /// These workers have served the request, so those that failed it cannot blame the request.
    pub fn succeeded(&self, workers: &[&Arc<Worker>]) {
        let fleet = &self.handoff.fleet;
        for LegFailure {
            worker: failed,
            fault,
            ..
        } in &self.failures
        {
            let stood_in = |worker: &&Arc<Worker>| {
                worker.spec.role == failed.spec.role && worker.id != failed.id
            };
            if fault.blame() == Blame::WorkerIfAnotherSucceeds && workers.iter().any(stood_in) {
                fleet.leg_failed(failed, *fault, Instant::now());
            }
        }
        workers.iter().for_each(|worker| {
            worker.note_served();
            fleet.leg_succeeded(worker, Instant::now())
        });
    }

    /// The error when no slot is left: what went wrong before says more than that.
    pub fn or_last_failure(&self, error: Error) -> Error {
        self.failures.last().map_or(error, LegFailure::to_error)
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
            budget.deposit(RetryBudget::PER_REQUEST);
            budget.withdraw()
        });
        assert_eq!(earned.count(), 200);
    }
}
