//! The stage that counts one prompt's tokens and times its events, for the request's bill.
//!
//! It comes after resuming, so a stream with several legs is counted once, and before merging, so each
//! prompt of a list is counted whatever becomes of the others.

use std::{rc::Rc, sync::Arc};

use futures_util::StreamExt;
use hyper::Response;
use tokio::time::Instant;

use super::{
    Content, Events, Piece, Stage,
    background::Background,
    event::{self, Kind},
    output_estimate,
    usage::{Document, Usage},
};
use crate::{
    body::{Api, JsonBody},
    error::{Error, Outcome},
    fleet::Worker,
    generation::Record,
    request::{Bill, Input, Request},
    scheduler::{CountedBy, Tokens},
};

/// The `usage` of an answer that is too long to hold is sought in this much of its end.
const TAIL: usize = 1024;

/// It adds to the bill when it is dropped.
pub(crate) struct Meter {
    /// The request must not settle before that.
    request: Rc<Request>,
    bill: Rc<Bill>,
    /// The prompt's counts are prefill's if it has answered. The output is estimated as it passes.
    estimate: Tokens,
    max_tokens: u64,
    counted: Option<Tokens>,
    was_sent: bool,
    /// `None` if the answer was given up.
    outcome: Option<Outcome>,
    is_one_sequence: bool,
    hides_progress: bool,
    /// Each event has the counts so far, and all the text so far too.
    has_running_counts: bool,
    /// Decode, and when it could begin.
    decoding: Option<(Arc<Worker>, Instant)>,
    background: Option<Background>,
    last_event: Option<Instant>,
}

impl Meter {
    pub fn new(request: &Rc<Request>, bill: &Rc<Bill>, input: &Input) -> Self {
        let text = input.generation();
        let is_one_sequence = text.is_none_or(|(api, body)| !body.has_several_sequences(api));
        // The engine may then generate for long without the answer showing it.
        let hides = |(api, body): (Api, &JsonBody)| {
            body.hides_reasoning() || body.sets_stream_interval(api)
        };
        let max_tokens = text.map_or(Some(0), |(api, body)| body.max_tokens(api));
        Self {
            request: request.clone(),
            bill: bill.clone(),
            estimate: Tokens {
                prompt: input.most_prompt_tokens(),
                ..Tokens::default()
            },
            max_tokens: max_tokens.filter(|_| is_one_sequence).unwrap_or(u64::MAX),
            counted: None,
            was_sent: false,
            outcome: None,
            decoding: None,
            background: Background::of(input).filter(|_| bill.is_for_tenant()),
            is_one_sequence,
            has_running_counts: input.api() == Some(Api::NativeGenerate),
            hides_progress: !input.streams || text.is_some_and(hides),
            last_event: None,
        }
    }

    fn read(&mut self, usage: Option<Usage<'_>>) {
        self.counted = usage.map_or(self.counted, |usage| usage.tokens(self.counted));
    }

    fn pass(&mut self, events: Events) -> Events {
        self.outcome = events.outcome.or(self.outcome);
        if events.count() > 0 {
            self.end_gap();
        }
        let mut hidden = None;
        for (kind, event) in events.iter() {
            let data = event::data(event).unwrap_or_default();
            if Usage::may_be_in(data)
                && let Some(document) = Document::parse(data)
            {
                let has_only_usage = document.has_no_choice();
                self.read(document.usage);
                if has_only_usage {
                    hidden = Some(event).filter(|_| self.bill.hides_usage);
                    continue;
                }
            }
            if kind == Kind::Output && !self.has_running_counts {
                self.estimate.output += output_estimate::in_event(event);
            }
        }
        let Some(hidden) = hidden else { return events };
        let kept = events
            .iter()
            .map(|(_, event)| event)
            .filter(|&event| event != hidden);
        Events::new(kept.collect::<Vec<_>>().concat()).ending(events.outcome)
    }

    fn end_gap(&mut self) {
        let now = Instant::now();
        self.bill
            .note_gap(self.last_event.replace(now).map(|last| now - last));
    }

