//! What a generation does after a leg has failed.

use tokio::time::{Instant, sleep};

use super::{FailedAttempt, Generation, TimeLimit, blame, failure::LegFailure, transfer::Transfer};
use crate::{
    body::DecodeOnlyReason,
    error::{Deadline, Error, Fault, LegError},
    fleet::Slot,
};

impl Generation {
    /// Returns when another attempt may begin, or else with the client's error.
    pub(super) async fn prepare_retry(
        &mut self,
        mut failure: LegFailure,
        model: Option<&str>,
        limit: TimeLimit,
    ) -> Result<(), Error> {
        // Decode may only have been slow to finish, so this takes none of the retries.
        if failure.error.fault == Fault::Late(Deadline::KvHoldUnconfirmed) {
            self.note_failure(failure);
            self.fall_back(DecodeOnlyReason::HoldEnded);
            return Ok(());
        }
        let request = self.request.clone();
        let is_harmless = request.mode.chooses_workers()
            && blame::did_no_harm(&request.context, &failure, model, &self.history).await;
        if let Some(transfer) = &self.transfer
            && transfer.has_sent_decode()
            && blame::excuse_if_unlike(&request.context, &transfer.pair, &mut failure)
        {
            self.history.decode_only = Some(DecodeOnlyReason::UnlikeWorkers);
        }
        let error = failure.to_error();
        let failed = FailedAttempt {
            role: failure.worker.spec.role,
            fault: failure.error.fault,
            is_second_at_worker: self.history.failed.contains(&failure.worker.id),
            attempts: self.record.attempts,
            now: Instant::now(),
            deadline: limit.at,
        };
        self.history.failed.push(failure.worker.id);
        self.history
            .suspected
            .extend(failure.partner.as_ref().map(|prefill| prefill.id));
        self.note_failure(failure);
        self.note_unsent_legs();
        if !self.transfer.as_deref().is_some_and(Transfer::is_fetchable) {
            self.end_transfer();
        }
        if is_harmless {
            self.retries.refund_arrival();
        }
        let pause = request
            .mode
            .next_pause(&request.context, &mut self.retries, &failed);
        sleep(pause.ok_or(error)?).await;
        self.history.prefilled_on = self.fetchable_prefill().await;
        Ok(())
    }

    /// Has the next attempt use decode alone.
    pub(super) fn fall_back(&mut self, reason: DecodeOnlyReason) {
        self.note_unsent_legs();
        self.end_transfer();
        self.history.decode_only = Some(reason);
    }

    /// Records that the answer broke off after its first output. It is too late for a retry.
    pub(super) fn note_broken_answer(&mut self, error: LegError) -> Error {
        let Some(decode) = &self.record.decode else {
            return Error::of_decode(error.fault);
        };
        let failure = LegFailure::after_output(decode.slot.worker(), error);
        self.history.failed.push(failure.worker.id);
        let error = failure.to_error();
        self.note_failure(failure);
        error
    }

    /// The prefill slot of a failed attempt, if the next attempt can use its blocks. Prefill may have
    /// died together with decode, and a read from a dead worker would hang the partner.
    async fn fetchable_prefill(&mut self) -> Option<Slot> {
        let transfer = self.transfer.as_ref()?;
        let prefill = &transfer.pair.prefill;
        if !transfer.is_prefill_alive().await {
            self.history.failed.push(prefill.worker().id);
            return None;
        }
        transfer.is_fetchable().then(|| prefill.clone())
    }

    fn note_unsent_legs(&mut self) {
        let Some(transfer) = &self.transfer else {
            return;
        };
        if !transfer.may_have_prefilled() {
            self.unused_placements.extend(self.record.prefill.clone());
        }
        if !transfer.has_sent_decode() {
            self.unused_placements.extend(self.record.decode.clone());
        }
    }

    /// Whether it counts against its worker is decided later, in `blame.rs`.
    fn note_failure(&mut self, failure: LegFailure) {
        let (request, input) = (&self.request, self.input.as_deref());
        failure.log(self.record.id, request.client_id(), input, &request.context);
        if !matches!(failure.error.fault, Fault::NoSockets | Fault::NoMemory) {
            failure.worker.note_failure();
        }
        // A transfer fails if either worker has just restarted.
        if let Some(prefill) = &failure.partner {
            prefill.scrape_now.notify_one();
            failure.worker.scrape_now.notify_one();
        }
        self.failures.push(failure);
    }
}
