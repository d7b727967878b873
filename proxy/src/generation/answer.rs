//! Reads a worker's answer and passes it on to the client.
//!
//! The start of an answer is held back until it shows real output, because until then the request
//! can still be retried. After that, a stream is relayed in whole events as they arrive. The answer
//! owns its connection and its slot's load, so dropping it releases both.

use std::{
    future::poll_fn,
    mem::take,
    rc::Rc,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use hyper::{Response, StatusCode, header::CONTENT_LENGTH};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use crate::{
    body::Api,
    connector::AttemptId,
    error::{Cause, Deadline, Error, Fault, LegError, Outcome},
    fleet::Reservation,
    request::{ShardContext, headers},
    stream::{
        Correction, EventFormat, Framer, HiddenAddresses, Kind, MAX_EVENT, PromptCounts,
        StreamProgress, events,
    },
    upstream::{MAX_PIECE, MAX_SILENCE, Reply},
    util::LazyTimer,
};

/// A plain answer up to this size is read whole before any of it is sent, so a cut can be retried.
const HOLD_UP_TO: usize = 1 << 20;
/// Generated text is held up to this size instead, because its `usage` may need correcting.
const HOLD_TEXT_UP_TO: usize = MAX_EVENT;
/// The body of a 5xx is not worth much memory or a late retry.
const MAX_ERROR_BODY: usize = 16 << 10;
const ERROR_BODY_WITHIN: Duration = Duration::from_millis(250);
/// A stream's growing context is added to its slot's load once in this many events.
const GROWTH_STEP: u64 = 256;

pub(crate) type Answer = Response<AnswerBody>;

/// Marks a response that is passed on as it comes, whatever its status and its type.
#[derive(Clone)]
pub(super) struct PassUnread;

pub(crate) struct AnswerBody {
    /// What has been read but not sent yet.
    held: Bytes,
    rest: Rest,
}

enum Rest {
    Nothing,
    Plain(Box<PlainBody>),
    Events(Box<EventStream>),
}

/// How far an answer has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    Unfinished,
    Finished,
    /// The stream ended in good order, but before its generation was done.
    EngineAborted,
    /// The worker ended its stream with an error event that blames the request.
    RequestError,
    /// The worker ended its stream with any other error event.
    WorkerError,
}

/// Reads an answer until it is clear that the worker's engine has begun on the request. Without a
/// `format`, a stream is passed on unread, as a transcription's is.
pub(super) async fn open(
    context: &Rc<ShardContext>,
    response: Response<Reply>,
    load: Reservation,
    format: Option<EventFormat>,
    hidden: Option<HiddenAddresses>,
) -> Result<Answer, LegError> {
    let (mut head, mut reply) = response.into_parts();
    headers::strip_hop_by_hop(&mut head.headers);
    // A 501 is not a failure of the worker. It says only that the model lacks the route.
    if head.status.is_server_error()
        && head.status != StatusCode::NOT_IMPLEMENTED
        && head.extensions.get::<PassUnread>().is_none()
    {
        let read = timeout(ERROR_BODY_WITHIN, reply.read_up_to(MAX_ERROR_BODY));
        let body = Box::pin(read).await.ok().and_then(Result::ok);
        let (fault, body) = (
            Fault::Status(head.status),
            body.filter(|_| reply.has_ended()),
        );
        let answer = body.map(|body| Arc::new(Response::from_parts(head, body)));
        let cause = answer.map(Cause::WorkerAnswer);
        return Err(LegError { fault, cause });
    }
    let is_stream = headers::is_event_stream(&head.headers);

    let mut body = AnswerBody::from(Bytes::new());
    match format {
        Some(format) if is_stream && head.status.is_success() => {
            head.headers.remove(CONTENT_LENGTH);
            let mut stream = EventStream::new(context.clone(), reply, load, format, hidden);
            stream.hold_until(StreamProgress::EngineBegun).await?;
            body.rest = Rest::Events(stream);
        }
        _ => {
            if !is_stream && head.extensions.get::<PassUnread>().is_none() {
                let limit = format.map_or(HOLD_UP_TO, |_| HOLD_TEXT_UP_TO);
                body.held = reply.read_up_to(limit).await?;
            }
            if let Some(hidden) = hidden {
                body.held = hidden.remove_from(body.held);
                head.headers.remove(CONTENT_LENGTH);
            }
            if !reply.has_ended() {
                body.rest = Rest::Plain(Box::new(PlainBody {
                    reply,
                    deadline: Instant::now() + context.config.deadlines.request,
                    timer: LazyTimer::default(),
                    _load: load,
                }));
            }
        }
    }
    Ok(Response::from_parts(head, body))
}

