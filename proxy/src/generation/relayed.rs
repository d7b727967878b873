//! The body that relays one worker's answer. It owns the exchange, which settles when it is dropped.

use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::Response;

use super::{
    answer::{Answer, AnswerBody, Ending},
    attempts::Exchange,
};
use crate::{
    error::{Error, Fault, LegError, Outcome},
    respond,
    stream::events,
};

/// The answer is declared first, so that its leg is closed and its load released before the exchange
/// settles.
pub(crate) struct RelayedBody {
    pub answer: AnswerBody,
    pub exchange: Box<Exchange>,
}

impl RelayedBody {
    pub fn respond(mut exchange: Box<Exchange>, result: Result<Answer, Error>) -> Response<Self> {
        let id = exchange.record.request_id();
        let explain = |error| match exchange.context.config.sidecar {
            Some(_) => respond::sidecar_error(&error, id),
            None => respond::error(&error, id),
        };
        let mut answer = result.unwrap_or_else(|error| explain(error).map(AnswerBody::from));
        exchange.complete_head(&mut answer);
        if answer.status().is_success() && answer.body().whole().is_some_and(events::has_abort) {
            exchange.record.outcome = Some(Outcome::EngineAborted);
        }
        answer.map(|answer| Self { answer, exchange })
    }

    pub fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Fault>>> {
        let data = ready!(self.answer.poll_data(cx));
        Poll::Ready(data.map(|data| data.or_else(|error| self.end_with(error))))
    }

    /// Records that the answer broke off, and returns the event that tells the client. A body that is
    /// not an event stream can only be cut.
    pub fn end_with(&mut self, error: LegError) -> Result<Bytes, Fault> {
        let fault = error.fault;
        let error = self.exchange.note_broken_answer(error).ok_or(fault)?;
        let json = error.to_json(self.exchange.record.request_id());
        self.answer.error_event(&json).ok_or(fault)
    }
}

/// Tells the exchange how far the answer came.
impl Drop for RelayedBody {
    fn drop(&mut self) {
        let exchange = &mut *self.exchange;
        let outcome = match self.answer.ending() {
            _ if exchange.record.outcome.is_some() => return,
            Ending::Unfinished => Outcome::Aborted,
            Ending::Finished => Outcome::of(exchange.record.status.unwrap_or_default()),
            Ending::EngineAborted => Outcome::EngineAborted,
            Ending::RequestError => Outcome::ClientError,
            Ending::WorkerError => {
                exchange.note_broken_answer(Fault::ErrorEvent.into());
                Outcome::WorkerError
            }
        };
        exchange.record.outcome = Some(outcome);
    }
}
