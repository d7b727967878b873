//! Judges a request's workers, once, when the request has ended.
//!
//! Enough failed legs in a row eject a worker. Judging at the end lets a worker that breaks its
//! streams be blamed, and lets us tell a bad worker from a request that would fail anywhere.

use super::{failure::LegFailure, record::RequestRecord};
use crate::{
    error::{Blame, Outcome},
    fleet::{Fleet, Worker},
};

pub(super) fn judge_workers(fleet: &Fleet, record: &RequestRecord, failures: &[LegFailure]) {
    let was_served = record.first_output.is_some()
        && matches!(record.outcome, Some(Outcome::Ok | Outcome::Aborted));
    let another_served_for = |failed: &Worker| {
        was_served
            && record
                .workers()
                .any(|worker| worker.spec.role == failed.spec.role && worker.id != failed.id)
    };
    for failure in failures {
        let is_guilty = match failure.blame {
            Blame::Worker => true,
            Blame::WorkerIfAnotherSucceeds => another_served_for(&failure.worker),
            Blame::Nobody => false,
        };
        if is_guilty {
            fleet.leg_failed(&failure.worker, failure.error.fault, failure.at);
        }
    }

    // Prefill has done its part once there is output. Decode has only if its answer is whole, so a
    // client that leaves early counts neither for it nor against it.
    let Some(first_output) = record.first_output else {
        return;
    };
    if let Some(prefill) = &record.prefill {
        fleet.leg_succeeded(prefill.slot.worker(), first_output);
    }
    if let (Some(decode), Some(Outcome::Ok)) = (&record.decode, record.outcome) {
        fleet.leg_succeeded(decode.slot.worker(), tokio::time::Instant::now());
    }
}