/// Puts prefill's counts into the `usage` of decode's answer, now or when it arrives.
pub(crate) async fn correct_usage(answer: &mut Answer, mut correction: Correction) {
    let body = answer.body_mut();
    let length = body.held.len();
    match &mut body.rest {
        Rest::Nothing => body.held = correction.correct_json(take(&mut body.held)).await,
        Rest::Events(stream) => {
            poll_fn(|cx| correction.poll_correct_events(cx, &mut body.held)).await;
            stream.correction = Some(correction);
        }
        Rest::Plain(_) => {}
    }
    if body.held.len() != length {
        answer.headers_mut().remove(CONTENT_LENGTH);
    }
}

/// Ends a stream whose 200 has gone out, with the proxy's error or a worker's answer that is no stream.
pub(crate) fn failure_event(
    api: Api,
    failure: Result<Answer, Error>,
    id: AttemptId,
) -> (Outcome, Bytes) {
    let (status, error) = match failure {
        Ok(answer) => answer.body().as_error(answer.status(), id),
        Err(error) => (error.status(), error.to_json(id)),
    };
    (Outcome::of(status), events::error_event(api, &error, 0))
}

impl AnswerBody {
    /// Reads a stream on to its first output. Once that has come, the answer is the client's.
    pub async fn wait_for_output(&mut self) -> Result<(), LegError> {
        if let Rest::Events(stream) = &mut self.rest {
            stream.hold_until(StreamProgress::Output).await?;
            stream.load.prefilled();
            self.held = take(&mut stream.held).freeze();
        }
        Ok(())
    }

    /// The next bytes for the client. After an error there are no more.
    pub fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, LegError>>> {
        let data = match &mut self.rest {
            _ if self.held.len() > MAX_PIECE => self.held.split_to(MAX_PIECE),
            _ if !self.held.is_empty() => take(&mut self.held),
            Rest::Nothing => return Poll::Ready(None),
            Rest::Plain(body) => return body.poll_data(cx),
            Rest::Events(stream) => return stream.poll_events(cx),
        };
        Poll::Ready(Some(Ok(data)))
    }

    pub async fn next(&mut self) -> Option<Result<Bytes, LegError>> {
        poll_fn(|cx| self.poll_data(cx)).await
    }

    /// Returns `None` if the answer breaks off, or is longer than one event may be.
    pub async fn read_whole(&mut self) -> Option<Vec<u8>> {
        let mut whole = Vec::new();
        while let Some(data) = self.next().await {
            whole.extend_from_slice(&data.ok().filter(|_| whole.len() <= MAX_EVENT)?);
        }
        Some(whole)
    }

    /// The cache counts that a stream's `usage` will give, or 0 if they are not known.
    pub fn prompt_counts(&mut self) -> PromptCounts {
        match &mut self.rest {
            Rest::Events(stream) => stream
                .correction
                .as_mut()
                .map(Correction::known)
                .unwrap_or_default(),
            Rest::Nothing | Rest::Plain(_) => PromptCounts::default(),
        }
    }

    /// The event that ends a broken stream, or `None` if the answer is not an event stream.
    pub fn error_event(&self, error: &Value) -> Option<Bytes> {
        let stream = self.event_stream()?;
        Some(events::error_event(stream.format.api, error, stream.events))
    }

    pub fn ending(&self) -> Ending {
        match &self.rest {
            Rest::Events(stream) if stream.ending == Ending::Finished && stream.has_abort => {
                Ending::EngineAborted
            }
            Rest::Events(stream) => stream.ending,
            Rest::Plain(body) if !body.reply.has_ended() => Ending::Unfinished,
            Rest::Plain(_) | Rest::Nothing => Ending::Finished,
        }
    }

