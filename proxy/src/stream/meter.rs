//! Counts a request's tokens and times its events, for its tenant and for the access log.
//!
//! It reads the response on its way to the client. By then the answers of a list are merged and
//! a resumed stream is one again, so every kind of request is counted alike.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, de::IgnoredAny};
use tokio::time::Instant;

use super::{
    events::{self, Framer, Kind},
    usage::Usage,
};
use crate::{
    error::Outcome,
    scheduler::{CountedBy, OpenRequest, Tokens},
};

/// The `usage` of an answer that is too long to hold is sought in this much of its end.
const TAIL: usize = 1024;

#[derive(Default)]
pub(crate) struct Meter {
    /// Present if tokens are counted for a tenant.
    pub open_request: Option<OpenRequest>,
    /// A name from the workers' lists, never from the client.
    pub model: Option<String>,
    pub estimated_prompt: u64,
    /// The proxy asked for the stream's `usage`, and the client did not.
    pub hides_usage: bool,
    /// Decode's `usage` may have no place for these.
    prefill_hits: u64,
    pub longest_gap: Option<Duration>,
    usage: Usage,
    output_events: u64,
    last_event: Option<Instant>,
    framer: Framer,
    tail: Vec<u8>,
}

/// The chunk that has only the `usage`.
#[derive(Deserialize)]
struct UsageChunk {
    #[serde(rename = "choices")]
    _no_choices: [IgnoredAny; 0],
}

impl Meter {
    pub fn add_prefill_hits(&mut self, hits: u64) {
        self.prefill_hits = self.prefill_hits.saturating_add(hits);
    }

    pub fn read_whole(&mut self, json: &[u8]) {
        self.usage = Usage::in_document(json).unwrap_or_default();
    }

    /// Reads a piece of an answer that is neither whole nor a stream of known events.
    pub fn read_piece(&mut self, data: &[u8]) {
        self.tail
            .extend_from_slice(&data[data.len().saturating_sub(TAIL)..]);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL));
    }

    /// Reads a piece of a stream, and returns the events that the client is to get.
    pub fn pass_events(&mut self, data: Bytes) -> Bytes {
        let (mut offset, mut hidden, mut has_event) = (0, None, false);
        let whole = self.framer.push(data, |event| {
            let kind = events::classify(event);
            has_event |= kind != Kind::Comment;
            let data = events::data(event).filter(|data| Usage::may_be_in(data));
            let usage = data.and_then(Usage::in_document);
            self.usage = usage.map_or(self.usage, |usage| usage.after(self.usage));
            if usage.is_some() && events::parse_data::<UsageChunk>(event).is_some() {
                hidden = self.hides_usage.then_some(offset..offset + event.len());
            } else {
                self.output_events += u64::from(kind == Kind::Output);
            }
            offset += event.len();
        });
        if has_event {
            self.end_gap();
        }
        // The leg has framed these bytes once, so no event is too long.
        let whole = whole.unwrap_or_default();
        match hidden {
            Some(usage) => [&whole[..usage.start], &whole[usage.end..]].concat().into(),
            None => whole,
        }
    }

    fn end_gap(&mut self) {
        let now = Instant::now();
        let gap = self.last_event.replace(now).map(|last| now - last);
        self.longest_gap = self.longest_gap.max(gap);
    }

    /// Settles the tenant's account, and returns what the request used. `was_sent` says whether any
    /// worker had it.
    pub fn finish(&mut self, outcome: Outcome, was_sent: bool) -> Option<(CountedBy, Tokens)> {
        // A client may have left because the stream had stalled.
        if self.last_event.is_some() {
            self.end_gap();
        }
        let used = self.used(outcome, was_sent);
        if let Some(mut request) = self.open_request.take() {
            request.charge(used.map_or(0, |(_, tokens)| tokens.total()));
            if let Some((source, tokens)) = used {
                request.count_tokens(self.model.as_deref().unwrap_or(UNLISTED), source, tokens);
            }
        }
        used
    }

    fn used(&self, outcome: Outcome, was_sent: bool) -> Option<(CountedBy, Tokens)> {
        let counted = Usage::last_in(&self.tail).unwrap_or(self.usage).tokens();
        let (source, mut tokens) = match (counted, outcome) {
            (Some(tokens), Outcome::Ok | Outcome::EngineAborted) => (CountedBy::Worker, tokens),
            (_, Outcome::Ok | Outcome::EngineAborted) => {
                (CountedBy::Estimate, self.estimate(counted))
            }
            (_, Outcome::Aborted) if was_sent => (CountedBy::Estimate, self.estimate(counted)),
            _ if self.output_events > 0 => (CountedBy::Estimate, self.estimate(counted)),
            _ => return None,
        };
        tokens.cached = tokens.cached.max(self.prefill_hits).min(tokens.prompt);
        Some((source, tokens))
    }

    /// An event has about one token. `so_far` is what the worker had counted, if anything.
    fn estimate(&self, so_far: Option<Tokens>) -> Tokens {
        let mut tokens = so_far.unwrap_or(Tokens {
            prompt: self.estimated_prompt,
            ..Tokens::default()
        });
        tokens.output = tokens.output.max(self.output_events);
        tokens
    }
}

/// Stands for a model that no worker lists.
pub(crate) const UNLISTED: &str = "unlisted";
