//! Merges the streams of a list's prompts. Their chunks interleave, as they do from one worker.

use std::rc::Rc;

use futures_util::{StreamExt, stream};
use hyper::{HeaderMap, Response};
use serde_json::Value;
use tokio::sync::mpsc;

use super::{
    list::{Failure, List, WRONG_KIND, unusable},
    totals,
};
use crate::{
    body::Api,
    connector::AttemptId,
    error::Outcome,
    generation::MAX_FAN_OUT,
    stream::{
        Content, Events,
        chunk::{Chunk, DONE, Envelope},
        content,
        edits::Edits,
        event::{self, Kind},
    },
};

enum Message {
    /// A prompt has output, and its events follow.
    Began(HeaderMap),
    /// With the prompt's index.
    Events(usize, Events),
    Failed(Failure),
}

struct Merger {
    id: AttemptId,
    list: Rc<List>,
    unfinished: usize,
    envelope: Option<Envelope>,
    usage: Value,
    outcome: Outcome,
}

/// Waits for the first prompt that has output.
pub(super) async fn merge_streams(list: List) -> Result<Response<Content>, Failure> {
    let (request, count, list) = (list.request.clone(), list.parts.count(), Rc::new(list));
    let merger = Merger {
        id: request.id,
        list: list.clone(),
        unfinished: count,
        envelope: None,
        usage: Value::Null,
        outcome: Outcome::Ok,
    };
    let (sender, mut messages) = mpsc::channel(1);
    // A task of their own lets transfers keep their deadlines while the client is slow to read.
    let task = request.spawn(async move {
        let run = async |index| {
            if let Err(failure) = pass_on(&list, index, &sender).await {
                let _ = sender.send(Message::Failed(failure)).await;
            }
        };
        let indexes = stream::iter(0..count);
        indexes.for_each_concurrent(MAX_FAN_OUT, &run).await;
    });
    let headers = match messages.recv().await {
        Some(Message::Began(headers)) => headers,
        Some(Message::Failed(failure)) => return Err(failure),
        _ => return Err(unusable("no answer")),
    };
    let events = stream::unfold(Some((merger, messages, task)), async |open| {
        let (mut merger, mut messages, task) = open?;
        let events = merger.take(messages.recv().await).await;
        let open = events.outcome.is_none().then_some((merger, messages, task));
        Some((events, open))
    });
    let mut response = Response::new(Content::Events(events.fuse().boxed_local()));
    *response.headers_mut() = headers;
    Ok(response)
}

async fn pass_on(list: &List, index: usize, to: &mpsc::Sender<Message>) -> Result<(), Failure> {
    let (head, content) = list.answer(index).await?.into_parts();
    let mut events = content.into_events().map_err(|_| unusable(WRONG_KIND))?;
    let _ = to.send(Message::Began(head.headers)).await;
    while let Some(events) = events.next().await {
        let _ = to.send(Message::Events(index, events)).await;
    }
    Ok(())
}

impl Merger {
    async fn take(&mut self, message: Option<Message>) -> Events {
        let failure = match message {
            Some(Message::Began(_)) => return Events::default(),
            Some(Message::Events(index, events)) => return self.pass(index, &events),
            Some(Message::Failed(failure)) => failure,
            None => unusable("a stream without an end"),
        };
        let mut events = content::as_events(*failure, self.list.api, self.id);
        events.next().await.unwrap_or_default()
    }

    fn pass(&mut self, index: usize, events: &Events) -> Events {
        let mut out = Vec::with_capacity(events.bytes.len());
        for (kind, event) in events.iter() {
            match kind {
                Kind::End => {}
                Kind::Error => {
                    out.extend_from_slice(event);
                    return Events::new(out).ending(events.outcome);
                }
                _ if self.list.api == Api::NativeGenerate => add_index(index, event, &mut out),
                _ => self.pass_chunk(index, event, &mut out),
            }
        }
        if let Some(outcome) = events.outcome {
            self.unfinished -= 1;
            if outcome != Outcome::Ok {
                self.outcome = outcome;
            }
        }
        if self.unfinished > 0 {
            return Events::new(out);
        }
        if let Some(envelope) = self.envelope.as_ref().filter(|_| !self.usage.is_null()) {
            out.extend_from_slice(envelope.usage_event(&self.usage).as_bytes());
        }
        out.extend_from_slice(DONE);
        Events::new(out).ending(Some(self.outcome))
    }

    fn pass_chunk(&mut self, index: usize, event: &[u8], out: &mut Vec<u8>) {
        let Some(chunk) = event::parse_data::<Chunk<'_>>(event) else {
            return out.extend_from_slice(event);
        };
        let envelope = self.envelope.get_or_insert_with(|| Envelope::of(&chunk));
        if chunk.choices.is_empty() {
            return totals::add_usage(
                &mut self.usage,
                chunk.usage,
                self.list.parts.repeats_prompt(index),
            );
        }
        let mut edits = Edits::of(event);
        envelope.apply(&chunk, &mut edits);
        for choice in &chunk.choices {
            totals::renumber(choice, index * self.list.parts.choices, &mut edits);
        }
        edits.write(out);
    }
}

/// In a batch of `/generate`, each event says which prompt it is for.
fn add_index(index: usize, event: &[u8], out: &mut Vec<u8>) {
    match event.trim_ascii_end().strip_suffix(b"}") {
        Some(open) => {
            out.extend_from_slice(open);
            out.extend_from_slice(format!(",\"index\":{index}}}\n\n").as_bytes());
        }
        None => out.extend_from_slice(event),
    }
}