    /// The body, if all of it has arrived.
    pub fn whole(&self) -> Option<&[u8]> {
        matches!(self.rest, Rest::Nothing).then_some(&self.held)
    }

    pub fn is_event_stream(&self) -> bool {
        self.event_stream().is_some()
    }

    /// When a stream's worker sent its head.
    pub fn head_arrived(&self) -> Option<Instant> {
        self.event_stream().map(|stream| stream.head_arrived)
    }

    fn event_stream(&self) -> Option<&EventStream> {
        match &self.rest {
            Rest::Events(stream) => Some(stream),
            Rest::Nothing | Rest::Plain(_) => None,
        }
    }

    /// Describes an answer that should have been a stream as an error in OpenAI's shape.
    fn as_error(&self, status: StatusCode, id: AttemptId) -> (StatusCode, Value) {
        if status.is_success() {
            let error = Error::of_decode(Fault::Unusable("an answer that is not a stream"));
            return (error.status(), error.to_json(id));
        }
        let refusal = match serde_json::from_slice::<Value>(&self.held) {
            Ok(refusal) if refusal["error"].is_object() => refusal,
            _ => json!({"error": {
                "message": String::from_utf8_lossy(&self.held),
                "type": "invalid_request_error",
                "code": status.as_u16(),
            }}),
        };
        (status, refusal)
    }
}

impl From<Bytes> for AnswerBody {
    fn from(held: Bytes) -> Self {
        Self {
            held,
            rest: Rest::Nothing,
        }
    }
}

struct EventStream {
    context: Rc<ShardContext>,
    reply: Reply,
    load: Reservation,
    format: EventFormat,
    framer: Framer,
    /// The events up to the first output.
    held: BytesMut,
    progress: StreamProgress,
    ending: Ending,
    /// How many events have come, comments not counted.
    events: u64,
    head_arrived: Instant,
    last_event: Instant,
    idle_timer: LazyTimer,
    is_closed: bool,
    has_abort: bool,
    hidden: Option<HiddenAddresses>,
    /// Present if the prompt was computed on a prefill worker.
    correction: Option<Correction>,
    /// Events that wait for prefill's counts.
    uncorrected: Bytes,
}

impl EventStream {
    fn new(
        context: Rc<ShardContext>,
        reply: Reply,
        load: Reservation,
        format: EventFormat,
        hidden: Option<HiddenAddresses>,
    ) -> Box<Self> {
        let now = Instant::now();
        Box::new(Self {
            context,
            reply,
            load,
            format,
            framer: Framer::default(),
            held: BytesMut::new(),
            progress: StreamProgress::Queued,
            ending: Ending::Unfinished,
            events: 0,
            head_arrived: now,
            last_event: now,
            idle_timer: LazyTimer::default(),
            is_closed: false,
            has_abort: false,
            hidden,
            correction: None,
            uncorrected: Bytes::new(),
        })
    }

    /// Reads and holds events until they show that the worker has come this far. Fails if the worker
    /// reports an error of its own before any output.
    async fn hold_until(&mut self, wanted: StreamProgress) -> Result<(), LegError> {
        while self.progress < wanted {
            if self.held.len() > MAX_EVENT {
                return Err(Fault::Unusable("more than 16 MiB of events without output").into());
            }
            let chunk = self.reply.next().await.ok_or(Fault::Closed)??;
            let (before, mut failure) = (self.events, None);
            let whole = self.framer.push(chunk, |event| {
                let kind = count(event, &mut self.events, &mut self.ending);
                if self.progress < StreamProgress::Output {
                    self.progress = self.progress.max(self.format.progress(kind, event));
                    if self.ending == Ending::WorkerError {
                        let message = events::data(event).and_then(events::error_message);
                        let fault = match events::says_busy(event) {
                            true => Fault::BusyEvent,
                            false => Fault::ErrorEvent,
                        };
                        failure.get_or_insert(fault.with_message(message));
                    }
                }
            })?;
            failure.map_or(Ok(()), Err)?;
            match self.events > before {
                true => self.last_event = Instant::now(),
                false => self.check_worker_has_not_stopped()?,
            }
            let whole = self.for_client(whole);
            self.held.extend_from_slice(&whole);
        }
        Ok(())
    }

