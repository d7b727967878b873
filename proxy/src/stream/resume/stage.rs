//! Relays a stream that can be resumed, and puts a new leg in the place of one that breaks or moves.

use std::{mem::take, rc::Rc, time::Duration};

use futures_util::{StreamExt, stream};
use hyper::Response;
use tokio::time::Instant;
use tracing::{info, warn};

use super::{
    fitness,
    successor::{Current, NextLeg, Occasion, Search, decode_of},
    transcript::Transcript,
};
use crate::{
    body::{StreamSettings, Unresumable},
    error::{Error, Fault, Outcome},
    generation::{MAX_ARRIVALS, Relay},
    observe::series,
    request::{Feature, Input, Request},
    scheduler::Charge,
    stream::{Content, Events, Stage, chunk::DONE, event::Kind},
};

/// The wait before a move is tried again. It doubles each time.
const MOVE_AGAIN_AFTER: Duration = Duration::from_millis(500);

/// `--resume-streams`.
pub(crate) struct Resuming;

impl Feature for Resuming {
    fn prepare(&self, _: &mut Request, input: &mut Input) -> Result<(), Error> {
        if input.streams {
            input.copy_head();
        }
        Ok(())
    }

    fn stage(&self, _: &Rc<Request>, input: &Rc<Input>) -> Option<Box<dyn Stage>> {
        let settings = input.stream_settings()?;
        input.returns_ids.set(settings.is_ok());
        let is_unasked = settings.as_ref().is_ok_and(|settings| !settings.wants_ids);
        // An early token's stream is checked against the ids in its first event.
        input
            .hides_prompt_ids
            .set(is_unasked && input.early.get().is_none());
        let input = input.clone();
        Some(Box::new(Start(settings.map(|settings| (input, settings)))))
    }
}

struct Start(Result<(Rc<Input>, StreamSettings), Unresumable>);

impl Stage for Start {
    fn apply(self: Box<Self>, mut answer: Response<Content>) -> Response<Content> {
        // They are taken in any case, as a stream that cannot be resumed must not keep them.
        let prompt_ids = match answer.body_mut() {
            Content::Relay(relay) => relay.take_prompt_ids(),
            _ => None,
        };
        let start = match (answer.body(), self.0) {
            (Content::Relay(relay), Ok((input, settings))) => {
                fitness::engines_obstacle(&relay.generation, &input)
                    .map_or(Ok((input, settings)), Err)
            }
            (_, start) => start,
        };
        answer.map(|content| match (content, start) {
            (Content::Relay(relay), Ok((input, settings))) => {
                let begun = input.early.get().and_then(|early| early.take_transcript());
                let resumable = Box::new(Resumable {
                    request: relay.generation.request.clone(),
                    charge: relay.generation.request.charge(),
                    relay: Some(relay),
                    transcript: begun
                        .unwrap_or_else(|| Transcript::new(settings).with_prompt(prompt_ids)),
                    input: Some(input),
                    arrivals: 0,
                    next_move: None,
                });
                let events = stream::unfold(resumable, async |mut resumable| {
                    Some((resumable.next().await?, resumable))
                });
                Content::Events(events.fuse().boxed_local())
            }
            (Content::Relay(relay), Err(why)) => {
                let count = move |events: &Events| {
                    if events.outcome.is_some_and(Outcome::is_our_failure) {
                        series::count_result(series::STREAM_RESUMES, Err(why));
                    }
                };
                Content::Events(relay.inspect(count).boxed_local())
            }
            (content, _) => content,
        })
    }
}

struct Resumable {
    request: Rc<Request>,
    /// The current leg, until the stream has failed.
    relay: Option<Relay>,
    transcript: Transcript,
    /// It is freed once the stream can no longer be resumed.
    input: Option<Rc<Input>>,
    charge: Charge,
    /// How many legs have reached an engine in the place of a broken one.
    arrivals: u32,
    /// After a move that failed, when to try again, and how long that wait is.
    next_move: Option<(Instant, Duration)>,
}

impl Resumable {
    async fn next(&mut self) -> Option<Events> {
        let mut out = Vec::new();
        let moved = if self.is_due_to_move() {
            Box::pin(self.move_away(&mut out)).await
        } else {
            None
        };
        let mut events = match moved {
            Some(events) => events,
            None => self.relay.as_mut()?.next().await?,
        };
        while let Some(error) = self.pass(&events, &mut out) {
            match Box::pin(self.recover(&mut out)).await {
                Ok(next) => events = next,
                Err(why) => {
                    let (id, why) = (self.request.id, why.label());
                    warn!("request {id}: its stream was not resumed ({why})");
                    out.extend_from_slice(&error);
                    break;
                }
            }
        }
        Some(Events::new(out).ending(events.outcome))
    }

