//! The life of one generation, from top to bottom.
//!
//! ```text
//! wait for room -> plan -> run the legs -> relay -> end
//!                   ^           |
//!                   +-- retry --+
//! ```
//!
//! A [`Generation`] first lives in a future, and then in its answer's stream. Either one is dropped when
//! the client leaves, so every way in which it can end arrives at its `drop`.

use std::rc::Rc;

use hyper::Response;
use tokio::time::Instant;

use super::{
    Answer, AnswerBody, LegSender, Record, Relay, Retries, TimeLimit, answer, blame,
    failure::LegFailure,
    pieces,
    stale_models::StaleModels,
    transfer::{Attempt, Transfer, cleanup},
};
use crate::{
    body::DecodeOnlyReason,
    error::{Error, Fault, Outcome},
    observe::{Awaiting, Span},
    request::{Input, Request, fan_out::stored},
    routing::{
        Placement,
        planner::{History, NextStep, Plan, PlanRequest},
    },
    scheduler::{Queued, Targets},
    stream::Content,
    upstream::Reuse,
};

pub(crate) struct Generation {
    pub request: Rc<Request>,
    /// Present if the request is traced, and this is not its first generation.
    pub(super) span: Option<Box<Span>>,
    pub record: Record,
    /// What the attempts so far have found, for the next plan.
    pub history: History,
    pub retries: Retries,
    /// The body counts as memory, so it is kept only while a leg may need it.
    pub(super) input: Option<Rc<Input>>,
    /// Present from its turn in the queue until its first legs are placed.
    place: Option<Box<Queued>>,
    /// Present if any target for gaps bears on it.
    pub(super) gap_targets: Option<Box<Targets>>,
    /// The two legs of the current attempt, with the load that they put on their slots.
    /// It ends before the first token, so a stream need not keep the room for it.
    pub(super) transfer: Option<Box<Transfer>>,
    /// The failed legs that have not been judged yet.
    pub(super) failures: Vec<LegFailure>,
    /// Slots that were chosen for the prompt, but never computed it.
    pub(super) unused_placements: Vec<Placement>,
    /// `None` until its answer has ended.
    pub(super) outcome: Option<Outcome>,
}

impl Generation {
    pub fn first(request: &Rc<Request>) -> Box<Self> {
        Box::new(Self {
            request: request.clone(),
            span: None,
            record: Record::new(request.id),
            history: History::default(),
            retries: Retries::default(),
            input: None,
            place: None,
            gap_targets: None,
            transfer: None,
            failures: Vec::new(),
            unused_placements: Vec::new(),
            outcome: None,
        })
    }

    pub fn another(request: &Rc<Request>, span: Option<Box<Span>>) -> Box<Self> {
        let mut generation = Self::first(request);
        generation.record.id = request.id.another();
        generation.span = span;
        generation
    }

    /// Returns a worker's first output or its refusal, with every transfer ended.
    pub async fn run(&mut self, input: &Rc<Input>) -> Result<Answer, Error> {
        let (request, mut wanted) = (self.request.clone(), input.for_planner());
        wanted.placement.group = request.group;
        let (context, waiting) = (&request.context, &request.context.metrics.waiting);
        let since = if input.is_continuation() {
            Instant::now()
        } else {
            request.arrived
        };
        let _waiting = input.api().map(|_| waiting.enter(input.awaiting(), since));
        self.input = Some(input.clone());
        self.until_turn(&request, input, &mut wanted).await?;
        let result = self.run_attempts(&request, input, &wanted).await;
        self.end_transfer();
        self.input = None;
        if result.is_ok() && input.api().is_some() {
            self.record.measure(context, wanted.placement.prompt.tokens);
        }
        result
    }

    async fn until_turn(
        &mut self,
        request: &Request,
        input: &Input,
        wanted: &mut PlanRequest<'_>,
    ) -> Result<(), Error> {
        let (context, slots) = (&request.context, &request.context.scheduler().slots);
        // A stream that is being resumed has had its turn.
        if !slots.may_queue() || input.is_continuation() {
            return Ok(());
        }
        let (ticket, parts) = (
            request.ticket(input),
            (&*context.fleet, &context.shared.planner),
        );
        let note_wait = || {
            context
                .metrics
                .waiting
                .enter(Awaiting::Turn, request.arrived)
        };
        let turn = slots.until_turn(parts, &ticket, wanted, note_wait).await?;
        (self.place, self.history.queued_for_group, wanted.advice) =
            (turn.queued, turn.group, turn.advice);
        self.gap_targets = (ticket.targets.strictest_gap).map(|_| Box::new(ticket.targets));
        self.record.note_turn(
            turn.due.filter(|_| input.streams),
            turn.waited_for,
            &context.metrics,
        );
        Ok(())
    }

