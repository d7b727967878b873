//! Sends the client's request to a worker. Every leg leaves the proxy through [`LegSender::send`].

use std::{
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use futures_util::{StreamExt, stream};
use hyper::{
    Response,
    header::{HeaderValue, TRANSFER_ENCODING},
    http::uri::PathAndQuery,
};
use tokio::time::{Instant, timeout_at};

use super::{Answer, answer::Reading, failure::LegFailure};
use crate::{
    body::{Changes, Chunks, Output},
    config::Deadlines,
    connector::{AttemptId, WorkerMark},
    engine,
    error::{Deadline, Error, Fault, LegError},
    fleet::{Cost, Reservation, Slot, WorkerView},
    observe::{Span, TRACEPARENT},
    request::{Forward, Input, Request, ShardContext, headers},
    stream::{EventFormat, HiddenAddresses},
    upstream::{Connection, Reply, Reuse, Upstream},
};

/// The most workers that one request is being sent to at once.
pub(crate) const MAX_FAN_OUT: usize = 64;

/// When to give up waiting, and which deadline to name then.
#[derive(Clone, Copy)]
pub(crate) struct TimeLimit {
    pub at: Instant,
    pub kind: Deadline,
}

impl TimeLimit {
    /// The time that all of a request's attempts share.
    pub fn until_first_output(deadlines: &Deadlines, streams: bool) -> Self {
        let (wait, kind) = if streams {
            (deadlines.first_token, Deadline::FirstToken)
        } else {
            (deadlines.request, Deadline::Request)
        };
        let at = Instant::now() + wait;
        Self { at, kind }
    }

    pub fn fault(self) -> Fault {
        Fault::Late(self.kind)
    }
}

/// What all legs of one generation have in common.
#[derive(Clone, Copy)]
pub(crate) struct LegSender<'a> {
    pub context: &'a Rc<ShardContext>,
    pub input: &'a Input,
    /// A clean-up's legs have none, since they may outlast it.
    request: Option<&'a Rc<Request>>,
    parent_span: Option<&'a Span>,
}

impl<'a> LegSender<'a> {
    /// `span` is the generation's, if it has one of its own.
    pub fn new(request: &'a Rc<Request>, input: &'a Input, span: Option<&'a Span>) -> Self {
        Self {
            context: &request.context,
            input,
            request: Some(request),
            parent_span: span.or(request.span.as_deref()),
        }
    }

    pub fn for_cleanup(context: &'a Rc<ShardContext>, input: &'a Input) -> Self {
        Self {
            context,
            input,
            request: None,
            parent_span: None,
        }
    }

    pub fn with_input(self, input: &'a Input) -> Self {
        Self { input, ..self }
    }

