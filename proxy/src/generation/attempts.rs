//! The life of one request, from top to bottom.
//!
//! ```text
//! read the body -> admit -> plan -> run the legs -> relay -> settle
//!                            ^           |
//!                            +-- retry --+
//! ```
//!
//! One [`Exchange`] owns the request throughout. It first lives in the future that hyper polls, and
//! then in the response's body. Either one is dropped when the client leaves, so every way in
//! which a request can end arrives at [`Exchange::settle`].
//!
//! One prompt of a list, or the new leg of a resumed stream, is a *part*. It has an exchange of its
//! own, which shares the request's permit.

use std::{cell::Cell, rc::Rc, sync::Arc, time::Duration};

use hyper::{Response, StatusCode};
use tokio::{sync::OwnedSemaphorePermit, time::sleep};

use super::{
    answer::{self, Answer},
    blame,
    failure::LegFailure,
    leg::{LegSender, TimeLimit},
    retry::Retries,
    stale_models,
};
use crate::{
    body::{DecodeOnlyReason, Unresumable},
    connector::Pair,
    error::{Blame, Deadline, Error, Fault, LegError, Outcome},
    exchange::queueing,
    fleet::{Slot, WorkerId},
    generation::transfer::{Attempt, Transfer, cleanup},
    observe::{Awaiting, series},
    request::{
        Caller, Forward, Input, RequestRecord, ShardContext, access_log,
        fan_out::{broadcast, models, stored},
    },
    routing::{
        Placement,
        planner::{History, NextStep, Plan, PlanRequest},
    },
    scheduler::{Place, Tenant},
    sidecar::GatewayChoice,
    upstream::Reuse,
};

pub(crate) struct Exchange {
    pub context: Rc<ShardContext>,
    /// What the metrics, the access log and the trace will say about the request.
    pub record: RequestRecord,
    /// One of `--max-concurrent-requests`. The exchange's clean-ups share it, so it is free only
    /// once the last of them has ended.
    permit: Option<Rc<OwnedSemaphorePermit>>,
    /// The body counts against `--max-buffered-bytes`, so it is kept only while a leg may need it.
    request: Option<Rc<Input>>,
    /// Present from its turn in the queue until its first legs are placed.
    ticket: Option<Box<Place>>,
    /// The two legs of the current attempt, with the load that they put on their slots.
    transfer: Option<Transfer>,
    /// Present in a sidecar.
    pub gateway_choice: Option<Rc<GatewayChoice>>,
    /// What the attempts so far have found, for the next plan.
    history: History,
    pub retries: Retries,
    /// The failed legs that have not been judged yet.
    failures: Vec<LegFailure>,
    /// Slots that were chosen for the prompt, but never computed it.
    unused_placements: Vec<Placement>,
    /// Present with `--sse-keep-alive-secs`, and true once a 200 has gone out ahead of the answer.
    pub sent_early_head: Option<Rc<Cell<bool>>>,
    /// With `--resume-streams`, why this stream will not be resumed if it breaks.
    pub unresumable: Option<Unresumable>,
}

impl Exchange {
    /// `route` labels the request's metrics.
    pub fn begin(context: Rc<ShardContext>, route: &'static str, caller: Caller) -> Box<Self> {
        Self::new(context, RequestRecord::new(route, caller))
    }

    pub fn set_tenant(&mut self, tenant: Option<Arc<Tenant>>) {
        self.record.tenant = tenant;
    }

    pub fn follow(&mut self, choice: GatewayChoice) {
        self.gateway_choice = Some(Rc::new(choice));
    }

    fn new(context: Rc<ShardContext>, record: RequestRecord) -> Box<Self> {
        Box::new(Self {
            context,
            record,
            permit: None,
            request: None,
            ticket: None,
            transfer: None,
            gateway_choice: None,
            history: History::default(),
            retries: Retries::default(),
            failures: Vec::new(),
            unused_placements: Vec::new(),
            sent_early_head: None,
            unresumable: None,
        })
    }

    /// A part avoids the workers that have failed the request. `name` is that of its span.
    pub fn part(&self, name: &str) -> Box<Self> {
        let mut part = Self::new(self.context.clone(), self.record.part(name));
        part.permit.clone_from(&self.permit);
        part.gateway_choice.clone_from(&self.gateway_choice);
        part.history.failed.clone_from(&self.history.failed);
        part
    }

