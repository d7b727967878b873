//! How far each leg of a transfer has come, and what its ending says about the worker's KV blocks.

use std::{future::pending, pin::Pin};

use hyper::StatusCode;
use tokio::time::Instant;

use crate::{
    connector::PrefillParams,
    error::{Fault, LegError, Outcome},
    generation::{Answer, relay::EventReader},
};

/// An open leg. Dropping it closes the connection, which aborts the request on the worker.
type OpenLeg<T> = Pin<Box<dyn Future<Output = Result<T, LegError>>>>;

pub(crate) enum Prefill {
    Unsent,
    Running(OpenLeg<PrefillAnswer>),
    /// Prefill keeps the prompt's blocks until decode takes them or they are released.
    Holding {
        params: PrefillParams,
        since: Instant,
        /// The earliest time at which the engine can have finished.
        not_before: Instant,
    },
    /// The engine never had the request, so it certainly will not write.
    Refused,
    /// The engine may still write, for as long as its hold lasts.
    Unknown,
}

pub(crate) enum PrefillAnswer {
    Holding(PrefillParams, Option<Instant>),
    KeptNothing,
    Refused(Box<Answer>),
}

/// A [`PrefillAnswer`] whose params have moved into [`Prefill::Holding`].
pub(crate) enum PrefillEnd {
    Holding,
    KeptNothing,
    Refused(Box<Answer>),
}

pub(crate) enum Decode {
    Unsent,
    Running {
        leg: OpenLeg<Answer>,
        sent: Instant,
    },
    /// Decode has produced output, so the transfer is over.
    Loaded,
    /// Decode has said that it is not running the request.
    Refused,
    /// Decode closed the connection, or shut down.
    Lost,
    /// We closed the leg, or its host went silent. The engine may still have the request.
    Abandoned,
}

impl Prefill {
    pub fn params(&self) -> Option<&PrefillParams> {
        match self {
            Self::Holding { params, .. } => Some(params),
            _ => None,
        }
    }

    /// Waits for a running leg to end, and records how it did. In any other state it never returns.
    pub async fn end(&mut self) -> Result<PrefillEnd, LegError> {
        let Self::Running(leg) = self else {
            return pending().await;
        };
        let (state, end) = match leg.await {
            Ok(PrefillAnswer::Holding(params, not_before)) => {
                let since = Instant::now();
                let not_before = not_before.unwrap_or(since);
                let holding = Self::Holding {
                    params,
                    since,
                    not_before,
                };
                (holding, Ok(PrefillEnd::Holding))
            }
            // The write may have been scheduled before the request stopped.
            Ok(PrefillAnswer::KeptNothing) => (Self::Unknown, Ok(PrefillEnd::KeptNothing)),
            // vLLM can answer 4xx after its engine has run, when it fails to parse the one token.
            Ok(PrefillAnswer::Refused(answer)) => (Self::Unknown, Ok(PrefillEnd::Refused(answer))),
            // A 503 comes before the engine. A 500 can come from an engine that has begun to write.
            Err(error) if error.fault == Fault::Status(StatusCode::SERVICE_UNAVAILABLE) => {
                (Self::Refused, Err(error))
            }
            Err(error) => (Self::Unknown, Err(error)),
        };
        *self = state;
        end
    }
}

impl Decode {
    /// Waits for a running leg's first output, and records how it went. In any other state it never
    /// returns.
    pub async fn end(&mut self) -> Result<Answer, LegError> {
        let Self::Running { leg, .. } = self else {
            return pending().await;
        };
        let result = leg.await;
        let refuses = |events: &EventReader| events.outcome == Some(Outcome::ClientError);
        *self = match result.as_ref().map_err(|error| error.fault) {
            Ok(answer) if answer.body().events().is_some_and(refuses) => Self::Refused,
            Ok(answer) if answer.status().is_success() => Self::Loaded,
            Ok(_) | Err(Fault::Status(_) | Fault::ErrorEvent | Fault::BusyEvent) => Self::Refused,
            Err(Fault::Closed | Fault::Stale | Fault::Stopped) => Self::Lost,
            Err(_) => Self::Abandoned,
        };
        result
    }
}
