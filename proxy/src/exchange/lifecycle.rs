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

use std::{
    cell::Cell,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body_util::Either;
use hyper::{
    Response, StatusCode,
    body::{Body, Frame, SizeHint},
    http::request::Parts,
};
use tokio::{sync::OwnedSemaphorePermit, time::sleep};

use super::{
    blame, broadcast, cleanup,
    context::ShardContext,
    events,
    failure::LegFailure,
    keep_alive::{self, KeepAlive},
    leg::{LegSender, TimeLimit},
    models,
    record::{Caller, RequestRecord},
    relay::{self, Answer, AnswerBody, Ending},
    request::{ClientRequest, Forward},
    retry::Retries,
    stale_models, stored,
    transfer::{Attempt, Transfer},
    upload::Upload,
};
use crate::{
    body::{Api, DecodeOnlyReason},
    connector::AttemptId,
    error::{Deadline, Error, Fault, LegError, Outcome},
    fleet::Slot,
    planner::{History, NextStep, Plan, PlanRequest},
    policy::Placement,
    respond,
    telemetry::Awaiting,
    upstream::Reuse,
};

pub(crate) struct Exchange {
    context: Rc<ShardContext>,
    /// What the metrics, the access log and the trace will say about the request.
    record: RequestRecord,
    /// One of `--max-concurrent-requests`. The exchange's clean-ups share it, so it is free only
    /// once the last of them has ended.
    permit: Option<Rc<OwnedSemaphorePermit>>,
    /// The body counts against `--max-buffered-bytes`, so it is kept only while a leg may need it.
    request: Option<Rc<ClientRequest>>,
    /// The two legs of the current attempt, with the load that they put on their slots.
    transfer: Option<Transfer>,
    /// What the attempts so far have found, for the next plan.
    history: History,
    retries: Retries,
    /// The failed legs that have not been judged yet.
    failures: Vec<LegFailure>,
    /// Slots that were chosen for the prompt, but never computed it.
    unused_placements: Vec<Placement>,
    /// Present with `--sse-keep-alive-secs`, and true once a 200 has gone out ahead of the answer.
    sent_early_head: Option<Rc<Cell<bool>>>,
}

/// The body that is sent to the client.
pub(crate) type ClientBody = Either<ResponseBody, Box<KeepAlive<ResponseBody>>>;

impl Exchange {
    /// `route` labels the request's metrics. With a `caller`, the request goes to the access log.
    pub fn begin(
        context: Rc<ShardContext>,
        route: &'static str,
        caller: Option<Box<Caller>>,
    ) -> Box<Self> {
        Box::new(Self {
            context,
            record: RequestRecord::new(route, caller),
            permit: None,
            request: None,
            transfer: None,
            history: History::default(),
            retries: Retries::default(),
            failures: Vec::new(),
            unused_placements: Vec::new(),
            sent_early_head: None,
        })
    }

    /// Answers a request that goes to no worker.
    pub fn respond_locally(
        self: Box<Self>,
        result: Result<Response<Bytes>, Error>,
    ) -> Response<ClientBody> {
        let answer = result.map(|response| response.map(AnswerBody::from));
        self.respond(answer).map(Either::Left)
    }

    /// Has workers answer the request, and returns once the response's head is known.
    pub async fn forward(
        mut self: Box<Self>,
        how: Forward,
        head: Parts,
        upload: &mut Upload,
    ) -> Response<ClientBody> {
        let request = match self.read_request(how, head, upload).await {
            Ok(request) => request,
            Err(error) => return self.respond_locally(Err(error)),
        };
        let keep_alive = self.context.config.deadlines.sse_keep_alive();
        match keep_alive.filter(|_| request.streams) {
            None => self.serve(request).await.map(Either::Left),
            Some(period) => {
                let (id, sent_head) = (self.record.id, Rc::<Cell<bool>>::default());
                self.sent_early_head = Some(sent_head.clone());
                keep_alive::respond(Box::pin(self.serve(request)), period, id, &sent_head).await
            }
        }
    }

    async fn read_request(
        &mut self,
        how: Forward,
        head: Parts,
        upload: &mut Upload,
    ) -> Result<Rc<ClientRequest>, Error> {
        let shared = &self.context.shared;
        if let Some(tracer) = &shared.tracer {
            self.record.start_span(tracer, &head);
        }
        shared.admission.check_for_room()?;
        let bytes = upload.read(&shared.uploads, &head.headers).await?;
        let uses_sessions =
            shared.planner.router.uses_sessions() || self.context.fleet.snapshot().has_groups;
        let access = &self.context.config.access;
        let request = ClientRequest::parse(how, head, bytes, uses_sessions, access).await?;
        Ok(Rc::new(request))
    }

    async fn serve(mut self: Box<Self>, request: Rc<ClientRequest>) -> Response<ResponseBody> {
        self.request = Some(request.clone());
        let result = match self.admit().await {
            Ok(()) => self.get_answer(&request).await,
            Err(error) => Err(error),
        };
        self.end_transfer();
        self.request = None;
        match (request.api(), self.has_sent_early_head()) {
            (Some(api), true) => self.respond_after_early_head(api, result),
            _ => self.respond(result),
        }
    }

    /// Waits for a permit. This comes after the upload, so that a slow client holds none.
    async fn admit(&mut self) -> Result<(), Error> {
        let waiting = &self.context.metrics.waiting;
        let _waiting = waiting.enter(Awaiting::Turn, self.record.arrived);
        self.permit = Some(Rc::new(self.context.shared.admission.admit().await?));
        Ok(())
    }

    async fn get_answer(&mut self, request: &ClientRequest) -> Result<Answer, Error> {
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
        let awaiting = match request.streams {
            true => Awaiting::FirstToken,
            false => Awaiting::Answer,
        };
        let _waiting = context.metrics.waiting.enter(awaiting, self.record.arrived);
        let result = self.run_attempts(request, &wanted).await;
        let tokens = wanted.placement.prompt.tokens;
        self.record
            .measure_generation(&context, tokens, result.as_ref().err());
        result
    }

    /// The retry loop. It ends with a worker's first output or its refusal, or with an error.
    async fn run_attempts(
        &mut self,
        request: &ClientRequest,
        wanted: &PlanRequest<'_>,
    ) -> Result<Answer, Error> {
        let context = self.context.clone();
        let limit = TimeLimit::until_first_output(&context.config.deadlines, request.streams);
        context.retry_budget.refill_for_a_request();
        let model = wanted.placement.model.as_deref();
        model.inspect(|model| context.fleet.snapshot().note_demand(model));
        let mut replans = 0;
        loop {
            // An ejection or a new engine that a shard has just found must be in the snapshot.
            context.fleet.until_published().await;
            let step = match self.plan(wanted) {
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
            match self.attempt(plan, request, limit).await {
                Ok(Some(mut answer)) => {
                    let hits = self
                        .transfer
                        .as_mut()
                        .and_then(|transfer| transfer.hits.take());
                    self.end_transfer();
                    self.note_answer(&answer, wanted);
                    if let Some(model) = model
                        && replans < stale_models::MAX_REPLANS
                        && stale_models::lacks_model(&answer)
                        && Box::pin(stale_models::recheck_after_refusal(&context, model)).await
                    {
                        replans += 1;
                        self.history.prefilled_on = None;
                        continue;
                    }
                    if let Some(hits) = hits {
                        relay::correct_usage(&mut answer, hits).await;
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
                    self.end_transfer();
                    self.history.prefilled_on = None;
                    self.history.decode_only = Some(DecodeOnlyReason::HoldEnded);
                }
                Err(failure) => {
                    let pause = self.prepare_retry(failure, limit)?;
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
        let step = shared
            .planner
            .plan(wanted, &fleet.snapshot(), &self.history);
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
    async fn attempt(&mut self, plan: Plan, request: &ClientRequest, limit: TimeLimit) -> Attempt {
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
        match plan {
            Plan::Transfer(plan) => {
                let transfer = Transfer::new(self.context.clone(), &plan, id, limit);
                let loads = [plan.prefill.reserve(), plan.decode.reserve()];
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

    /// Records a failed attempt. Returns the pause before the next one, or else the client's error.
    fn prepare_retry(&mut self, failure: LegFailure, limit: TimeLimit) -> Result<Duration, Error> {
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
        if are_all_busy {
            return Err(error);
        }
        let ShardContext {
            config,
            retry_budget,
            ..
        } = &*self.context;
        let attempts = self.record.attempts;
        self.retries
            .next_pause(&config.retries, retry_budget, fault, attempts, limit.at)
            .ok_or(error)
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
        failure.log(self.record.id, self.request.as_deref(), &self.context);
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
            blame::judge_failures(&self.context, record, self.failures.drain(..));
        } else if answer.status().is_client_error() {
            let prefill = record.prefill.iter().filter(|_| record.prefilled.is_none());
            self.unused_placements
                .extend(prefill.chain(&record.decode).cloned());
        }
    }

    /// Ends the current attempt's transfer. If its workers may still hold KV blocks, a task of this
    /// exchange frees them, while the request goes on or after its response has ended.
    fn end_transfer(&mut self) {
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

    /// Makes the response, whose body owns the exchange from here on.
    fn respond(mut self: Box<Self>, result: Result<Answer, Error>) -> Response<ResponseBody> {
        let id = self.record.id;
        let mut answer =
            result.unwrap_or_else(|error| respond::error(&error, id).map(AnswerBody::from));
        self.record.status = Some(answer.status());
        let routing_headers = self.context.config.routing.routing_headers;
        self.record
            .add_headers(answer.headers_mut(), routing_headers);
        answer.map(|answer| ResponseBody {
            answer,
            exchange: self,
        })
    }

    fn has_sent_early_head(&self) -> bool {
        self.sent_early_head.as_ref().is_some_and(|sent| sent.get())
    }

    /// The client has its 200 already, so anything but a stream must become an error event.
    fn respond_after_early_head(
        mut self: Box<Self>,
        api: Api,
        result: Result<Answer, Error>,
    ) -> Response<ResponseBody> {
        let (status, error) = match result {
            Ok(answer) if answer.body().is_event_stream() => return self.respond(Ok(answer)),
            Ok(answer) => answer.body().as_error(answer.status(), self.record.id),
            Err(error) => (error.status(), error.to_json(self.record.id)),
        };
        self.record.outcome = Some(Outcome::of(status));
        let event = events::error_event(api, &error, 0);
        self.respond(Ok(Response::new(event.into())))
    }

    /// Records that the answer broke off after its first output. It is too late for a retry.
    fn note_broken_answer(&mut self, error: LegError) -> Option<(Error, AttemptId)> {
        let worker = self.record.decode.as_ref()?.slot.worker();
        let failure = LegFailure::after_output(worker, error);
        let error = failure.to_error();
        self.record.outcome = Some(Outcome::of(error.status()));
        self.note_failure(failure);
        Some((error, self.record.id))
    }

    /// Runs once, when the response has ended or the client has left. It starts the last clean-up,
    /// judges the workers, corrects the prefix index, and writes the metrics and the access log.
    fn settle(&mut self) {
        if self
            .request
            .as_ref()
            .is_some_and(|request| request.api().is_some())
        {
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
        self.record.finish(&self.context.metrics);
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.settle();
    }
}

/// Relays an answer to the client. The answer is declared first, so that its leg is closed and its
/// load released before the exchange settles.
pub(crate) struct ResponseBody {
    answer: AnswerBody,
    exchange: Box<Exchange>,
}

impl Body for ResponseBody {
    type Data = Bytes;
    /// An error cuts the client's connection. For a body that is not an event stream,
    /// that is the only way left to say that it is incomplete.
    type Error = Fault;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Fault>>> {
        let data = ready!(self.answer.poll_data(cx)).map(|data| {
            data.or_else(|error| {
                let fault = error.fault;
                let (error, id) = self.exchange.note_broken_answer(error).ok_or(fault)?;
                self.answer.error_event(&error.to_json(id)).ok_or(fault)
            })
        });
        Poll::Ready(data.map(|data| data.map(Frame::data)))
    }

    fn is_end_stream(&self) -> bool {
        self.answer.whole().is_some_and(<[u8]>::is_empty)
    }

    fn size_hint(&self) -> SizeHint {
        let length = self.answer.whole().map(|whole| whole.len() as u64);
        length.map(SizeHint::with_exact).unwrap_or_default()
    }
}

/// Tells the exchange how far the answer came.
impl Drop for ResponseBody {
    fn drop(&mut self) {
        let exchange = &mut *self.exchange;
        let outcome = match self.answer.ending() {
            _ if exchange.record.outcome.is_some() => return,
            Ending::Unfinished => Outcome::Aborted,
            Ending::Finished => Outcome::of(exchange.record.status.unwrap_or_default()),
            Ending::RequestError => Outcome::ClientError,
            Ending::WorkerError => {
                exchange.note_broken_answer(Fault::ErrorEvent.into());
                Outcome::WorkerError
            }
        };
        exchange.record.outcome = Some(outcome);
    }
}