    /// The part that is to go on with this exchange's stream, on none of the `unfit` workers if it can.
    pub fn successor(&self, arrivals: u32, unfit: &[WorkerId]) -> Box<Self> {
        let mut next = self.part("resume");
        next.history.failed.extend(unfit);
        next.history.group = self
            .record
            .decode
            .as_ref()
            .map(|decode| decode.slot.view.group.key);
        next.retries.arrivals = arrivals;
        next
    }

    /// Waits for a permit. This comes after the upload, so that a slow client holds none.
    pub async fn admit(&mut self) -> Result<(), Error> {
        let waiting = &self.context.metrics.waiting;
        let _waiting = waiting.enter(Awaiting::Turn, self.record.arrived);
        self.permit = Some(Rc::new(self.context.shared.admission.admit().await?));
        Ok(())
    }

    /// Returns a worker's first output or its refusal, with every transfer ended.
    pub async fn answer(&mut self, request: &Rc<Input>) -> Result<Answer, Error> {
        self.request = Some(request.clone());
        let result = self.get_answer(request).await;
        self.end_transfer();
        self.request = None;
        result
    }

    async fn get_answer(&mut self, request: &Input) -> Result<Answer, Error> {
        let context = self.context.clone();
        // The futures of rare routes are boxed, so that common requests need no room for them.
        let sender = LegSender::new(&context, request, self.record.span());
        match request.how {
            Forward::All(effect) => {
                return Box::pin(broadcast::send(sender, effect, self.record.id)).await;
            }
            Forward::Models => {
                if let Some(merged) = Box::pin(models::merge_lists(sender, self.record.id)).await? {
                    return Ok(merged);
                }
            }
            _ => {}
        }

        let wanted = request.for_planner();
        if request.api().is_none() {
            return self.run_attempts(request, &wanted).await;
        }
        let _waiting = context
            .metrics
            .waiting
            .enter(request.awaiting(), self.record.arrived);
        let result = self.run_attempts(request, &wanted).await;
        let tokens = wanted.placement.prompt.tokens;
        self.record
            .measure_generation(&context, tokens, result.as_ref().err());
        result
    }

    /// The retry loop. It ends with a worker's first output or its refusal, or with an error.
    async fn run_attempts(
        &mut self,
        request: &Input,
        wanted: &PlanRequest<'_>,
    ) -> Result<Answer, Error> {
        let context = self.context.clone();
        // A stream that is being resumed has had its turn.
        if context.shared.queue.is_some() && !request.is_continuation() {
            let turn = queueing::wait_for_room(&context, &self.record, wanted, &mut self.history);
            self.ticket = Box::pin(turn).await?;
        }
        let limit = TimeLimit::until_first_output(&context.config.deadlines, request.streams);
        if !self.record.is_part {
            context.retry_budget.refill_for_a_request();
        }
        // A gateway has matched the model itself.
        let model = wanted
            .placement
            .model
            .as_deref()
            .filter(|_| self.gateway_choice.is_none());
        model.inspect(|model| context.fleet.snapshot().note_demand(model));
        let mut replans = 0;
        loop {
            // An ejection or a new engine that a shard has just found must be in the snapshot.
            context.fleet.until_published().await;
            let planned = self.plan(wanted);
            // Anything but an attempt may wait for workers, which must not hold up the queue.
            if !matches!(planned, Ok(NextStep::Attempt(_))) {
                self.ticket = None;
            }
            let step = match planned {
                Ok(step) => step,
                Err(error) => match model.filter(|_| replans == 0) {
                    Some(model)
                        if Box::pin(stale_models::recheck_after_no_plan(&context, model)).await =>
                    {
                        replans += 1;
                        continue;
                    }
                    _ => return Err(error),
                },
            };
            let plan = match step {
                NextStep::Attempt(plan) => plan,
                NextStep::FindStored(workers) => {
                    let sender = LegSender::new(&context, request, self.record.span());
                    let search = stored::find_worker(sender, workers, self.record.id, limit);
                    self.history.stored_on = Some(Box::pin(search).await?);
                    continue;
                }
            };
            if request.api().is_some() && plan.has_slot_with_events() {
                request.make_tag(&wanted.placement);
            }
            let tokens = wanted.prompt_tokens();
            match self.attempt(plan, request, tokens, limit).await {
                Ok(Some(mut answer)) => {
                    let correction = self.transfer.as_mut().and_then(Transfer::finish);
                    self.end_transfer();
                    self.note_answer(&answer, wanted);
                    if let Some(model) = model
                        && replans < stale_models::MAX_REPLANS
                        && stale_models::lacks_model(&answer)
                        && Box::pin(stale_models::recheck_after_refusal(&context, model)).await
                    {
                        replans += 1;
                        continue;
                    }
                    if let Some(model) = model.filter(|_| answer.status().is_success()) {
                        context.fleet.snapshot().note_served(model);
                    }
                    if let Some(mut correction) = correction {
                        if let Some(meter) = self
                            .record
                            .meter
                            .as_ref()
                            .filter(|_| !request.is_continuation())
                        {
                            meter
                                .borrow_mut()
                                .add_prefill_hits(correction.known().cached);
                        }
                        answer::correct_usage(&mut answer, correction).await;
                    }
                    return Ok(answer);
                }
                Ok(None) => {
                    self.note_unsent_legs();
                    self.end_transfer();
                    self.history.decode_only = Some(DecodeOnlyReason::PrefillKeptNothing);
                }
                // Decode may only have been slow to finish, so this takes none of the retries.
                Err(failure) if failure.error.fault == Fault::Late(Deadline::KvHoldUnconfirmed) => {
                    self.note_failure(failure);
                    self.note_unsent_legs();
                    self.end_transfer();
                    self.history.decode_only = Some(DecodeOnlyReason::HoldEnded);
                }
                Err(failure) => {
                    let is_harmless = Box::pin(self.did_no_harm(&failure, model)).await;
                    let pause = self.prepare_retry(failure, is_harmless, limit)?;
                    sleep(pause).await;
                    self.history.prefilled_on = Box::pin(self.fetchable_prefill()).await;
                }
            }
        }
    }

