//! Decides which legs count for their workers, and which against. Enough failed legs in a row
//! eject a worker.
//!
//! Each leg is judged once. The legs that give the answer are judged when the request ends, so that
//! a broken stream counts. A leg that was retried is judged as soon as the retry has output.

use tokio::time::Instant;

use super::{failure::LegFailure, record::RequestRecord};
use crate::{
    error::{Blame, Outcome},
    fleet::{Fleet, Worker},
    policy::Reason,
};

/// Judges the legs of a request that has ended.
pub(super) fn judge_workers(
    fleet: &Fleet,
    record: &RequestRecord,
    failures: impl Iterator<Item = LegFailure>,
) {
    judge_failures(fleet, record, failures);
    let Some(first_output) = record.first_output else {
        return;
    };
    if let Some(prefill) = &record.prefill {
        fleet.leg_succeeded(prefill.slot.worker(), first_output);
    }
    // Decode has done its part only if its answer is whole, so a client that leaves early counts
    // neither way. Nor does a stored response, which the API server can give without its engine.
    if let (Some(decode), Some(Outcome::Ok)) = (&record.decode, record.outcome)
        && decode.reason != Reason::StoredState
    {
        fleet.leg_succeeded(decode.slot.worker(), Instant::now());
    }
}

pub(super) fn judge_failures(
    fleet: &Fleet,
    record: &RequestRecord,
    failures: impl Iterator<Item = LegFailure>,
) {
    let another_served_for = |failed: &Worker| {
        let is_stand_in =
            |worker: &Worker| worker.spec.role == failed.spec.role && worker.id != failed.id;
        record.first_output.is_some() && record.workers().any(|worker| is_stand_in(worker))
    };
    for failure in failures {
        let counts = match failure.blame {
            Blame::Worker => true,
            Blame::WorkerIfAnotherSucceeds => another_served_for(&failure.worker),
            Blame::Nobody => false,
        };
        if counts {
            fleet.leg_failed(&failure.worker, failure.error.fault, failure.at);
        }
    }
}
