//! A failed leg: what the client is told about it, what the log says, and who is to blame.

use std::sync::Arc;

use bytes::Bytes;
use tokio::{task::spawn_blocking, time::Instant};
use tracing::{field, warn};

use super::redact;
use crate::{
    connector::AttemptId,
    error::{Blame, Cause, Error, Fault, LegError},
    fleet::Worker,
    request::{Input, ShardContext},
    stream::event,
};

/// Redacting takes about 20 ns for each byte of the request, so a helper thread does it above this.
const REDACT_ON_SHARD_UP_TO: usize = 16 << 10;

pub(crate) struct LegFailure {
    pub worker: Arc<Worker>,
    /// For a decode leg, the prefill worker if the fault could be that one's instead.
    pub partner: Option<Arc<Worker>>,
    pub error: LegError,
    pub blame: Blame,
    pub at: Instant,
    is_after_output: bool,
}

impl LegFailure {
    pub fn new(worker: &Arc<Worker>, error: impl Into<LegError>) -> Self {
        let error = error.into();
        Self {
            worker: worker.clone(),
            partner: None,
            blame: error.fault.blame(),
            at: Instant::now(),
            is_after_output: false,
            error,
        }
    }

    /// A worker that has begun to answer has accepted the request, and no other worker will be
    /// tried. So breaking off counts against it without that comparison.
    pub fn after_output(worker: &Arc<Worker>, error: LegError) -> Self {
        let mut failure = Self::new(worker, error);
        failure.is_after_output = true;
        if matches!(failure.error.fault, Fault::Closed | Fault::ErrorEvent) {
            failure.blame = Blame::Worker;
        }
        failure
    }

    pub fn to_error(&self) -> Error {
        let (role, fault) = (self.worker.spec.role, self.error.fault);
        let answer = match &self.error.cause {
            Some(Cause::WorkerAnswer(answer)) => Some(answer.clone()),
            _ => None,
        };
        Error::Leg {
            role,
            fault,
            answer,
        }
    }

    /// Logs the worker's address and the cause, both of which the client's error leaves out. A
    /// message from the worker is logged only if there is an `input` to redact it against.
    pub fn log(
        &self,
        id: AttemptId,
        client_id: Option<String>,
        input: Option<&Input>,
        context: &ShardContext,
    ) {
        let Self { worker, error, .. } = self;
        let (role, name) = (worker.spec.role, &worker.name);
        let when = if self.is_after_output {
            "in mid-stream, "
        } else {
            ""
        };
        let request = id.of_request();
        let line = format!("request {request}: {when}{role} worker {name} {error}");
        let write = move |message: &str| {
            let attempt = id.unless_first().map(field::display);
            warn!(attempt, client_id = client_id.as_deref(), "{line}{message}");
        };
        let message = match &error.cause {
            Some(Cause::WorkerMessage(message)) => Some(message.clone()),
            Some(Cause::WorkerAnswer(answer)) => event::error_message(answer.body()),
            Some(Cause::System(_)) | None => None,
        };
        let Some((message, input)) = message.zip(input) else {
            return write("");
        };
        let headers = input.headers.values().cloned();
        let secrets: Vec<_> = headers
            .chain(context.upstream.authorization())
            .map(|value| Bytes::copy_from_slice(value.as_bytes()))
            .chain([input.bytes().clone()])
            .collect();
        let log = move || {
            let message = redact::remove_quotes_of(&secrets, &message);
            write(&format!(": {message}"))
        };
        if input.bytes().len() <= REDACT_ON_SHARD_UP_TO {
            log()
        } else {
            drop(spawn_blocking(log))
        }
    }
}