    fn plan(&mut self, wanted: &PlanRequest<'_>) -> Result<NextStep, Error> {
        let ShardContext { fleet, shared, .. } = &*self.context;
        // When no slot is left, the failure that led to that tells the client more.
        let last_failure = || self.failures.last().map(LegFailure::to_error);
        let (planner, snapshot) = (&shared.planner, fleet.snapshot());
        let step = match &self.gateway_choice {
            Some(choice) => planner.plan_for_gateway(choice, wanted, &snapshot, &self.history),
            None => planner.plan(wanted, &snapshot, &self.history),
        };
        match step.map_err(|error| last_failure().unwrap_or(error))? {
            NextStep::Attempt(Plan::Transfer(plan))
                if shared.cleanups.len() >= cleanup::MAX_PENDING =>
            {
                self.unused_placements
                    .extend([plan.prefill.placement, plan.decode.placement]);
                Err(Error::Unavailable(
                    "too many broken hand-offs are being cleaned up".into(),
                ))
            }
            step => Ok(step),
        }
    }

    /// Sends a plan's legs and waits for the first output.
    async fn attempt(
        &mut self,
        plan: Plan,
        request: &Input,
        tokens: u64,
        limit: TimeLimit,
    ) -> Attempt {
        // Whatever closed one pooled connection has probably closed the others too.
        let reuse = match self.history.failed.is_empty() {
            true => Reuse::Allowed,
            false => Reuse::Never,
        };
        if !matches!(plan, Plan::Fetch { .. }) {
            self.end_transfer();
        }
        self.record.begin_attempt(&plan, &self.context.metrics);
        let id = self.record.id;
        let sender = LegSender::new(&self.context, request, self.record.span());
        let mut end_turn = |computing: &Placement| {
            if let Some(ticket) = self.ticket.take() {
                ticket.placed(tokens.saturating_sub(computing.cached));
            }
        };
        match plan {
            Plan::Transfer(plan) => {
                let transfer = Transfer::new(self.context.clone(), &plan, id, limit);
                let loads = [plan.prefill.reserve(), plan.decode.reserve()];
                end_turn(&plan.prefill.placement);
                let transfer = self.transfer.insert(transfer);
                transfer.run(sender, loads, reuse).await
            }
            Plan::Fetch {
                decode,
                warms_decode,
            } => {
                let transfer = self.transfer.as_mut();
                let transfer = transfer.expect("a fetch is planned only while a transfer is kept");
                Box::pin(transfer.fetch_to(sender, &decode, warms_decode, reuse)).await
            }
            Plan::Single { leg, pins_rank, .. } => {
                let (slot, load) = (&leg.placement.slot, leg.reserve());
                end_turn(&leg.placement);
                let single = sender.send_single(slot, load, pins_rank, id, reuse, limit);
                let result = Box::pin(single).await;
                let fault = result.as_ref().err().map(|failure| failure.error.fault);
                if fault.is_none_or(Fault::may_have_arrived) {
                    self.retries.count_arrival();
                }
                if fault.is_some_and(|fault| fault.is_busy() || !fault.may_have_arrived()) {
                    self.unused_placements.push(leg.placement);
                }
                result.map(Some)
            }
        }
    }

