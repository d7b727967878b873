//! Relays an event stream: whole events only, as they arrive, and never a broken one as finished.

use std::{
    rc::Rc,
    task::{Context, Poll},
};

use bytes::{Bytes, BytesMut};
use tokio::time::Instant;
use tracing::warn;

use super::{
    Handoff,
    events::{self, Framer, Kind, MAX_EVENT},
};
use crate::{
    body::Api,
    connector::AttemptId,
    error::{Blame, Deadline, Error, Fault, Outcome},
    fleet::Reservation,
    timer::LazyTimer,
    upstream::Reply,
};

/// A stream's growing context is added to its slot's load once in this many events.
const GROWTH_STEP: u64 = 256;

/// What a streamed answer consists of.
#[derive(Clone, Copy)]
pub(super) struct Events {
    pub api: Api,
    /// Chat's role chunk shows that the engine has begun, and may be all that comes for minutes.
    pub hides_reasoning: bool,
}

pub(crate) struct EventStream {
    handoff: Rc<Handoff>,
    reply: Reply,
    load: Reservation,
    api: Api,
    id: AttemptId,
    framer: Framer,
    events: u64,
    accepted: Instant,
    last_event: Instant,
    idle: LazyTimer,
    /// Known once the worker has sent its last event or broken off.
    outcome: Option<Outcome>,
    closed: bool,
}

impl EventStream {
    /// Reads up to the first output, and returns what came until then. Decode sends its head before
    /// the KV has arrived, so until now another attempt is still possible.
    pub(super) async fn open(
        handoff: Rc<Handoff>,
        reply: Reply,
        load: Reservation,
        Events {
            api,
            hides_reasoning,
        }: Events,
        id: AttemptId,
    ) -> Result<(Bytes, Self), Fault> {
        let accepted = Instant::now();
        let mut stream = Self {
            handoff,
            reply,
            load,
            api,
            id,
            framer: Framer::default(),
            events: 0,
            accepted,
            last_event: accepted,
            idle: LazyTimer::default(),
            outcome: None,
            closed: false,
        };
        let mut held = BytesMut::new();
        let mut verdict = None;
        while verdict.is_none() {
            let chunk = stream.reply.next().await.ok_or(Fault::Closed)??;
            let whole = stream.framer.push(chunk, |event| {
                let kind = note(event, &mut stream.events, &mut stream.outcome);
                verdict = verdict.or_else(|| match kind {
                    Kind::Filler | Kind::Opening => None,
                    Kind::Output
                        if api == Api::Chat && !hides_reasoning && events::is_role_chunk(event) =>
                    {
                        None
                    }
                    Kind::Error if !events::blames_request(event) => Some(Err(Fault::ErrorEvent)),
                    Kind::Output | Kind::Error | Kind::End => Some(Ok(())),
                });
            })?;
            held.extend_from_slice(&whole);
            if verdict.is_none() && held.len() > MAX_EVENT {
                return Err(Fault::Unusable("more than 16 MiB of events without output"));
            }
        }
        verdict.transpose()?;
        stream.load.prefilled();
        stream.last_event = Instant::now();
        Ok((held.freeze(), stream))
    }

    /// When its head came, and its latest event.
    pub(super) fn times(&self) -> (Instant, Instant) {
        (self.accepted, self.last_event)
    }

    pub fn outcome(&self) -> Option<Outcome> {
        self.outcome
    }

    pub fn poll_events(&mut self, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        while !self.closed {
            let fault = match self.reply.poll_data(cx) {
                Poll::Ready(Some(Ok(chunk))) => match self.pass(chunk) {
                    Ok(whole) if whole.is_empty() => continue,
                    Ok(whole) => return Poll::Ready(Some(whole)),
                    Err(fault) => fault,
                },
                Poll::Ready(Some(Err(fault))) => fault,
                Poll::Ready(None) => Fault::Closed,
                Poll::Pending => {
                    let deadline = self.last_event + self.handoff.config.deadlines.stream_idle;
                    std::task::ready!(self.idle.poll_until(cx, deadline));
                    Fault::Late(Deadline::StreamIdle)
                }
            };
            self.closed = true;
            // After the worker's own last word, how the connection ends no longer matters.
            match self.outcome {
                None => return Poll::Ready(Some(self.break_off(fault))),
                Some(Outcome::WorkerError) => self.load.worker.note_failure(),
                Some(_) => {}
            }
        }
        Poll::Ready(None)
    }

    fn pass(&mut self, chunk: Bytes) -> Result<Bytes, Fault> {
        let before = self.events;
        let whole = self.framer.push(chunk, |event| {
            note(event, &mut self.events, &mut self.outcome);
        })?;
        if self.events > before {
            let now = Instant::now();
            self.handoff
                .meters
                .gaps
                .record(now - self.last_event, self.events - before);
            self.last_event = now;
        }
        let steps = self.events / GROWTH_STEP - before / GROWTH_STEP;
        if steps > 0 {
            self.load.grow(steps * GROWTH_STEP);
        }
        Ok(whole)
    }

    fn break_off(&mut self, fault: Fault) -> Bytes {
        let (worker, fleet) = (&self.load.worker, &self.handoff.fleet);
        let role = worker.spec.role;
        warn!(
            "request {}: in mid-stream, {role} worker {} {fault}",
            self.id, worker.name
        );
        worker.note_failure();
        if fault.blame() == Blame::Worker {
            fleet.leg_failed(worker, fault, Instant::now());
        }
        self.reply.trace(|span| span.fail(fault));
        let error = Error::Leg { role, fault };
        self.outcome = Some(Outcome::of(error.status()));
        events::error_event(self.api, &error, self.id, self.events)
    }
}

/// Counts an event, and lets the first that ends the stream decide its outcome.
fn note(event: &[u8], count: &mut u64, outcome: &mut Option<Outcome>) -> Kind {
    let kind = events::classify(event);
    *count += u64::from(kind != Kind::Filler);
    *outcome = outcome.or_else(|| match kind {
        Kind::End => Some(Outcome::Ok),
        Kind::Error if events::blames_request(event) => Some(Outcome::ClientError),
        Kind::Error => Some(Outcome::WorkerError),
        Kind::Filler | Kind::Opening | Kind::Output => None,
    });
    kind
}