    /// The only retry loop.
    async fn run_attempts(
        &mut self,
        request: &Rc<Request>,
        input: &Input,
        wanted: &PlanRequest<'_>,
    ) -> Result<Answer, Error> {
        let context = &request.context;
        let limit = TimeLimit::until_first_output(&context.config.deadlines, input.streams);
        let model = wanted.placement.model.as_deref();
        let model = model.filter(|_| request.mode.chooses_workers());
        let mut lists = StaleModels::new(context, model);
        loop {
            // An ejection or a new engine that a shard has just found must be in the snapshot.
            context.fleet.snapshots.until_published().await;
            let plan = match self.plan(wanted) {
                Ok(NextStep::Attempt(plan)) => plan,
                Ok(NextStep::FindStored(workers)) => {
                    let search =
                        stored::find_worker(LegSender::new(request, input, None), workers, limit);
                    self.history.stored_on = Some(Box::pin(search).await?);
                    continue;
                }
                Err(_) if Box::pin(lists.recheck_after_no_plan()).await => continue,
                Err(error) => return Err(error),
            };
            input.tag_if_needed(&plan, &wanted.placement);
            match self.attempt(plan, input, wanted, limit).await {
                Ok(Some(mut answer)) => {
                    let correction = self
                        .transfer
                        .as_mut()
                        .and_then(|transfer| transfer.finish(input.api()));
                    self.end_transfer();
                    self.note_answer(&answer, wanted);
                    if lists.are_doubted_by(&answer)
                        && Box::pin(lists.recheck_after_refusal()).await
                    {
                        continue;
                    }
                    if let Some(mut correction) = correction {
                        self.record.prompt = correction.known();
                        answer::correct_usage(&mut answer, correction).await;
                    }
                    return Ok(answer);
                }
                Ok(None) => self.fall_back(DecodeOnlyReason::PrefillKeptNothing),
                Err(failure) => Box::pin(self.prepare_retry(failure, model, limit)).await?,
            }
        }
    }

    fn plan(&mut self, wanted: &PlanRequest<'_>) -> Result<NextStep, Error> {
        let context = &self.request.context;
        let step = match self.request.mode.plan(context, wanted, &self.history) {
            Ok(NextStep::Attempt(Plan::Transfer(plan)))
                if context.shared.cleanups.len() >= cleanup::MAX_PENDING =>
            {
                self.unused_placements
                    .extend([plan.prefill.placement, plan.decode.placement]);
                Err(Error::Unavailable(
                    "too many broken transfers are being cleaned up".into(),
                ))
            }
            attempt @ Ok(NextStep::Attempt(_)) => return attempt,
            // When no slot is left, the failure that led to that tells the client more.
            Err(error) => Err(self.failures.last().map_or(error, LegFailure::to_error)),
            step => step,
        };
        // Anything but an attempt may wait for workers, which must not hold up the queue.
        self.place = None;
        step
    }