    /// Whether a worker that gave an error has outlived the request, and another is left to try. A
    /// worker that is shutting down passes its health check, and answers every request with 500.
    async fn did_no_harm(&self, failure: &LegFailure, model: Option<&str>) -> bool {
        let (context, worker) = (&self.context, &failure.worker);
        let is_another = |slot: &Slot| {
            let other = slot.worker();
            other.spec.role == worker.spec.role
                && other.id != worker.id
                && self.history.is_untried(slot)
        };
        matches!(
            failure.error.fault,
            Fault::Status(StatusCode::INTERNAL_SERVER_ERROR) | Fault::ErrorEvent
        ) && self.gateway_choice.is_none()
            && context
                .fleet
                .snapshot()
                .eligible_for(model)
                .serving
                .slots
                .iter()
                .any(is_another)
            && context
                .upstream
                .is_healthy(worker, &context.config.health)
                .await
    }

    /// Records a failed attempt. Returns the pause before the next one, or else the client's error.
    fn prepare_retry(
        &mut self,
        mut failure: LegFailure,
        is_harmless: bool,
        limit: TimeLimit,
    ) -> Result<Duration, Error> {
        if let Some(transfer) = self
            .transfer
            .as_ref()
            .filter(|transfer| transfer.has_sent_decode())
        {
            let Pair {
                prefill, decode, ..
            } = &transfer.pair;
            if !failure.error.fault.is_busy() {
                self.context
                    .fleet
                    .note_failed_transfer(prefill.worker(), decode.worker());
            }
            // A pair that was in doubt is made only where there is no better one.
            let doubt = prefill.view.format.difference_from(&decode.view.format);
            if doubt.is_some() && failure.partner.take().is_some() {
                failure.blame = Blame::Nobody;
                self.history.decode_only = Some(DecodeOnlyReason::UnlikeWorkers);
            }
        }
        let (fault, error) = (failure.error.fault, failure.to_error());
        // A worker gets a second attempt only when no other is left to try.
        let are_all_busy = fault.is_busy() && self.history.failed.contains(&failure.worker.id);
        self.history.failed.push(failure.worker.id);
        self.history
            .suspected
            .extend(failure.partner.as_ref().map(|prefill| prefill.id));
        self.note_failure(failure);
        self.note_unsent_legs();
        if !self.transfer.as_ref().is_some_and(Transfer::is_fetchable) {
            self.end_transfer();
        }
        let ShardContext {
            config,
            retry_budget,
            ..
        } = &*self.context;
        let (retries, attempts) = (&mut self.retries, self.record.attempts);
        if is_harmless {
            retries.refund_arrival();
        }
        let pause = match &config.sidecar {
            Some(flags) if fault != Fault::Stale => {
                retries.next_pause_in_sidecar(flags, &error, limit.at)
            }
            _ if are_all_busy => None,
            _ => retries.next_pause(&config.retries, retry_budget, fault, attempts, limit.at),
        };
        pause.ok_or(error)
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
        let (prefill, decode) = (&self.record.prefill, &self.record.decode);
        let unsent = [
            prefill.as_ref().filter(|_| !transfer.may_have_prefilled()),
            decode.as_ref().filter(|_| !transfer.has_sent_decode()),
        ];
        self.unused_placements
            .extend(unsent.into_iter().flatten().cloned());
    }