    /// If the leg has failed, returns the events that say so. The client gets them only if the stream cannot go on.
    fn pass(&mut self, events: &Events, out: &mut Vec<u8>) -> Option<Vec<u8>> {
        let (transcript, mut error) = (&mut self.transcript, None);
        out.reserve(events.bytes.len());
        for (kind, event) in events.iter() {
            match kind {
                Kind::Output => transcript.pass(event, out),
                Kind::Error if events.outcome.is_some_and(Outcome::is_our_failure) => {
                    // vLLM follows its own error with this.
                    let fault = self.relay.as_ref().and_then(Relay::fault);
                    let is_workers = fault == Some(Fault::ErrorEvent);
                    error = Some([event, if is_workers { DONE } else { b"" }].concat());
                    break;
                }
                kind => {
                    transcript.has_last_token |= kind != Kind::Comment;
                    out.extend_from_slice(event);
                }
            }
        }
        if !self.charge.try_raise_to(transcript.memory()) {
            transcript.give_up(Unresumable::Memory);
        }
        if transcript.obstacle.is_some() && self.input.take().is_some() {
            self.charge = self.request.charge();
        }
        error
    }

    /// Returns the events that follow those of a leg that has broken off.
    async fn recover(&mut self, out: &mut Vec<u8>) -> Result<Events, Unresumable> {
        // The broken leg is closed, and its worker judged, before another is sought.
        let mut relay = self.relay.take().ok_or(Unresumable::NoAnswer)?;
        let is_workers_fault = !matches!(relay.fault(), Some(Fault::Unusable(_)));
        let current = Current::of(&mut relay);
        drop(relay);
        let result = if self.transcript.has_last_token {
            let closed = self.transcript.close(out);
            closed.map(|()| Events::default().ending(Some(Outcome::Ok)))
        } else if let Some(obstacle) = self.transcript.obstacle {
            Err(obstacle)
        } else if is_workers_fault && self.arrivals < MAX_ARRIVALS {
            self.replace_leg(current, Occasion::Break, out).await
        } else {
            Err(Unresumable::Limit)
        };
        count(series::STREAM_RESUMES, &result);
        result
    }

    fn is_due_to_move(&self) -> bool {
        let Some(decode) = (self.relay.as_ref()).and_then(|relay| decode_of(&relay.generation))
        else {
            return false;
        };
        let (worker, transcript) = (&decode.worker, &self.transcript);
        let fleet = &self.request.context.fleet;
        worker.evacuation.take_turn(|| {
            transcript.has_begun()
                && transcript.obstacle.is_none()
                && !transcript.has_last_token
                && self.next_move.is_none_or(|(at, _)| at <= Instant::now())
                && fleet.settings.of_worker(&worker.name).moves_streams
        })
    }

    /// The current leg stays open until the new one has proved itself, so a move that fails loses nothing.
    async fn move_away(&mut self, out: &mut Vec<u8>) -> Option<Events> {
        let current = Current::of(self.relay.as_mut()?);
        let result = self.replace_leg(current, Occasion::Move, out).await;
        count(series::STREAM_MOVES, &result);
        let wait = (self.next_move).map_or(MOVE_AGAIN_AFTER, |(_, wait)| 2 * wait);
        self.next_move = result.is_err().then(|| (Instant::now() + wait, wait));
        result.ok()
    }

    /// Returns the new leg's first events.
    async fn replace_leg(
        &mut self,
        current: Current,
        occasion: Occasion,
        out: &mut Vec<u8>,
    ) -> Result<Events, Unresumable> {
        let (request, began) = (&self.request, Instant::now());
        let search = Search {
            request: request.clone(),
            input: self.input.clone().ok_or(Unresumable::Memory)?,
            transcript: take(&mut self.transcript),
            current,
            arrivals: self.arrivals,
        };
        // The search has deadlines to keep, even while a slow client has this stream wait.
        let found;
        (found, self.transcript) = request
            .spawn(async move { (search.run(occasion).await, search.transcript) })
            .await;
        let NextLeg { relay, cut, first } = found?;
        let record = &relay.generation.record;
        info!(attempt = %record.id, "request {}: its stream goes on after {} tokens", request.id, cut.kept);
        metrics::histogram!(series::STREAM_PAUSE).record(began.elapsed());
        request.report().note_resume(record);
        if occasion == Occasion::Break {
            self.arrivals = relay.generation.retries.arrivals;
        }
        self.relay = Some(relay);
        self.transcript.begin_leg(cut.kept, &cut.unsent, out);
        Ok(first)
    }
}

fn count(name: &'static str, result: &Result<Events, Unresumable>) {
    series::count_result(name, result.as_ref().map(drop).map_err(|&why| why));
}
