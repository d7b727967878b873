//! Decides which legs count for their workers, and which against. Enough failed legs in a row
//! eject a worker.
//!
//! Each leg is judged once. The legs that give the answer are judged when the request ends, so that
//! a broken stream counts. A leg that was retried is judged as soon as the retry has output.

use std::time::Duration;

use tokio::time::Instant;

use super::failure::LegFailure;
use crate::{
    error::{Blame, Outcome},
    fleet::Worker,
    generation::transfer::Transfer,
    request::{RequestRecord, ShardContext},
    routing::Reason,
};

/// A client that leaves sooner has not given its worker a chance.
const MIN_WAIT_TO_ABANDON: Duration = Duration::from_millis(200);

/// Judges the legs of a request that has ended.
pub(super) fn judge_workers(
    context: &ShardContext,
    record: &RequestRecord,
    failures: impl Iterator<Item = LegFailure>,
) {
    judge_failures(context, record, failures);
    let (Some(first_output), Some(decode)) = (record.first_output, &record.decode) else {
        return;
    };
    if let Some(prefill) = &record.prefill {
        let prefill = prefill.slot.worker();
        context.fleet.leg_succeeded(prefill, first_output);
        prefill
            .failed_pairs
            .count_success(decode.slot.worker().id, &context.config.breaker);
    }
    // Decode has done its part only if its answer is whole, so a client that leaves early counts
    // neither way. Nor does a stored response, which the API server can give without its engine.
    if record.outcome == Some(Outcome::Ok) && decode.reason != Reason::StoredState {
        context
            .fleet
            .leg_succeeded(decode.slot.worker(), Instant::now());
    }
}

pub(super) fn judge_failures(
    context: &ShardContext,
    record: &RequestRecord,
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
    for LegFailure {
        worker,
        partner,
        error,
        blame,
        at,
        ..
    } in failures
    {
        // Prefill is the cause if decode then served with another, or if other decodes fail with it too.
        let guilty_partner = partner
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
        context.fleet.leg_failed(&culprit, error.fault, at);
    }
}

/// Call this when a client has left before any output. `fleet::abandonment` draws the conclusions.
pub(super) fn note_abandoned(record: &RequestRecord, transfer: Option<&Transfer>) {
    let single = record.decode.as_ref().map(|placement| &placement.slot);
    if let Some(awaited) = transfer.map(Transfer::awaited).or(single)
        && record
            .began
            .is_some_and(|began| began.elapsed() >= MIN_WAIT_TO_ABANDON)
    {
        awaited.worker().note_abandoned();
    }
}
