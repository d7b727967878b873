//! A worker's answer on its way to the client. It owns the slot's load, so the end of the body, an
//! error and a vanished client all release it.

use std::{
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use hyper::{
    Response, StatusCode,
    body::{Body, Frame, SizeHint},
    header::{CONTENT_LENGTH, CONTENT_TYPE},
};
use tokio::time::Instant;

use super::{
    Handoff, headers,
    stream::{EventStream, Events},
};
use crate::{
    connector::AttemptId,
    error::{Deadline, Fault, Outcome},
    fleet::Reservation,
    timer::LazyTimer,
    upstream::Reply,
};

/// An answer up to this size is read whole before any of it leaves, so that a cut can be retried.
const HOLD_UP_TO: usize = 1 << 20;
/// hyper copies each frame into a buffer that the connection then keeps.
const MAX_FRAME: usize = 64 << 10;

pub(crate) type Answer = Response<AnswerBody>;

pub(crate) struct AnswerBody {
    held: Bytes,
    rest: Rest,
}

enum Rest {
    Nothing,
    Bytes(Box<Remainder>),
    Events(Box<EventStream>),
}

struct Remainder {
    reply: Reply,
    deadline: Instant,
    alarm: LazyTimer,
    fault: Option<Fault>,
    _load: Reservation,
}

/// Fails on the statuses that are the worker's fault. A 501 says only that its model lacks a route.
pub(super) fn check_status(status: StatusCode) -> Result<(), Fault> {
    match status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED {
        true => Err(Fault::Status(status)),
        false => Ok(()),
    }
}

/// Reads as far as it takes to know that the answer is worth relaying.
pub(super) async fn open(
    handoff: Rc<Handoff>,
    response: Response<Reply>,
    load: Reservation,
    events: Option<Events>,
    id: AttemptId,
) -> Result<Answer, Fault> {
    let (mut head, mut reply) = response.into_parts();
    check_status(head.status)?;
    headers::strip_hop_by_hop(&mut head.headers);
    head.version = hyper::Version::HTTP_11;
    let content_type = head.headers.get(CONTENT_TYPE);
    let is_stream =
        content_type.is_some_and(|value| value.as_bytes().starts_with(b"text/event-stream"));

    let (held, rest) = match events {
        Some(events) if is_stream && head.status.is_success() => {
            head.headers.remove(CONTENT_LENGTH);
            let (held, stream) = EventStream::open(handoff, reply, load, events, id).await?;
            (held, Rest::Events(Box::new(stream)))
        }
        _ => {
            // A stream that is not generated text, such as a transcription, passes as it comes.
            let held = match is_stream {
                true => Bytes::new(),
                false => reply.read_up_to(HOLD_UP_TO).await?,
            };
            let rest = match reply.has_ended() {
                true => Rest::Nothing,
                false => Rest::Bytes(Box::new(Remainder {
                    reply,
                    deadline: Instant::now() + handoff.config.deadlines.request,
                    alarm: LazyTimer::default(),
                    fault: None,
                    _load: load,
                })),
            };
            (held, rest)
        }
    };
    Ok(Response::from_parts(head, AnswerBody { held, rest }))
}

impl From<Bytes> for AnswerBody {
    fn from(held: Bytes) -> Self {
        Self {
            held,
            rest: Rest::Nothing,
        }
    }
}

impl AnswerBody {
    /// For a stream that has just opened: when its head came, and its first output.
    pub(super) fn opened(&self) -> Option<(Instant, Instant)> {
        match &self.rest {
            Rest::Events(stream) => Some(stream.times()),
            Rest::Nothing | Rest::Bytes(_) => None,
        }
    }

    /// The body, if all of it has arrived.
    pub(super) fn whole(&self) -> Option<&[u8]> {
        matches!(self.rest, Rest::Nothing).then_some(&self.held)
    }

    /// How the request has ended if the body is dropped now.
    pub fn outcome(&self, status: StatusCode) -> Outcome {
        match &self.rest {
            Rest::Events(stream) => stream.outcome().unwrap_or(Outcome::Aborted),
            Rest::Bytes(rest) => match rest.fault {
                Some(Fault::Late(_)) => Outcome::Timeout,
                Some(_) => Outcome::WorkerError,
                None if rest.reply.has_ended() => Outcome::of(status),
                None => Outcome::Aborted,
            },
            Rest::Nothing => Outcome::of(status),
        }
    }
}

impl Remainder {
    fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Fault>>> {
        let next = match self.reply.poll_data(cx) {
            Poll::Ready(next) => next,
            Poll::Pending => {
                ready!(self.alarm.poll_until(cx, self.deadline));
                Some(Err(Fault::Late(Deadline::Request)))
            }
        };
        self.fault = next.clone().and_then(Result::err);
        Poll::Ready(next)
    }
}

impl Body for AnswerBody {
    type Data = Bytes;
    /// Makes hyper cut the client's connection, the only way left to say that a body is not whole.
    type Error = Fault;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Fault>>> {
        let data = match &mut *self {
            Self { held, .. } if held.len() > MAX_FRAME => Some(Ok(held.split_to(MAX_FRAME))),
            Self { held, .. } if !held.is_empty() => Some(Ok(std::mem::take(held))),
            Self { rest, .. } => match rest {
                Rest::Nothing => None,
                Rest::Bytes(rest) => ready!(rest.poll_data(cx)),
                Rest::Events(stream) => ready!(stream.poll_events(cx)).map(Ok),
            },
        };
        Poll::Ready(data.map(|data| data.map(Frame::data)))
    }

    fn is_end_stream(&self) -> bool {
        self.held.is_empty() && matches!(self.rest, Rest::Nothing)
    }

    fn size_hint(&self) -> SizeHint {
        match self.rest {
            Rest::Nothing => SizeHint::with_exact(self.held.len() as u64),
            Rest::Bytes(_) | Rest::Events(_) => SizeHint::new(),
        }
    }
}
