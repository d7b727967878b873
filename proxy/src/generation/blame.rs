//! Decides which legs count for their workers, and which against. Enough failed legs in a row
//! eject a worker.
//!
//! Each leg is judged once. The legs that give the answer are judged when the generation ends, so that
//! a broken stream counts. A leg that was retried is judged as soon as the retry has output.

use std::time::Duration;

use hyper::StatusCode;
use tokio::time::Instant;

use super::{Record, failure::LegFailure};
use crate::{
    connector::Pair,
    error::{Blame, Fault, Outcome},
    fleet::{
        Slot, Worker,
        health::{trial_results, verdicts},
    },
    request::ShardContext,
    routing::{Reason, planner::History},
};

/// A client that leaves sooner has not given its worker a chance.
const MIN_WAIT_TO_ABANDON: Duration = Duration::from_millis(200);

/// Judges the legs of a generation that has ended.
pub(super) fn judge_workers(
    context: &ShardContext,
    record: &Record,
    outcome: Option<Outcome>,
    failures: impl Iterator<Item = LegFailure>,
) {
    judge_failures(context, record, failures);
    let (Some(first_output), Some(decode)) = (record.first_output, &record.decode) else {
        return;
    };
    if let Some(prefill) = &record.prefill {
        let (prefill, breaker) = (prefill.slot.worker(), &context.config.breaker);
        verdicts::leg_succeeded(&context.fleet, prefill, first_output);
        prefill
            .failed_pairs
            .count_success(decode.slot.worker().id, breaker);
    }
    // Decode has done its part only if its answer is whole, so a client that leaves early counts
    // neither way. Nor does a stored response, which the API server can give without its engine.
    if outcome == Some(Outcome::Ok) && decode.reason != Reason::StoredState {
        verdicts::leg_succeeded(&context.fleet, decode.slot.worker(), Instant::now());
    }
}

pub(super) fn judge_failures(
    context: &ShardContext,
    record: &Record,
    failures: impl Iterator<Item = LegFailure>,
) {
    let was_served = record.first_output.is_some();
    let served =
        |worker: &Worker| was_served && record.workers().any(|other| other.id == worker.id);
    let another_served_for = |failed: &Worker| {
        let is_stand_in =
            |worker: &Worker| worker.spec.role == failed.spec.role && worker.id != failed.id;
        was_served && record.workers().any(|worker| is_stand_in(worker))
    };
    for failure in failures {
        let (worker, blame) = (failure.worker, failure.blame);
        // Prefill is the cause if decode then served with another, or if other decodes fail with it too.
        let guilty_partner = failure
            .partner
            .filter(|_| was_served || blame == Blame::Worker)
            .filter(|prefill| {
                let decodes = prefill.failed_pairs.count_failure(worker.id, &worker.name);
                another_served_for(prefill) && (served(&worker) || decodes > 1)
            });
        let culprit = match (guilty_partner, blame) {
            (Some(prefill), _) => prefill,
            (None, Blame::Worker) => worker,
            (None, Blame::WorkerIfAnotherSucceeds) if another_served_for(&worker) => worker,
            (None, _) => continue,
        };
        verdicts::leg_failed(&context.fleet, &culprit, failure.error.fault, failure.at);
    }
}

/// Call this when a client has left before any output. `abandonment.rs` draws the conclusions.
pub(crate) fn note_abandoned(record: &Record) {
    let prefill = record.prefill.as_ref();
    let prefill = prefill.filter(|_| record.prefilled.is_none());
    if let (Some(awaited), Some(began)) = (
        prefill.or(record.decode.as_ref()),
        record.began.max(record.early_token),
    ) && began.elapsed() >= MIN_WAIT_TO_ABANDON
// Such a prefill may be waiting for decode.
&& prefill.is_none_or(|prefill| !prefill.slot.view.capabilities.needs_transfer)
    {
        awaited.slot.worker().note_abandoned();
    }
}

/// Whether a worker that gave an error has outlived the request, and another is left to try. A
/// worker that is shutting down passes its health check, and answers every request with 500.
pub(super) async fn did_no_harm(
    context: &ShardContext,
    failure: &LegFailure,
    model: Option<&str>,
    history: &History,
) -> bool {
    let worker = &failure.worker;
    let is_another = |slot: &Slot| {
        let other = slot.worker();
        other.spec.role == worker.spec.role && other.id != worker.id && history.is_untried(slot)
    };
    let has_another = {
        let snapshot = context.fleet.snapshot();
        snapshot
            .eligible_for(model)
            .serving
            .slots
            .iter()
            .any(is_another)
    };
    let (upstream, checks) = (&context.upstream, &context.config.health);
    let gave_error = matches!(
        failure.error.fault,
        Fault::Status(StatusCode::INTERNAL_SERVER_ERROR) | Fault::ErrorEvent
    );
    gave_error && has_another && upstream.is_healthy(worker, checks).await
}

/// Notes a transfer that failed. A pair that was in doubt is made only where there is no better one, so
/// then nobody is blamed, and this returns true.
pub(super) fn excuse_if_unlike(
    context: &ShardContext,
    pair: &Pair,
    failure: &mut LegFailure,
) -> bool {
    let (prefill, decode) = (&pair.prefill.view, &pair.decode.view);
    if !failure.error.fault.is_busy() {
        trial_results::note_failed_transfer(&context.fleet, &prefill.worker, &decode.worker);
    }
    let doubt = prefill.format.difference_from(&decode.format);
    let is_excused = doubt.is_some() && failure.partner.take().is_some();
    if is_excused {
        failure.blame = Blame::Nobody;
    }
    is_excused
}
