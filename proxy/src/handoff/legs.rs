//! The two legs of one attempt, and how far each has come.

use std::{
    future::{pending, poll_fn},
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use tokio::time::Instant;

use super::{
    Handoff,
    answer::{self, Answer},
    job::Generation,
};
use crate::{
    body::{Pieces, Transfer},
    connector::{Order, Pair, PrefillParams, moriio},
    error::{Fault, Outcome},
    fleet::Reservation,
    upstream::Connection,
};

/// It may list every token of the prompt.
const MAX_PREFILL_ANSWER: usize = 32 << 20;

/// Dropping it closes the leg's connection, which aborts the request on the worker.
type Running<T> = Pin<Box<dyn Future<Output = Result<T, Fault>>>>;

pub(super) enum PrefillAnswer {
    Holding(PrefillParams),
    KeptNothing,
    Refused(Box<Answer>),
}

pub(super) enum Prefill {
    Unsent,
    Running(Running<PrefillAnswer>),
    /// It has the prompt's blocks, until decode takes them or they are released.
    Holding(PrefillParams),
    /// The engine never had the request, so it certainly will not write.
    Refused,
    /// It may yet write, for as long as its hold lasts.
    Unknown,
}

pub(super) enum Decode {
    Unsent,
    Running {
        leg: Running<Answer>,
        sent: Instant,
    },
    /// It has produced output, so the transfer is over.
    Loaded,
    /// It has said that it is not running the request.
    Refused,
    /// Its end of the connection closed.
    Lost,
    /// We closed it, or its host went silent: the engine may still have the request.
    Abandoned,
}

pub(super) struct Legs {
    pub handoff: Rc<Handoff>,
    pub pair: Pair,
    pub order: Order,
    pub began: Instant,
    pub prefill: Prefill,
    pub decode: Decode,
    /// Decode was given up on while still waiting, rather than left by its client.
    pub timed_out: bool,
}

impl Legs {
    pub fn send_prefill(
        &mut self,
        connection: Connection,
        load: Reservation,
        job: &Generation,
        request_id: &str,
    ) {
        let params = moriio::prefill_params(&self.pair);
        let body = job.body.one_token_leg(
            job.api,
            Transfer {
                request_id,
                params: Some(&params),
            },
        );
        let response = self.handoff.send(
            connection,
            (&self.pair.prefill).into(),
            &job.head,
            request_id,
            body,
        );
        let (handoff, pair) = (self.handoff.clone(), self.pair.clone());
        self.prefill = Prefill::Running(Box::pin(async move {
            let sent = Instant::now();
            let mut response = response.await?;
            if !response.status().is_success() {
                let refusal = answer::open(handoff, response, load, None, pair.id).await?;
                return Ok(PrefillAnswer::Refused(Box::new(refusal)));
            }
            let body = response.body_mut().read_up_to(MAX_PREFILL_ANSWER).await?;
            if body.len() > MAX_PREFILL_ANSWER {
                return Err(Fault::Unusable("an answer of more than 32 MiB"));
            }
            handoff.prefill_duration.record(sent.elapsed());
            let params =
                PrefillParams::find(&body)?.filter(|params| moriio::names_blocks(&pair, params));
            Ok(params.map_or(PrefillAnswer::KeptNothing, PrefillAnswer::Holding))
        }));
    }

    /// `splice` makes the body, given decode's params.
    pub fn send_decode(
        &mut self,
        connection: Connection,
        load: Reservation,
        job: &Generation,
        request_id: &str,
        splice: impl FnOnce(Transfer<'_>) -> Pieces,
    ) {
        let answer = match &self.prefill {
            Prefill::Holding(params) => Some(params),
            _ => None,
        };
        let params = moriio::decode_params(&self.pair, answer);
        let body = splice(Transfer {
            request_id,
            params: Some(&params),
        });
        let response = self.handoff.send(
            connection,
            (&self.pair.decode).into(),
            &job.head,
            request_id,
            body,
        );
        let (handoff, api, id) = (self.handoff.clone(), job.api, self.pair.id);
        self.decode = Decode::Running {
            leg: Box::pin(async move {
                answer::open(handoff, response.await?, load, Some(api), id).await
            }),
            sent: Instant::now(),
        };
    }
}

/// What a prefill leg means for the request.
pub(super) enum PrefillEnd {
    Holding,
    KeptNothing,
    Refused(Box<Answer>),
    Failed(Fault),
}

impl Prefill {
    pub fn is_running(&self) -> bool {
        matches!(self, Self::Running(_))
    }

    /// Waits for a running leg and records its end. Any other never ends.
    pub async fn end(&mut self) -> PrefillEnd {
        let Self::Running(leg) = self else {
            return pending().await;
        };
        let (state, end) = match leg.await {
            Ok(PrefillAnswer::Holding(params)) => (Self::Holding(params), PrefillEnd::Holding),
            // Its write may have been scheduled before it stopped.
            Ok(PrefillAnswer::KeptNothing) => (Self::Unknown, PrefillEnd::KeptNothing),
            Ok(PrefillAnswer::Refused(answer)) => (Self::Refused, PrefillEnd::Refused(answer)),
            // A 503 comes before the engine. A 500 can come from an engine that has begun to write.
            Err(fault @ Fault::Status(hyper::StatusCode::SERVICE_UNAVAILABLE)) => {
                (Self::Refused, PrefillEnd::Failed(fault))
            }
            Err(fault) => (Self::Unknown, PrefillEnd::Failed(fault)),
        };
        *self = state;
        end
    }
}

impl Decode {
    /// Waits for a running leg's first output and records it. Any other never ends.
    pub async fn end(&mut self) -> Result<Answer, Fault> {
        poll_fn(|cx| self.poll_end(cx)).await
    }

    fn poll_end(&mut self, cx: &mut Context<'_>) -> Poll<Result<Answer, Fault>> {
        let Self::Running { leg, .. } = self else {
            return Poll::Pending;
        };
        let result = ready!(leg.as_mut().poll(cx));
        *self = match &result {
            Ok(answer) if answer.body().outcome(answer.status()) == Outcome::ClientError => {
                Self::Refused
            }
            Ok(answer) if answer.status().is_success() => Self::Loaded,
            Ok(_) | Err(Fault::Status(_) | Fault::ErrorEvent) => Self::Refused,
            Err(Fault::Closed | Fault::Stale) => Self::Lost,
            Err(_) => Self::Abandoned,
        };
        Poll::Ready(result)
    }
}