    /// Sends a plan's legs and waits for the first output.
    pub(super) async fn attempt(
        &mut self,
        plan: Plan,
        input: &Input,
        wanted: &PlanRequest<'_>,
        limit: TimeLimit,
    ) -> Attempt {
        // Whatever closed one pooled connection has probably closed the others too.
        let reuse = if self.history.failed.is_empty() {
            Reuse::Allowed
        } else {
            Reuse::Never
        };
        if !matches!(plan, Plan::Redirect { .. }) {
            self.end_transfer();
        }
        self.record
            .begin_attempt(&plan, &self.request.context.metrics);
        let id = self.record.id;
        let mut end_turn = |cached: u64| {
            if let Some(place) = self.place.take() {
                place.end(wanted.prompt_tokens().saturating_sub(cached));
            }
        };
        match plan {
            Plan::Transfer(mut plan) => {
                let mut loads = [plan.prefill.reserve(), plan.decode.reserve()];
                end_turn(
                    plan.prefix
                        .as_ref()
                        .map_or(plan.prefill.placement.cached, |fetch| fetch.advice.cached),
                );
                if let Some(fetch) = plan.prefix.take() {
                    let prefill = (&mut plan.prefill, &mut loads[0]);
                    Box::pin(self.fetch_prefix(*fetch, prefill, input, wanted, limit)).await;
                }
                let sender = LegSender::new(&self.request, input, self.span.as_deref());
                let transfer = Transfer::new(self.request.context.clone(), &plan, id, limit);
                let transfer = self.transfer.insert(Box::new(transfer));
                transfer.keeps_answer = input.early.get().is_some_and(|early| early.begin(&plan));
                let (request, history, record) =
                    (&self.request, &mut self.history, &mut self.record);
                let mut between_legs = |transfer: &mut Transfer| {
                    let (planner, fleet) =
                        (&request.context.shared.planner, &request.context.fleet);
                    let replace = || {
                        planner.replace_decode(wanted, &fleet.snapshot(), history, &transfer.pair)
                    };
                    let other = transfer.wants_other_decode().then(replace).flatten();
                    if let Some(other) = &other {
                        self.unused_placements
                            .extend(record.decode.replace(other.placement.clone()));
                    }
                    if let Some(decode) = &record.decode
                        && transfer.offer_token(input, &decode.slot)
                    {
                        // A retry must go on from that token with the same weights.
                        history.group = Some(decode.slot.view.group.key);
                        record.early_token = Some(Instant::now());
                        request.report().note_attempts(record, true);
                    }
                    other
                };
                transfer.run(sender, loads, reuse, &mut between_legs).await
            }
            Plan::Redirect {
                decode,
                warms_decode,
            } => {
                let sender = LegSender::new(&self.request, input, self.span.as_deref());
                let transfer = self.transfer.as_mut();
                let transfer =
                    transfer.expect("a redirect is planned only while a transfer is kept");
                Box::pin(transfer.redirect_to(sender, &decode, warms_decode, reuse)).await
            }
            Plan::Single { leg, pins_rank, .. } => {
                let (slot, load) = (&leg.placement.slot, leg.reserve());
                end_turn(leg.placement.cached);
                let sender = LegSender::new(&self.request, input, self.span.as_deref());
                let result =
                    Box::pin(sender.send_single(slot, load, pins_rank, id, reuse, limit)).await;
                let fault = result.as_ref().err().map(|failure| failure.error.fault);
                if fault.is_none_or(Fault::may_have_arrived) {
                    self.retries.arrivals += 1;
                }
                if fault.is_some_and(|fault| fault.is_busy() || !fault.may_have_arrived()) {
                    self.unused_placements.push(leg.placement);
                }
                result.map(Some)
            }
        }
    }

    fn note_answer(&mut self, answer: &Answer, wanted: &PlanRequest<'_>) {
        let (record, context) = (&mut self.record, &self.request.context);
        if answer.status().is_success() {
            if let Some(decode) = &mut record.decode {
                context.router().note_decoding(decode, &wanted.placement);
            }
            record.note_output(answer.body().events().map(|events| events.head_arrived));
            self.retries.refund_after_busy(&context.retry_budget);
            // A stream can last minutes, and until its end a broken worker would keep its traffic.
            blame::judge_failures(context, record, self.failures.drain(..));
        } else if answer.status().is_client_error() {
            let prefill = record.prefill.iter().filter(|_| record.prefilled.is_none());
            self.unused_placements
                .extend(prefill.chain(&record.decode).cloned());
        }
    }

    /// Ends the current attempt's transfer. If its workers may still hold KV blocks, a task frees them,
    /// while the request goes on or after it has ended.
    pub fn end_transfer(&mut self) {
        self.history.prefilled_on = None;
        let (Some(transfer), Some(input)) = (&mut self.transfer, &self.input) else {
            return;
        };
        self.record.prefilled = transfer.prefilled_at();
        self.record.prompt = transfer.prompt_counts();
        self.retries.arrivals += u32::from(transfer.has_sent_prefill());
        if let Some(transfer) = self.transfer.take_if(|ended| cleanup::is_needed(ended)) {
            cleanup::start(&self.request, *transfer, input.clone());
        }
        self.transfer = None;
    }

    /// An answer that is not whole yet keeps its generation.
    pub fn into_content(mut self: Box<Self>, answer: Answer) -> Response<Content> {
        let status = answer.status();
        answer.map(|body| match body {
            AnswerBody::Events(reader) => Content::Relay(Relay {
                reader,
                generation: self,
            }),
            AnswerBody::Unfinished(rest) => Content::Pieces(pieces::relay(rest, self, status)),
            AnswerBody::Whole(body, charge) => {
                let content = Content::Whole(answer::charged(body, charge));
                self.outcome = content.outcome(status);
                content
            }
        })
    }
}

/// Starts the last clean-up, judges the workers and corrects the prefix index.
impl Drop for Generation {
    fn drop(&mut self) {
        self.end_transfer();
        let context = &self.request.context;
        blame::judge_workers(context, &self.record, self.outcome, self.failures.drain(..));
        for placement in &self.unused_placements {
            context.router().retract(placement);
        }
    }
}