    /// The path of every token after the first.
    fn poll_events(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, LegError>>> {
        while !self.is_closed {
            if !self.uncorrected.is_empty() {
                if let Some(correction) = &mut self.correction {
                    ready!(correction.poll_correct_events(cx, &mut self.uncorrected));
                }
                return Poll::Ready(Some(Ok(take(&mut self.uncorrected))));
            }
            let error: LegError = match self.reply.poll_data(cx) {
                Poll::Ready(Some(Ok(chunk))) => match self.take_whole_events(chunk) {
                    // Even an empty slice would keep the read buffer.
                    Ok(events) if events.is_empty() => continue,
                    Ok(events) => {
                        self.uncorrected = events;
                        continue;
                    }
                    Err(fault) => fault.into(),
                },
                Poll::Ready(Some(Err(error))) => error,
                Poll::Ready(None) => Fault::Closed.into(),
                Poll::Pending => {
                    let deadline = self.last_event + self.context.config.deadlines.stream_idle;
                    ready!(self.idle_timer.poll_until(cx, deadline));
                    Fault::Late(Deadline::StreamIdle).into()
                }
            };
            self.is_closed = true;
            // Once the worker has sent its last event, how the connection ends does not matter.
            if self.ending == Ending::Unfinished {
                self.reply.trace_failure(error.fault);
                return Poll::Ready(Some(Err(error)));
            }
        }
        Poll::Ready(None)
    }

    fn take_whole_events(&mut self, chunk: Bytes) -> Result<Bytes, Fault> {
        let before = self.events;
        let whole = self.framer.push(chunk, |event| {
            count(event, &mut self.events, &mut self.ending);
        })?;
        if self.events > before {
            let now = Instant::now();
            let gaps = &self.context.metrics.gaps;
            gaps.record(now - self.last_event, self.events - before);
            self.last_event = now;
            self.load.worker.note_served();
        } else {
            self.check_worker_has_not_stopped()?;
        }
        let steps = self.events / GROWTH_STEP - before / GROWTH_STEP;
        if steps > 0 {
            self.load.grow(steps * GROWTH_STEP);
        }
        Ok(self.for_client(whole))
    }

    fn for_client(&mut self, events: Bytes) -> Bytes {
        self.has_abort |= events::has_abort(&events);
        match &self.hidden {
            Some(hidden) => hidden.remove_from(events),
            None => events,
        }
    }

    /// The connection notices a stopped worker by its silence, but vLLM's keep-alive comments go on
    /// after its engine has stopped. So this is checked for data that holds no event.
    fn check_worker_has_not_stopped(&self) -> Result<(), Fault> {
        match self.last_event.elapsed() > MAX_SILENCE && self.load.worker.has_stopped() {
            true => Err(Fault::Stopped),
            false => Ok(()),
        }
    }
}

/// Counts an event and returns its kind. The first event that ends the stream sets `ending`.
fn count(event: &[u8], events: &mut u64, ending: &mut Ending) -> Kind {
    let kind = events::classify(event);
    *events += u64::from(kind != Kind::Comment);
    if *ending == Ending::Unfinished {
        *ending = match kind {
            Kind::End => Ending::Finished,
            Kind::Error if events::blames_request(event) => Ending::RequestError,
            Kind::Error => Ending::WorkerError,
            Kind::Comment | Kind::Accepted | Kind::Started | Kind::Output => Ending::Unfinished,
        };
    }
    kind
}

/// The rest of an answer that is not an event stream, and was too long to hold.
struct PlainBody {
    reply: Reply,
    deadline: Instant,
    timer: LazyTimer,
    _load: Reservation,
}

impl PlainBody {
    fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, LegError>>> {
        if let Poll::Ready(next) = self.reply.poll_data(cx) {
            return Poll::Ready(next);
        }
        ready!(self.timer.poll_until(cx, self.deadline));
        Poll::Ready(Some(Err(Fault::Late(Deadline::Request).into())))
    }
}
