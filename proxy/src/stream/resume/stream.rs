//! Relays a stream that can be resumed, and puts a new leg in the place of one that breaks or moves.

use std::{mem::replace, rc::Rc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::{cut, detokenize, fitness, new_leg::NewLeg, transcript::Transcript};
use crate::{
    body::Unresumable,
    error::{Fault, LegError, Outcome},
    generation::{Answer, AnswerBody, Exchange, RelayedBody, Retries, answer},
    observe::series,
    request::{Input, ResponseBody},
    scheduler::Charge,
    stream::{
        chunk::DONE,
        correct::PromptCounts,
        events::{self, Framer, Kind},
    },
};

/// A move is given up after this long, and the stream goes on where it is.
const MOVE_WITHIN: Duration = Duration::from_secs(30);
/// The wait before a move is tried again. It doubles each time.
const MOVE_AGAIN_AFTER: Duration = Duration::from_millis(500);

/// Without `--resume-streams`, or for an answer that cannot be resumed, this changes nothing.
pub(crate) fn if_possible(mut body: RelayedBody, request: Rc<Input>) -> ResponseBody {
    let settings = match &request.resuming {
        Some(Ok(settings)) if body.answer.is_event_stream() => settings.clone(),
        resuming => {
            body.exchange.unresumable = resuming
                .as_ref()
                .and_then(|how| how.as_ref().err().copied());
            return ResponseBody::Relayed(body);
        }
    };
    let resumable = Box::new(ResumableStream {
        charge: Charge::new(&body.exchange.context.shared.uploads.budget),
        body,
        framer: Framer::default(),
        transcript: Transcript::new(settings),
        request: Some(request),
        worker_error: None,
        has_failed: false,
        arrivals: 0,
        next_move: None,
    });
    let events = stream::unfold(resumable, async |mut resumable| {
        Some((resumable.next().await?, resumable))
    });
    ResponseBody::Composed(events.fuse().boxed_local())
}

struct ResumableStream {
    /// The current leg.
    body: RelayedBody,
    framer: Framer,
    transcript: Transcript,
    /// It is freed once the stream can no longer be resumed.
    request: Option<Rc<Input>>,
    charge: Charge,
    /// The current leg's error event. The client gets it only if the stream cannot go on.
    worker_error: Option<Bytes>,
    has_failed: bool,
    /// How many legs have reached an engine in the place of a broken one.
    arrivals: u32,
    /// After a move that failed, when to try again, and how long that wait is.
    next_move: Option<(Instant, Duration)>,
}

/// A new leg that has shown that it goes on from the cut.
struct Successor {
    answer: Answer,
    exchange: Box<Exchange>,
    cut: cut::Cut,
    held: Bytes,
}

impl ResumableStream {
    async fn next(&mut self) -> Option<Bytes> {
        let mut out = Vec::new();
        while out.is_empty() && !self.has_failed {
            if self.worker_error.is_some() {
                Box::pin(self.recover(Fault::ErrorEvent.into(), &mut out)).await;
            } else if self.is_due_to_move() {
                Box::pin(self.move_away(&mut out)).await;
            } else {
                match self.body.answer.next().await? {
                    Ok(data) => self.pass(data, &mut out),
                    Err(error) => Box::pin(self.recover(error, &mut out)).await,
                }
            }
        }
        (!out.is_empty()).then(|| out.into())
    }

    fn pass(&mut self, data: Bytes, out: &mut Vec<u8>) {
        let (transcript, worker_error) = (&mut self.transcript, &mut self.worker_error);
        out.reserve(data.len());
        // The leg has framed these bytes once, so no event is too long.
        let _ = self
            .framer
            .push(data, |event| match events::classify(event) {
                _ if worker_error.is_some() => {}
                Kind::Output => transcript.pass(event, out),
                Kind::Error if !events::blames_request(event) => {
                    *worker_error = Some([event, DONE].concat().into());
                }
                kind => {
                    transcript.has_last_token |= kind != Kind::Comment;
                    out.extend_from_slice(event);
                }
            });
        if !self.charge.try_raise_to(transcript.memory()) {
            transcript.give_up(Unresumable::Memory);
        }
        if transcript.obstacle.is_some() && self.request.take().is_some() {
            self.charge = Charge::new(&self.body.exchange.context.shared.uploads.budget);
        }
    }

    /// Goes on after the current leg has broken off, or else ends the stream with that error.
    async fn recover(&mut self, error: LegError, out: &mut Vec<u8>) {
        let counts = self.body.answer.prompt_counts();
        let is_workers_fault = !matches!(error.fault, Fault::Unusable(_));
        let own_event = self.body.end_with(error).unwrap_or_default();
        let last_event = self.worker_error.take().unwrap_or(own_event);
        // The broken leg is closed, and its worker judged, before another is sought.
        self.body.answer = Bytes::new().into();
        self.body.exchange.judge_failures();

        let context = self.body.exchange.context.clone();
        let result = if self.transcript.has_last_token {
            let closed = self.transcript.close(out);
            closed.inspect(|()| self.body.exchange.record.outcome = Some(Outcome::Ok))
        } else if let Some(obstacle) = self.transcript.obstacle {
            Err(obstacle)
        } else if is_workers_fault && Retries::allows_resume(self.arrivals, &context.retry_budget) {
            let within = context.config.deadlines.first_token;
            let resumed = self.replace_leg(within, counts, out).await;
            resumed.map(|arrivals| self.arrivals = arrivals)
        } else {
            Err(Unresumable::Limit)
        };
        series::count_result(series::STREAM_RESUMES, result);
        if let Err(why) = result {
            let id = self.body.exchange.record.request_id();
            warn!("request {id}: its stream was not resumed ({})", why.label());
            out.extend_from_slice(&last_event);
            self.has_failed = true;
        }
    }

    fn is_due_to_move(&self) -> bool {
        let is_ready = || {
            let transcript = &self.transcript;
            transcript.has_begun()
                && transcript.obstacle.is_none()
                && !transcript.has_last_token
                && self.next_move.is_none_or(|(at, _)| at <= Instant::now())
        };
        let decode = self.body.exchange.record.decode.as_ref();
        decode.is_some_and(|decode| decode.slot.worker().evacuation.take_turn(is_ready))
    }

    /// The current leg stays open until the new one has proved itself, so a move that fails loses nothing.
    async fn move_away(&mut self, out: &mut Vec<u8>) {
        let counts = self.body.answer.prompt_counts();
        let result = self.replace_leg(MOVE_WITHIN, counts, out).await.map(drop);
        series::count_result(series::STREAM_MOVES, result);
        let wait = self
            .next_move
            .map_or(MOVE_AGAIN_AFTER, |(_, wait)| 2 * wait);
        self.next_move = result.is_err().then(|| (Instant::now() + wait, wait));
    }

    /// `counts` are those of the client's own prompt. Returns the new count of arrivals.
    async fn replace_leg(
        &mut self,
        within: Duration,
        counts: PromptCounts,
        out: &mut Vec<u8>,
    ) -> Result<u32, Unresumable> {
        let began = Instant::now();
        let found = timeout(within, self.find_successor(counts)).await;
        let Successor {
            answer,
            mut exchange,
            cut,
            held,
        } = found.map_err(|_| Unresumable::NoAnswer)??;
        let (id, attempt) = (exchange.record.request_id(), exchange.record.id);
        info!(%attempt, "request {id}: its stream goes on after {} tokens", cut.kept);
        metrics::histogram!(series::STREAM_PAUSE).record(began.elapsed());

        let arrivals = exchange.retries.arrivals;
        self.body.exchange.record.hand_over(&mut exchange.record);
        let answer = answer.into_body();
        drop(replace(&mut self.body, RelayedBody { answer, exchange }));
        self.framer = Framer::default();
        self.transcript.begin_leg(cut.kept, &cut.unsent, out);
        self.pass(held, out);
        Ok(arrivals)
    }

    async fn find_successor(&self, counts: PromptCounts) -> Result<Successor, Unresumable> {
        let (transcript, current) = (&self.transcript, &*self.body.exchange);
        let request = self.request.as_ref().ok_or(Unresumable::Memory)?;
        let view_of = |exchange: &Exchange| {
            let decode = exchange.record.decode.as_ref();
            decode
                .map(|decode| decode.slot.view.clone())
                .ok_or(Unresumable::NoAnswer)
        };
        let (old, is_chat) = (view_of(current)?, transcript.settings.is_chat);
        let snapshot = current.context.fleet.snapshot().clone();
        let eligible = snapshot.eligible_for(request.model().as_deref());
        let unfit = fitness::unfit_workers(eligible, &old, is_chat)?;
        let detokenize = async |ids: &[u32]| detokenize::ask_worker(current, request, ids).await;
        let mut ids = transcript.prompt_ids()?;
        let cut = cut::find(transcript, &ids, &detokenize).await?;
        ids.extend(&transcript.output_ids[..cut.kept]);

        let continued = Rc::new(request.continued(&ids, cut.kept));
        let mut exchange = current.successor(self.arrivals, &unfit);
        // A hand-off has deadlines to keep, even while a slow client has this stream wait.
        let attempts = current.context.shared.work.spawn_local(async move {
            let answer = exchange.answer(&continued).await.ok();
            answer.map(|answer| (answer, exchange))
        });
        let answered = AbortOnDropHandle::new(attempts).await.ok().flatten();
        let (mut answer, mut exchange) = answered.ok_or(Unresumable::NoAnswer)?;
        answer::correct_usage(&mut answer, counts.into()).await;

        let new = view_of(&exchange)?;
        fitness::check(&old, &new)?;
        let leg = read_start(answer.body_mut(), &mut exchange, &ids, transcript).await;
        if is_chat && matches!(leg, Err(Unresumable::IdsIgnored)) {
            fitness::note_ignored_ids(&new.worker);
        }
        let leg = leg?;
        leg.check_text(&ids, transcript, &detokenize).await?;
        let held = leg.held.into();
        Ok(Successor {
            answer,
            exchange,
            cut,
            held,
        })
    }
}

async fn read_start(
    answer: &mut AnswerBody,
    exchange: &mut Exchange,
    ids: &[u32],
    transcript: &Transcript,
) -> Result<NewLeg, Unresumable> {
    let mut leg = NewLeg::default();
    while answer.is_event_stream()
        && let Some(data) = answer.next().await
    {
        let Ok(data) = data.map_err(|error| exchange.note_broken_answer(error)) else {
            break;
        };
        if leg.push(data, ids, transcript)? {
            return Ok(leg);
        }
    }
    Err(Unresumable::NoAnswer)
}
