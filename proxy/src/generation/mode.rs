//! What differs between a router and a sidecar, once a request has its route.

use std::time::Duration;

use bytes::Bytes;
use hyper::Response;

use super::{FailedAttempt, Retries};
use crate::{
    connector::AttemptId,
    error::Error,
    request::{Input, ShardContext},
    respond,
    routing::planner::{History, NextStep, PlanRequest},
};

pub(crate) trait Mode {
    fn check(&self, _input: &Input) -> Result<(), Error> {
        Ok(())
    }

    /// False if someone else has chosen the workers, and has matched the model too.
    fn chooses_workers(&self) -> bool;

    fn has_prefill(&self, context: &ShardContext, input: &Input) -> bool;

    /// Whether the request may go to workers that need a transfer for each choice.
    fn splits_choices(&self, context: &ShardContext, input: &Input) -> bool;

    fn plan(
        &self,
        context: &ShardContext,
        wanted: &PlanRequest<'_>,
        history: &History,
    ) -> Result<NextStep, Error>;

    /// The pause before another attempt, or `None` if the request must fail.
    fn next_pause(
        &self,
        context: &ShardContext,
        retries: &mut Retries,
        failed: &FailedAttempt,
    ) -> Option<Duration>;

    fn explain(&self, error: &Error, id: AttemptId) -> Response<Bytes>;
}

pub(crate) struct RouterMode;

impl Mode for RouterMode {
    fn chooses_workers(&self) -> bool {
        true
    }

    fn has_prefill(&self, context: &ShardContext, input: &Input) -> bool {
        let snapshot = context.fleet.snapshot();
        let eligible = snapshot.eligible_for(input.model().as_deref());
        !eligible.prefill.slots.is_empty()
    }

    fn splits_choices(&self, context: &ShardContext, input: &Input) -> bool {
        let snapshot = context.fleet.snapshot();
        let prefill = &snapshot.eligible_for(input.model().as_deref()).prefill;
        prefill.any_needs_transfer
    }

    fn plan(
        &self,
        context: &ShardContext,
        wanted: &PlanRequest<'_>,
        history: &History,
    ) -> Result<NextStep, Error> {
        let snapshot = context.fleet.snapshot();
        context.shared.planner.plan(wanted, &snapshot, history)
    }

    fn next_pause(
        &self,
        context: &ShardContext,
        retries: &mut Retries,
        failed: &FailedAttempt,
    ) -> Option<Duration> {
        retries.next_pause(&context.config.retries, &context.retry_budget, failed)
    }

    fn explain(&self, error: &Error, id: AttemptId) -> Response<Bytes> {
        respond::error(error, id)
    }
}