    /// Logs a failed leg. Whether it counts against its worker is decided later, in `blame.rs`.
    fn note_failure(&mut self, failure: LegFailure) {
        failure.log(
            self.record.id,
            self.record.client_id(),
            self.request.as_deref(),
            &self.context,
        );
        if failure.error.fault != Fault::NoSockets {
            failure.worker.note_failure();
        }
        // A transfer fails if either worker has just restarted.
        if let Some(prefill) = &failure.partner {
            prefill.scrape_now.notify_one();
            failure.worker.scrape_now.notify_one();
        }
        self.failures.push(failure);
    }

    fn note_answer(&mut self, answer: &Answer, wanted: &PlanRequest<'_>) {
        let (record, router) = (&mut self.record, &self.context.shared.planner.router);
        if answer.status().is_success() {
            if let Some(decode) = &mut record.decode {
                router.note_decoding(decode, &wanted.placement);
            }
            record.note_output(answer.body().head_arrived());
            self.retries.refund_after_busy(&self.context.retry_budget);
            // A stream can last minutes, and until its end a broken worker would keep its traffic.
            self.judge_failures();
        } else if answer.status().is_client_error() {
            let prefill = record.prefill.iter().filter(|_| record.prefilled.is_none());
            self.unused_placements
                .extend(prefill.chain(&record.decode).cloned());
        }
    }

    /// Ends the current attempt's transfer. If its workers may still hold KV blocks, a task of this
    /// exchange frees them, while the request goes on or after its response has ended.
    fn end_transfer(&mut self) {
        self.history.prefilled_on = None;
        let Some((transfer, request)) = self.transfer.take().zip(self.request.clone()) else {
            return;
        };
        self.record.prefilled = transfer.prefilled_at();
        if transfer.has_sent_prefill() {
            self.retries.count_arrival();
        }
        if cleanup::is_needed(&transfer) {
            let shared = &self.context.shared;
            let held = (self.permit.clone(), shared.cleanups.token());
            shared.work.spawn_local(async move {
                cleanup::free_blocks(transfer, request).await;
                drop(held);
            });
        }
    }

    /// Notes the response's status, and adds the proxy's own headers.
    pub fn complete_head<B>(&mut self, response: &mut Response<B>) {
        self.record.status = Some(response.status());
        let routing_headers = self.context.config.routing.routing_headers;
        self.record
            .add_headers(response.headers_mut(), routing_headers);
    }

    pub fn has_sent_early_head(&self) -> bool {
        self.sent_early_head.as_ref().is_some_and(|sent| sent.get())
    }

    /// Records that the answer broke off after its first output. It is too late for a retry.
    pub fn note_broken_answer(&mut self, error: LegError) -> Option<Error> {
        let worker = self.record.decode.as_ref()?.slot.worker();
        self.history.failed.push(worker.id);
        let failure = LegFailure::after_output(worker, error);
        let error = failure.to_error();
        self.record.outcome = Some(Outcome::of(error.status()));
        self.note_failure(failure);
        if let Some(why) = self.unresumable {
            series::count_result(series::STREAM_RESUMES, Err(why));
        }
        Some(error)
    }

    pub fn judge_failures(&mut self) {
        blame::judge_failures(&self.context, &self.record, self.failures.drain(..));
    }

    /// Runs once, when the response has ended or the client has left. It starts the last clean-up,
    /// judges the workers, corrects the prefix index, and writes the metrics and the access log.
    fn settle(&mut self) {
        let awaits_text = self
            .request
            .as_ref()
            .is_some_and(|request| request.api().is_some());
        // One client that leaves a list of prompts must not count as many.
        if awaits_text && !self.record.is_part {
            blame::note_abandoned(&self.record, self.transfer.as_ref());
        }
        self.end_transfer();
        if self.has_sent_early_head() {
            self.record.status = Some(StatusCode::OK);
        }
        blame::judge_workers(&self.context, &self.record, self.failures.drain(..));
        for placement in &self.unused_placements {
            self.context.shared.planner.router.retract(placement);
        }
        if !self.record.is_part {
            let outcome = self.record.outcome.unwrap_or(Outcome::Aborted);
            let used = self.record.finish(outcome, &self.context.metrics);
            if self.context.config.telemetry.access_log {
                access_log::write(&self.record, outcome, used);
            }
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.settle();
    }
}
