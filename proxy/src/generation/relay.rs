//! Reads a worker's events, and passes them on. This is the path of every token.

use std::{
    mem::take,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures_util::Stream;
use tokio::time::Instant;

use super::Generation;
use crate::{
    body::{IdFilter, PackedIds},
    error::{Deadline, Fault, LegError, Outcome},
    fleet::Reservation,
    observe::{LONG_SILENCE, SilenceGuard},
    request::ShardContext,
    stream::{
        Correction, EventFormat, Events, Framer, HiddenAddresses, MAX_EVENT, PromptCounts,
        StreamProgress, event,
    },
    upstream::{MAX_SILENCE, Reply},
    util::LazyTimer,
};

/// A stream's growing context is added to its slot's load once in this many events.
const GROWTH_STEP: u64 = 256;
/// A shorter stream says too little about its gaps.
const MIN_STEPS: u32 = 8;

/// A stream that has had its first output. It owns its generation, which ends when this is dropped.
pub(crate) struct Relay {
    /// It is declared first, so that its leg is closed and its load released before the generation ends.
    pub(super) reader: Box<EventReader>,
    pub generation: Box<Generation>,
}

impl Stream for Relay {
    type Item = Events;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Events>> {
        let Self { reader, generation } = self.get_mut();
        let events = match ready!(reader.poll_events(cx, &generation.request.context)) {
            None => return Poll::Ready(None),
            Some(Ok(events)) if events.outcome.is_none() => return Poll::Ready(Some(events)),
            Some(Ok(events)) => {
                if events.outcome == Some(Outcome::WorkerError) {
                    generation.note_broken_answer(Fault::ErrorEvent.into());
                } else if let Some(targets) = &generation.gap_targets {
                    generation.note_gaps(targets.gap, reader.events, reader.last_event);
                }
                events
            }
            Some(Err(error)) => {
                let error = generation.note_broken_answer(error);
                let json = error.to_json(generation.request.id);
                let last = event::error_event(reader.format.api, &json, reader.events);
                Events::new(last).ending(Some(error.outcome()))
            }
        };
        generation.outcome = events.outcome;
        Poll::Ready(Some(events))
    }
}

impl Generation {
    /// Call this at a stream's end, to learn decode's step time and to count whether the stream kept to its target.
    fn note_gaps(&self, target: Option<Duration>, events: u64, last_event: Instant) {
        let (record, context) = (&self.record, &self.request.context);
        // The events that open and close a stream take no step.
        let steps = u32::try_from(events.saturating_sub(2)).unwrap_or(u32::MAX);
        if let (Some(decode), Some(first), MIN_STEPS..) =
            (&record.decode, record.first_output, steps)
        {
            let gap = (last_event - first) / steps;
            context.router().estimates.note_gap(&decode.slot, gap);
            target.inspect(|&target| context.metrics.on_time("itl", gap <= target));
        }
    }
}

impl Relay {
    /// The cache counts that its `usage` will give, or 0 if they are not known.
    pub fn prompt_counts(&mut self) -> PromptCounts {
        let correction = self.reader.correction.as_mut();
        correction.map(Correction::known).unwrap_or_default()
    }

    /// See [`Input::hides_prompt_ids`](crate::request::Input::hides_prompt_ids).
    pub fn take_prompt_ids(&mut self) -> Option<PackedIds> {
        self.reader.id_filter.take()?.into_ids()
    }

    /// Those up to its first output, until it is polled.
    pub fn first_events(&self) -> &Events {
        &self.reader.held
    }

    /// Why the stream has broken off, if it has.
    pub fn fault(&self) -> Option<Fault> {
        Some(self.generation.failures.last()?.error.fault)
    }
}

pub(crate) struct EventReader {
    reply: Reply,
    load: Reservation,
    format: EventFormat,
    framer: Framer,
    hidden: Option<HiddenAddresses>,
    /// Present if the prompt's ids are to be taken out of the events that are held.
    pub(super) id_filter: Option<Box<IdFilter>>,
    /// Present if the prompt was computed on a prefill worker.
    pub(super) correction: Option<Correction>,
    /// The events up to the first output, or those that wait for prefill's counts.
    held: Events,
    progress: StreamProgress,
    /// How the worker has ended the stream, if it has.
    pub outcome: Option<Outcome>,
    has_abort: bool,
    is_closed: bool,
    /// How many events have come, comments not counted.
    events: u64,
    pub(super) head_arrived: Instant,
    last_event: Instant,
    idle_timer: LazyTimer,
    /// Present while the worker has been silent for long.
    silence: Option<SilenceGuard>,
}

impl EventReader {
    pub(super) fn new(
        reply: Reply,
        load: Reservation,
        format: EventFormat,
        hidden: Option<HiddenAddresses>,
    ) -> Box<Self> {
        let now = Instant::now();
        Box::new(Self {
            reply,
            load,
            format,
            framer: Framer::default(),
            hidden,
            id_filter: None,
            correction: None,
            held: Events::default(),
            progress: StreamProgress::Queued,
            outcome: None,
            has_abort: false,
            is_closed: false,
            events: 0,
            head_arrived: now,
            last_event: now,
            idle_timer: LazyTimer::default(),
            silence: None,
        })
    }

    /// Reads and holds events until they show that the worker has come this far. Fails if the worker
    /// reports an error of its own before any output.
    pub(super) async fn hold_until(&mut self, wanted: StreamProgress) -> Result<(), LegError> {
        while self.progress < wanted {
            let ids = self
                .id_filter
                .as_ref()
                .map_or(0, |filter| filter.taken_bytes());
            if self.held.bytes.len() + ids > MAX_EVENT {
                return Err(Fault::Unusable("more than 16 MiB of events without output").into());
            }
            let mut chunk = self.reply.next().await.ok_or(Fault::Closed)??;
            if let Some(filter) = &mut self.id_filter {
                let mut rest = Vec::new();
                filter.pass(&chunk, |kept| rest.extend_from_slice(kept));
                chunk = rest.into();
            }
            let events = self.frame(chunk)?;
            for (kind, event) in events.iter() {
                if self.progress < StreamProgress::Output {
                    event::check_is_no_failure(kind, event)?;
                    self.progress = self.progress.max(self.format.progress(kind, event));
                }
            }
            self.held.append(events);
        }
        if wanted == StreamProgress::Output {
            self.load.prefilled();
        }
        Ok(())
    }

    fn poll_events(
        &mut self,
        cx: &mut Context<'_>,
        context: &ShardContext,
    ) -> Poll<Option<Result<Events, LegError>>> {
        loop {
            if !self.held.bytes.is_empty() {
                if let Some(correction) = &mut self.correction {
                    ready!(correction.poll_correct(cx, &mut self.held));
                }
                return Poll::Ready(Some(Ok(take(&mut self.held))));
            } else if self.is_closed {
                return Poll::Ready(None);
            }
            let error: LegError = match self.reply.poll_data(cx) {
                Poll::Ready(Some(Ok(chunk))) => match self.take_in(chunk, context) {
                    Ok(()) => continue,
                    Err(fault) => fault.into(),
                },
                Poll::Ready(Some(Err(error))) => error,
                Poll::Ready(None) => Fault::Closed.into(),
                Poll::Pending => {
                    ready!(self.poll_idle(cx, context));
                    Fault::Late(Deadline::StreamIdle).into()
                }
            };
            self.is_closed = true;
            // Once the worker has sent its last event, how the connection ends does not matter.
            if self.outcome.is_none() {
                self.reply.trace_failure(error.fault);
                return Poll::Ready(Some(Err(error)));
            }
        }
    }

    /// Ready once the worker has been silent for too long. A shorter silence is shown in the status.
    #[inline]
    fn poll_idle(&mut self, cx: &mut Context<'_>, context: &ShardContext) -> Poll<()> {
        if self.idle_timer.is_pending(cx) {
            return Poll::Pending;
        }
        let limit = context.config.deadlines.stream_idle;
        loop {
            let is_last_wait = self.silence.is_some() || limit.as_secs() < LONG_SILENCE.as_secs();
            let wait = if is_last_wait { limit } else { LONG_SILENCE };
            ready!(self.idle_timer.poll_until(cx, self.last_event + wait));
            if is_last_wait {
                return Poll::Ready(());
            }
            let (waiting, worker) = (&context.metrics.waiting, self.load.worker.id.number());
            self.silence = Some(waiting.enter_silence(worker, self.last_event));
        }
    }

    fn take_in(&mut self, chunk: Bytes, context: &ShardContext) -> Result<(), Fault> {
        let (before, last_event) = (self.events, self.last_event);
        self.held = self.frame(chunk)?;
        if self.events > before {
            let gap = self.last_event - last_event;
            context.metrics.gaps.record(gap, self.events - before);
            self.load.worker.note_served();
            if self.silence.is_some() {
                // The timer was set for the whole limit.
                (self.silence, self.idle_timer) = (None, LazyTimer::default());
            }
        }
        let steps = self.events / GROWTH_STEP - before / GROWTH_STEP;
        if steps > 0 {
            self.load.grow(steps * GROWTH_STEP);
        }
        Ok(())
    }

    fn frame(&mut self, chunk: Bytes) -> Result<Events, Fault> {
        let mut whole = self.framer.push(chunk)?;
        if let Some(hidden) = &self.hidden {
            whole = hidden.remove_from(whole);
        }
        if self.format.has_abort(&whole) {
            (self.has_abort, whole) = (true, event::abort_as_error(whole));
        }
        let mut events = Events::new(whole);
        let count = events.count();
        if count > 0 {
            self.events += count;
            self.last_event = Instant::now();
        } else if self.last_event.elapsed() > MAX_SILENCE && self.load.worker.has_stopped() {
            // The connection would notice that by its silence, but vLLM's comments outlast its engine.
            return Err(Fault::Stopped);
        }

        if self.outcome.is_none()
            && let Some(outcome) = events.end()
        {
            self.outcome = Some(match outcome {
                Outcome::Ok if self.has_abort => Outcome::EngineAborted,
                outcome => outcome,
            });
            events.outcome = self.outcome;
        }
        Ok(events)
    }
}
