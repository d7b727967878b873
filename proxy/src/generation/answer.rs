//! Reads the start of a worker's answer.
//!
//! It is held back until it shows real output, because until then the request can still be retried. The
//! answer owns its connection and its slot's load, so dropping it releases both.

use std::{mem::take, rc::Rc, sync::Arc, time::Duration};

use bytes::Bytes;
use hyper::{Response, StatusCode, header::CONTENT_LENGTH};
use tokio::time::timeout;

use super::relay::EventReader;
use crate::{
    error::{Cause, Fault, LegError},
    fleet::Reservation,
    request::{ShardContext, headers},
    scheduler::{Charge, Tenant},
    stream::{Correction, EventFormat, HiddenAddresses, MAX_EVENT, StreamProgress},
    upstream::Reply,
};

/// A plain answer up to this size is read whole before any of it is sent, so a cut can be retried.
const HOLD_UP_TO: usize = 1 << 20;
/// Generated text is held up to this size instead, because its `usage` may need correcting.
const HOLD_TEXT_UP_TO: usize = MAX_EVENT;
/// An answer up to this size takes no more than a connection's buffers, and is not counted as memory.
pub(crate) const UNCOUNTED_ANSWER: usize = 64 << 10;
/// The body of a 5xx is not worth much memory or a late retry.
const MAX_ERROR_BODY: usize = 16 << 10;
const ERROR_BODY_WITHIN: Duration = Duration::from_millis(250);

pub(crate) type Answer = Response<AnswerBody>;

pub(crate) enum AnswerBody {
    Whole(Bytes, Option<Charge>),
    Unfinished(Box<Unfinished>),
    Events(Box<EventReader>),
}

/// An answer that is not an event stream, and was too long to hold.
pub(crate) struct Unfinished {
    pub start: Bytes,
    pub reply: Reply,
    pub load: Reservation,
}

/// How an answer is to be read.
pub(super) struct Reading {
    pub context: Rc<ShardContext>,
    pub tenant: Option<Arc<Tenant>>,
    pub request_bytes: usize,
    pub load: Reservation,
    /// Without one, a stream is passed on unread, as a transcription's is.
    pub format: Option<EventFormat>,
    pub hidden: Option<HiddenAddresses>,
    pub hides_prompt_ids: bool,
}

impl Reading {
    /// Reads until it is clear that the worker's engine has begun on the request.
    pub async fn open(self, response: Response<Reply>) -> Result<Answer, LegError> {
        let (mut head, mut reply) = response.into_parts();
        headers::strip_hop_by_hop(&mut head.headers);
        // A 501 is not a failure of the worker. It says only that the model lacks the route.
        if head.status.is_server_error() && head.status != StatusCode::NOT_IMPLEMENTED {
            let read = timeout(ERROR_BODY_WITHIN, reply.read_up_to(MAX_ERROR_BODY));
            let body = Box::pin(read).await.ok().and_then(Result::ok);
            let body = body.filter(|_| reply.has_ended());
            let fault = Fault::Status(head.status);
            let cause =
                body.map(|body| Cause::WorkerAnswer(Response::from_parts(head, body).into()));
            return Err(LegError { fault, cause });
        }
        let is_stream = headers::is_event_stream(&head.headers);
        let length = head.headers.get(CONTENT_LENGTH);
        let length = length.and_then(|length| length.to_str().ok()?.parse().ok());
        if self.hidden.is_some() || is_stream {
            head.headers.remove(CONTENT_LENGTH);
        }
        let body = match self.format {
            Some(format) if is_stream && head.status.is_success() => {
                let mut reader = EventReader::new(reply, self.load, format, self.hidden);
                reader.id_filter = self.hides_prompt_ids.then(Box::default);
                reader.hold_until(StreamProgress::EngineBegun).await?;
                AnswerBody::Events(reader)
            }
            _ if is_stream => self.plain(Bytes::new(), None, reply),
            format => {
                let limit = format.map_or(HOLD_UP_TO, |_| HOLD_TEXT_UP_TO);
                let limit = limit.min(length.unwrap_or(limit));
                let (start, charge) = self.hold(&mut reply, limit).await?;
                self.plain(start, charge, reply)
            }
        };
        Ok(Response::from_parts(head, body))
    }

    /// Passes a response on as it comes, whatever its status and its type.
    pub fn pass_unread(self, mut response: Response<Reply>) -> Answer {
        headers::strip_hop_by_hop(response.headers_mut());
        response.map(|reply| self.plain(Bytes::new(), None, reply))
    }

    async fn hold(
        &self,
        reply: &mut Reply,
        limit: usize,
    ) -> Result<(Bytes, Option<Charge>), LegError> {
        let start = reply.read_up_to(UNCOUNTED_ANSWER).await?;
        if start.len() <= UNCOUNTED_ANSWER {
            return Ok((start, None));
        }
        // The most that it may take is charged at once, or answers could wait for each other's room.
        let mut charge = Charge::new(&self.context.scheduler().memory, self.tenant.clone());
        let room = Box::pin(charge.wait_for_up_to(limit, self.request_bytes));
        let most = room.await.ok_or(Fault::NoMemory)?;
        let mut held = Vec::with_capacity(most);
        held.extend_from_slice(&start);
        reply.append_up_to(most, &mut held).await?;
        charge.lower_to(held.len());
        Ok((held.into(), Some(charge)))
    }

    fn plain(self, mut start: Bytes, charge: Option<Charge>, reply: Reply) -> AnswerBody {
        if let Some(hidden) = &self.hidden {
            start = hidden.remove_from(start);
        }
        if reply.has_ended() {
            return AnswerBody::Whole(start, charge);
        }
        AnswerBody::Unfinished(Box::new(Unfinished {
            start: charged(start, charge),
            reply,
            load: self.load,
        }))
    }
}

pub(super) fn charged(bytes: Bytes, charge: Option<Charge>) -> Bytes {
    match charge {
        Some(charge) => charge.attach(bytes),
        None => bytes,
    }
}

/// Puts prefill's counts into the `usage` of decode's answer, now or when it arrives.
pub(crate) async fn correct_usage(answer: &mut Answer, correction: Correction) {
    match answer.body_mut() {
        AnswerBody::Whole(body, _) => {
            *body = correction.correct_json(take(body)).await;
            answer.headers_mut().remove(CONTENT_LENGTH);
        }
        AnswerBody::Events(reader) => reader.correction = Some(correction),
        AnswerBody::Unfinished(_) => {}
    }
}

impl AnswerBody {
    /// Reads a stream on to its first output. Once that has come, the answer is the client's.
    pub async fn wait_for_output(&mut self) -> Result<(), LegError> {
        match self {
            Self::Events(reader) => reader.hold_until(StreamProgress::Output).await,
            _ => Ok(()),
        }
    }

    /// The body, if all of it has arrived.
    pub fn whole(&self) -> Option<&[u8]> {
        match self {
            Self::Whole(body, _) => Some(body),
            _ => None,
        }
    }

    pub fn events(&self) -> Option<&EventReader> {
        match self {
            Self::Events(reader) => Some(reader),
            _ => None,
        }
    }
}

impl From<Bytes> for AnswerBody {
    fn from(body: Bytes) -> Self {
        Self::Whole(body, None)
    }
}