    /// What every leg to this slot needs in its body.
    pub(super) fn changes_for(self, slot: &Slot) -> Changes<'static> {
        Changes {
            is_tagged: self.input.tag_for(slot).is_some(),
            cache_epoch: slot.view.cache_epoch,
            ..Changes::default()
        }
    }

    pub(super) fn reading(
        self,
        load: Reservation,
        format: Option<EventFormat>,
        hidden: Option<HiddenAddresses>,
    ) -> Reading {
        let tenant = self.request.and_then(|request| request.tenant.clone());
        Reading {
            context: self.context.clone(),
            tenant,
            request_bytes: self.input.bytes().len(),
            load,
            format,
            hidden,
            hides_prompt_ids: self.input.hides_prompt_ids.get(),
        }
    }

    /// Unless `pins_rank`, the worker chooses a rank itself. The future borrows nothing, so a
    /// clean-up can keep it running after the client has left.
    pub fn send(
        self,
        connection: Connection,
        slot: &Slot,
        pins_rank: bool,
        request_id: String,
        body: Chunks,
    ) -> impl Future<Output = Result<Response<Reply>, LegError>> + use<> {
        let (worker, input) = (slot.worker(), self.input);
        worker.legs.fetch_add(1, Relaxed);
        let request_id = HeaderValue::try_from(request_id).expect("our ids are plain ASCII");
        let rank = (pins_rank && slot.view.has_several_ranks()).then_some(slot.rank);
        let rank_header = rank.map(|_| slot.rank_header().into());
        let span = self.parent_span.map(|parent| {
            let mut span = parent.leg(worker.spec.role.name());
            span.text("server.address", &worker.spec.endpoint.host);
            span.number("server.port", worker.spec.endpoint.port);
            rank.inspect(|&rank| span.number("pdproxy.rank", rank));
            span
        });
        let traceparent = span.as_ref().map(|span| span.traceparent());
        let own = [
            (headers::REQUEST_ID, Some(&request_id)),
            (headers::RANK, rank_header.as_ref()),
            (headers::SESSION, input.tag_for(slot)),
            (TRACEPARENT, traceparent.as_ref()),
        ];
        let engine = engine::of(worker);
        let renamed =
            matches!(input.how, Forward::All(_)).then(|| engine.renamed_route(input.target.path()));
        let renamed = renamed.flatten().map(PathAndQuery::from_static);
        let (method, target) = (&input.method, renamed.as_ref().unwrap_or(&input.target));
        let headers = engine.leg_headers(&input.headers);
        let upstream = &self.context.upstream;
        let leg = match input.how {
            Forward::Untouched { .. } => {
                Upstream::request_as_given(worker, method, target, body, &headers)
            }
            _ => upstream.request(worker, method, target, body, own, &headers),
        };
        connection.send(leg, span)
    }

    /// Sends a leg that has no transfer, and waits for its first output.
    pub async fn send_single(
        self,
        slot: &Slot,
        load: Reservation,
        pins_rank: bool,
        id: AttemptId,
        reuse: Reuse,
        limit: TimeLimit,
    ) -> Result<Answer, LegFailure> {
        let (context, input, worker) = (self.context, self.input, slot.worker());
        let waiting = &context.metrics.waiting;
        let _waiting = waiting.enter_leg(worker.id.number(), input.awaiting());
        let leg = async {
            let connection = context.upstream.connect(worker, reuse).await?;
            let (id, mark) = (id.to_string(), WorkerMark::of(worker));
            let body = input.leg_body(slot, Output::AsAsked, &id, mark, self.changes_for(slot));
            let response = self.send(connection, slot, pins_rank, id, body).await?;
            let is_passed_unread = match input.how {
                Forward::Passed => {
                    response.status().is_success()
                        && response.headers().contains_key(TRANSFER_ENCODING)
                }
                Forward::Untouched { .. } => true,
                _ => false,
            };
            let reading = self.reading(load, input.event_format(), None);
            if is_passed_unread {
                return Ok(reading.pass_unread(response));
            }
            let mut answer = reading.open(response).await?;
            answer.body_mut().wait_for_output().await?;
            Ok(answer)
        };
        let result = timeout_at(limit.at, leg).await;
        result
            .unwrap_or_else(|_| Err(limit.fault().into()))
            .map_err(|error: LegError| LegFailure::new(worker, error))
    }

    /// Sends the request to each of these workers, and returns their answers in the same order. It
    /// may change the workers, so it is never retried and never risks a stale connection.
    pub async fn send_to_each(
        self,
        views: &[Arc<WorkerView>],
        limit: TimeLimit,
    ) -> Vec<Result<Answer, Error>> {
        let id = self
            .request
            .map_or_else(AttemptId::random, |request| request.id);
        let legs = stream::iter(views).map(async |view| {
            let slot = Slot::new(view, 0);
            let load = slot.reserve(Cost::default());
            let answer = self.send_single(&slot, load, false, id, Reuse::Never, limit);
            answer.await.map_err(|failure| {
                failure.log(id, None, Some(self.input), self.context);
                failure.to_error()
            })
        });
        legs.buffered(MAX_FAN_OUT).collect().await
    }
}
