//! The two legs of one attempt, and how far each has come.

use std::{
    future::{pending, poll_fn},
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use hyper::StatusCode;
use tokio::time::Instant;

use super::{
    Handoff,
    answer::{self, Answer},
    job::Generation,
};
use crate::{
    body::Output,
    connector::{Delivery, Order, Pair, PrefillParams, WorkerMark},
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
    Holding {
        params: PrefillParams,
        since: Instant,
    },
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
    pub delivery: Delivery,
    pub order: Order,
    pub began: Instant,
    pub prefill: Prefill,
    pub decode: Decode,
    /// Decode was given up on while still waiting, rather than left by its client.
    pub timed_out: bool,
    /// Stays the same if a clean-up turns to another decode worker, as NIXL push pairs legs by id.
    home: WorkerMark,
}

impl Legs {
    pub fn new(handoff: Rc<Handoff>, pair: Pair) -> Self {
        let delivery = handoff.connector.delivery(&pair);
        Self {
            delivery,
            order: delivery.order(&pair, handoff.config.workers.write_order),
            began: Instant::now(),
            prefill: Prefill::Unsent,
            decode: Decode::Unsent,
            timed_out: false,
            home: WorkerMark::of(pair.decode.worker()),
            handoff,
            pair,
        }
    }

    pub fn send_prefill(&mut self, connection: Connection, load: Reservation, job: &Generation) {
        let (handoff, pair) = (self.handoff.clone(), self.pair.clone());
        let (request_id, params) = (
            handoff.connector.request_id(&pair),
            handoff.connector.prefill_params(&pair),
        );
        let body = job.leg(Output::OneToken, &request_id, self.home, Some(&params));
        let response = handoff.send(
            connection,
            (&pair.prefill).into(),
            &job.head,
            &request_id,
            body,
        );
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
            let took = sent.elapsed();
            handoff.meters.prefill_duration.record(took);
            pair.prefill.load.record_first_output(took);
            let params = handoff.connector.read_answer(&pair, &body)?;
            Ok(params.map_or(PrefillAnswer::KeptNothing, PrefillAnswer::Holding))
        }));
    }

    pub fn send_decode(
        &mut self,
        connection: Connection,
        load: Reservation,
        job: &Generation,
        output: Output,
    ) {
        let (handoff, pair) = (self.handoff.clone(), &self.pair);
        let request_id = handoff.connector.request_id(pair);
        let params = handoff.connector.decode_params(pair, self.prefill.params());
        let body = job.leg(output, &request_id, self.home, params.as_deref());
        let response = handoff.send(
            connection,
            (&pair.decode).into(),
            &job.head,
            &request_id,
            body,
        );
        let (events, id) = (job.events(), pair.id);
        self.decode = Decode::Running {
            leg: Box::pin(async move {
                answer::open(handoff, response.await?, load, Some(events), id).await
            }),
            sent: Instant::now(),
        };
    }

    /// Notes which engine prefill's answer came from, and says whether it is the one that was known.
    pub fn confirm_engine(&self) -> bool {
        let Pair { prefill, .. } = &self.pair;
        let engine = self
            .prefill
            .params()
            .and_then(|params| self.handoff.connector.engine_in(&self.pair, params));
        if self.delivery == Delivery::Mooncake || engine.as_deref() == prefill.engine() {
            return true;
        }
        self.handoff.fleet.learn(prefill.worker(), |info| {
            info.engines
                .resize(prefill.worker().spec.dp_size.into(), None);
            info.engines[usize::from(prefill.rank)] = engine.map(Into::into);
        });
        false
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

    fn params(&self) -> Option<&PrefillParams> {
        match self {
            Self::Holding { params, .. } => Some(params),
            _ => None,
        }
    }

    /// Waits for a running leg and records its end. Any other never ends.
    pub async fn end(&mut self) -> PrefillEnd {
        let Self::Running(leg) = self else {
            return pending().await;
        };
        let (state, end) = match leg.await {
            Ok(PrefillAnswer::Holding(params)) => (
                Self::Holding {
                    params,
                    since: Instant::now(),
                },
                PrefillEnd::Holding,
            ),
            // Its write may have been scheduled before it stopped.
            Ok(PrefillAnswer::KeptNothing) => (Self::Unknown, PrefillEnd::KeptNothing),
            Ok(PrefillAnswer::Refused(answer)) => (Self::Refused, PrefillEnd::Refused(answer)),
            // A 503 comes before the engine. A 500 can come from an engine that has begun to write.
            Err(fault @ Fault::Status(StatusCode::SERVICE_UNAVAILABLE)) => {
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
