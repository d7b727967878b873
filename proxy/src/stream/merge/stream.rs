//! Merges the streams of a list's prompts. Their chunks interleave, as they do from one worker.

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use hyper::{HeaderMap, Response, StatusCode};
use serde_json::Value;

use super::{
    parts::{Parts, Piece, unusable},
    totals,
};
use crate::{
    body::Api,
    error::{Error, Outcome},
    generation::{Answer, Exchange, answer},
    request::ResponseBody,
    stream::{
        chunk::{Chunk, DONE, Envelope},
        edits::Edits,
        events::{self, Framer, Kind},
    },
};

pub(crate) struct MergedStream {
    parts: Parts,
    headers: HeaderMap,
    envelope: Option<Envelope>,
    usage: Value,
    /// How many parts have sent their last event.
    finished: usize,
    has_abort: bool,
}

impl MergedStream {
    /// Waits for the first part that has output. The inner error is a worker's refusal.
    pub(super) async fn open(mut parts: Parts) -> Result<Result<Box<Self>, Answer>, Error> {
        match parts.next().await {
            Some(Piece::Head(head)) => Ok(Ok(Box::new(Self {
                parts,
                headers: head.headers,
                envelope: None,
                usage: Value::Null,
                finished: 0,
                has_abort: false,
            }))),
            Some(Piece::Failed(failure)) => failure.map(Err),
            Some(Piece::Data(..)) | None => Err(unusable("no answer")),
        }
    }

    pub fn respond(mut self: Box<Self>, mut exchange: Box<Exchange>) -> Response<ResponseBody> {
        let mut response = Response::new(());
        *response.headers_mut() = std::mem::take(&mut self.headers);
        exchange.complete_head(&mut response);
        let events = stream::unfold((self, exchange), async |(mut merged, mut exchange)| {
            Some((merged.next(&mut exchange).await?, (merged, exchange)))
        });
        response.map(|()| ResponseBody::Composed(events.fuse().boxed_local()))
    }

    async fn next(&mut self, exchange: &mut Exchange) -> Option<Bytes> {
        let (mut out, record) = (Vec::new(), &mut exchange.record);
        while out.is_empty() && record.outcome.is_none() {
            let failure = match self.parts.next().await {
                Some(Piece::Head(_)) => continue,
                Some(Piece::Data(index, events)) => {
                    record.outcome = self.pass(index, events, &mut out);
                    continue;
                }
                Some(Piece::Failed(failure)) => *failure,
                None => Err(unusable("a stream without an end")),
            };
            let (outcome, event) =
                answer::failure_event(Api::Completions, failure, record.request_id());
            record.outcome = Some(outcome);
            out.extend_from_slice(&event);
        }
        (!out.is_empty()).then(|| out.into())
    }

    /// Returns the stream's outcome, if these events end it.
    fn pass(&mut self, index: usize, events: Bytes, out: &mut Vec<u8>) -> Option<Outcome> {
        let mut outcome = None;
        self.has_abort |= events::has_abort(&events);
        let _ = Framer::default().push(events, |event| match events::classify(event) {
            _ if outcome.is_some() => {}
            Kind::End => outcome = self.end_part(out),
            Kind::Error => {
                out.extend_from_slice(event);
                outcome = Some(Outcome::of(match events::blames_request(event) {
                    true => StatusCode::BAD_REQUEST,
                    false => StatusCode::BAD_GATEWAY,
                }));
            }
            _ => self.pass_chunk(index, event, out),
        });
        outcome
    }

    fn pass_chunk(&mut self, index: usize, event: &[u8], out: &mut Vec<u8>) {
        let Some(chunk) = events::parse_data::<Chunk<'_>>(event) else {
            return out.extend_from_slice(event);
        };
        let envelope = self.envelope.get_or_insert_with(|| Envelope::of(&chunk));
        if chunk.choices.is_empty() {
            return totals::add_usage(&mut self.usage, chunk.usage);
        }
        let mut edits = Edits::of(event);
        envelope.apply(&chunk, &mut edits);
        for choice in &chunk.choices {
            totals::renumber(choice, index * self.parts.choices, &mut edits);
        }
        edits.write(out);
    }

    fn end_part(&mut self, out: &mut Vec<u8>) -> Option<Outcome> {
        self.finished += 1;
        if self.finished < self.parts.count {
            return None;
        }
        if let Some(envelope) = self.envelope.as_ref().filter(|_| !self.usage.is_null()) {
            out.extend_from_slice(envelope.usage_event(&self.usage).as_bytes());
        }
        out.extend_from_slice(DONE);
        Some(if self.has_abort {
            Outcome::EngineAborted
        } else {
            Outcome::Ok
        })
    }
}