    fn used(&self) -> Option<(CountedBy, Tokens)> {
        let is_done = matches!(self.outcome, Some(Outcome::Ok | Outcome::EngineAborted));
        let was_left = self.was_sent && self.outcome.is_none();
        let (counted_by, mut tokens) = match self.counted {
            Some(counted) if is_done => (CountedBy::Worker, counted),
            _ if is_done
                || was_left
                || self.estimate.output > 0
                || (self.has_running_counts && self.counted.is_some()) =>
            {
                let unseen = self.decoding.as_ref().filter(|_| self.hides_progress);
                let by_time =
                    unseen.map_or(0, |(decode, since)| decode.pace.tokens_in(since.elapsed()));
                let known = self.counted.unwrap_or(Tokens {
                    output: 0,
                    ..self.estimate
                });
                let output = self.estimate.output.max(by_time);
                let output = output.min(self.max_tokens).max(known.output);
                (CountedBy::Estimate, Tokens { output, ..known })
            }
            _ => return None,
        };
        // Decode's `usage` may have no place for prefill's hits.
        tokens.cached = tokens.cached.max(self.estimate.cached).min(tokens.prompt);
        Some((counted_by, tokens))
    }
}

impl Stage for Meter {
    fn note(&mut self, record: &Record) {
        self.was_sent = record.attempts > 0;
        self.estimate.cached = record.prompt.cached;
        if record.prompt.length > 0 {
            self.estimate.prompt = record.prompt.length;
        }
        let Some(decode) = &record.decode else { return };
        self.bill.name_model(&decode.slot.view);
        let since = match record.prefill {
            Some(_) => record.prefilled,
            None => record.began,
        };
        self.decoding = since.map(|since| (decode.slot.worker().clone(), since));
        if let Some(background) = &mut self.background {
            background.note_attempt(decode.slot.worker(), record.id);
        }
    }

    fn apply(mut self: Box<Self>, answer: Response<Content>) -> Response<Content> {
        self.outcome = answer.body().outcome(answer.status());
        if !answer.status().is_success() {
            self.outcome = Some(Outcome::of(answer.status()));
            return answer;
        }
        answer.map(|content| match content.into_events() {
            Ok(events) => {
                Content::Events(events.map(move |events| self.pass(events)).boxed_local())
            }
            Err(Content::Pieces(pieces)) => {
                let mut tail = Vec::new();
                let read = move |piece: &Piece| {
                    let data = piece.data.as_deref().unwrap_or_default();
                    tail.extend_from_slice(&data[data.len().saturating_sub(TAIL)..]);
                    tail.drain(..tail.len().saturating_sub(TAIL));
                    self.outcome = piece.outcome;
                    self.read(piece.outcome.and_then(|_| Usage::last_in(&tail)));
                };
                Content::Pieces(pieces.inspect(read).boxed_local())
            }
            Err(content) => {
                if let Content::Whole(json) = &content {
                    self.read(Usage::in_document(json));
                }
                content
            }
        })
    }

    /// A tenant does not pay for a request that a worker or the proxy has failed.
    fn fail(mut self: Box<Self>, error: &Error) {
        self.outcome = Some(error.outcome());
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        // A client may have left because the stream had stalled.
        if self.last_event.is_some() {
            self.end_gap();
        }
        let may_run_on = self.was_sent
            && self.counted.is_none()
            && matches!(self.outcome, None | Some(Outcome::Ok | Outcome::Timeout));
        if let Some(background) = self.background.take().filter(|_| may_run_on) {
            let (context, bill) = (&self.request.context, self.bill.clone());
            return background.follow(context, bill, self.estimate, self.max_tokens);
        }
        let Some((counted_by, tokens)) = self.used() else {
            return;
        };
        if let (CountedBy::Worker, Some((decode, since))) = (counted_by, &self.decoding)
            && self.is_one_sequence
        {
            decode.pace.record(tokens.output, since.elapsed());
        }
        self.bill.add(counted_by, tokens);
    }
}
