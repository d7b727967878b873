//! The errors of requests and of their legs.
//!
//! The status code, the metric label, the retry and the blame all follow from one value here, so
//! they cannot disagree. The messages of [`Error`] and [`Fault`] reach clients, so they must never
//! hold a worker's address.

use std::{fmt, io, sync::Arc, time::Duration};

use bytes::Bytes;
use hyper::{Response, StatusCode};

use crate::role::Role;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("{0}")]
    BadRequest(String),
    #[error("missing or wrong API key")]
    Unauthorized,
    #[error(
        "this route answers a caller with the admin API key, the networks in --admin-allow, and loopback if there is no such key (browsers excepted)"
    )]
    Forbidden,
    #[error("{0}")]
    NotForTenant(&'static str),
    #[error("no such route")]
    NotFound,
    #[error("no worker lists this model")]
    NoSuchModel,
    #[error("no such response")]
    NoSuchResponse,
    #[error("this route takes only {0}")]
    WrongMethod(String),
    #[error("the request body stopped arriving")]
    UploadStalled,
    #[error("the request body arrives at less than {0} bytes a second")]
    UploadTooSlow(u32),
    #[error("the request body is over the limit of {0} bytes (--max-payload-size)")]
    TooLarge(usize),
    #[error("compressed request bodies are not supported: remove Content-Encoding")]
    Compressed,
    #[error("too many requests: {0}")]
    Overloaded(&'static str),
    /// With the time until it has some again.
    #[error("too many requests: the tenant has used its max_tokens_per_minute")]
    OutOfTokens(Duration),
    #[error("{0}")]
    NotImplemented(&'static str),
    #[error("{0}")]
    Unavailable(String),
    #[error("the {role} worker {fault}")]
    Leg {
        role: Role,
        fault: Fault,
        /// The worker's own 5xx, which only a sidecar passes on.
        answer: Option<Arc<Response<Bytes>>>,
    },
    #[error("the prefill worker that the request names {0}")]
    PrefillNotAllowed(&'static str),
    #[error("the prefill worker that the request names {0}")]
    PrefillUnusable(&'static str),
}

/// How one leg went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Fault {
    #[error("could not be reached: {0}")]
    Unreachable(io::ErrorKind),
    #[error("could not be reached: its name has no usable address")]
    Unresolved,
    #[error("could not be reached: the TLS handshake failed")]
    Handshake,
    #[error("could not be dialled: the proxy is out of sockets")]
    NoSockets,
    #[error("gave an answer for which the proxy has no room (--max-buffered-bytes)")]
    NoMemory,
    #[error("closed the connection before it finished")]
    Closed,
    /// Most likely the worker closed the idle connection just as the leg was sent.
    #[error("closed a pooled connection without answering")]
    Stale,
    #[error("stopped answering on the network")]
    Vanished,
    /// The leg is still open, but the worker refuses new connections and has fallen silent. vLLM
    /// does that on SIGTERM, and then waits for us to close the leg.
    #[error("shut down without answering")]
    Stopped,
    /// Only a probe finds this.
    #[error("is asleep")]
    Asleep,
    /// Only the check of abandoned legs finds this.
    #[error("gave no token to several clients, until they left")]
    Abandoned,
    #[error("answered {0}")]
    Status(StatusCode),
    #[error("has restarted since it last answered")]
    Restarted,
    #[error("sent an error event")]
    ErrorEvent,
    /// The form that a 503 takes once a stream's head has been sent.
    #[error("sent an error event that says it is unavailable")]
    BusyEvent,
    #[error("sent {0}")]
    Unusable(&'static str),
    #[error("{0}")]
    Late(Deadline),
}

/// A fault together with what is known of its cause. The cause is for the log only, because it may
/// name a worker's address.
#[derive(Clone, Debug)]
pub(crate) struct LegError {
    pub fault: Fault,
    pub cause: Option<Cause>,
}

#[derive(Clone, Debug)]
pub(crate) enum Cause {
    /// What the resolver, the kernel or a library reported.
    System(Box<str>),
    /// What the worker wrote. It may quote the request, so it must be redacted before it is logged.
    WorkerMessage(Box<str>),
    /// A whole answer with a 5xx status, of which the same holds.
    WorkerAnswer(Arc<Response<Bytes>>),
}

impl std::error::Error for LegError {}

impl LegError {
    pub fn lacks_socket(&self) -> bool {
        self.fault == Fault::NoSockets
    }
}

impl From<Fault> for LegError {
    fn from(fault: Fault) -> Self {
        Self { fault, cause: None }
    }
}

/// Leaves out a worker's own message: see [`Cause::WorkerMessage`].
impl fmt::Display for LegError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cause {
            Some(Cause::System(cause)) => write!(f, "{} ({cause})", self.fault),
            Some(Cause::WorkerMessage(_) | Cause::WorkerAnswer(_)) | None => self.fault.fmt(f),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Deadline {
    #[error("sent no first token in time (--first-token-timeout-secs)")]
    FirstToken,
    #[error("sent no token while prefill still held the prompt (--kv-hold-secs)")]
    KvHold,
    /// The same, for an answer that does not show when the engine has begun.
    #[error("showed no sign of the KV while prefill still held the prompt (--kv-hold-secs)")]
    KvHoldUnconfirmed,
    #[error("did not answer in time (--moriio-parallel-decode-wait-timeout)")]
    Prefill,
    #[error("fell silent (--stream-idle-timeout-secs)")]
    StreamIdle,
    #[error("did not answer in time (--request-timeout-secs)")]
    Request,
    #[error("did not answer a probe in time (--health-check-timeout-secs)")]
    Probe,
}

/// Whether a fault counts towards ejecting the worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Blame {
    Worker,
    /// The request may have provoked it, so it counts only if another worker serves that request.
    WorkerIfAnotherSucceeds,
    Nobody,
}

impl Fault {
    /// The labels of the faults that allow a retry.
    pub const RETRIED_LABELS: [&str; 9] = [
        "unreachable",
        "tls_handshake",
        "closed",
        "stale_connection",
        "vanished",
        "restarted",
        "stopped",
        "status_5xx",
        "error_event",
    ];

    /// Adds the error that led to this fault, with the chain of its own causes.
    pub fn caused_by(self, error: impl Into<anyhow::Error>) -> LegError {
        LegError {
            fault: self,
            cause: Some(Cause::System(format!("{:#}", error.into()).into())),
        }
    }

    pub fn with_message(self, message: Option<Box<str>>) -> LegError {
        LegError {
            fault: self,
            cause: message.map(Cause::WorkerMessage),
        }
    }

    /// Whether the worker's host answered that nothing listens on the port.
    pub fn is_refusal(self) -> bool {
        self == Self::Unreachable(io::ErrorKind::ConnectionRefused)
    }

    /// Whether the worker is not stalled: it has answered, or is gone.
    pub fn is_prompt_answer(self) -> bool {
        matches!(self, Self::Status(_)) || self.is_refusal()
    }

    /// Whether the worker turned the leg away, as vLLM does with a full queue or a paused engine.
    pub fn is_busy(self) -> bool {
        matches!(
            self,
            Self::Status(StatusCode::SERVICE_UNAVAILABLE) | Self::BusyEvent
        )
    }

    /// Whether the worker gave an answer that asking again would not change.
    pub fn is_final_answer(self) -> bool {
        matches!(self, Self::Status(status)
            if !status.is_server_error() && status != StatusCode::TOO_MANY_REQUESTS)
    }

    /// False if the leg certainly never left the proxy.
    pub fn may_have_arrived(self) -> bool {
        !matches!(
            self,
            Self::Unreachable(_) | Self::Unresolved | Self::Handshake | Self::NoSockets
        )
    }

    /// Whether a decode leg that ends this way before its first output may have been failed by its
    /// transfer, and so by prefill.
    pub fn may_be_transfers(self) -> bool {
        let is_silent = matches!(self, Self::Late(Deadline::FirstToken | Deadline::KvHold));
        is_silent
            || matches!(self, Self::Closed | Self::Status(_) | Self::ErrorEvent) && !self.is_busy()
    }

    pub fn allows_retry(self) -> bool {
        !matches!(
            self,
            Self::Late(_) | Self::Unusable(_) | Self::NoSockets | Self::NoMemory
        )
    }

    pub fn blame(self) -> Blame {
        match self {
            Self::Unreachable(_) | Self::Unresolved | Self::Handshake | Self::Vanished => {
                Blame::Worker
            }
            // The client decides how long these two waits take.
            Self::Late(Deadline::Request | Deadline::KvHoldUnconfirmed) => Blame::Nobody,
            // A silent stream is the only sign of a hung engine.
            Self::Late(_) | Self::Abandoned => Blame::Worker,
            Self::NoSockets | Self::NoMemory | Self::Stale => Blame::Nobody,
            Self::Restarted | Self::Stopped | Self::Asleep => Blame::Nobody,
            Self::Status(StatusCode::SERVICE_UNAVAILABLE) | Self::BusyEvent => Blame::Nobody,
            Self::Closed | Self::Status(_) | Self::ErrorEvent | Self::Unusable(_) => {
                Blame::WorkerIfAnotherSucceeds
            }
        }
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Unreachable(_) | Self::Unresolved => "unreachable",
            Self::Handshake => "tls_handshake",
            Self::NoSockets => "no_sockets",
            Self::NoMemory => "no_memory",
            Self::Closed => "closed",
            Self::Stale => "stale_connection",
            Self::Vanished => "vanished",
            Self::Restarted => "restarted",
            Self::Stopped => "stopped",
            Self::Asleep => "asleep",
            Self::Abandoned => "abandoned",
            Self::Status(_) => "status_5xx",
            Self::ErrorEvent | Self::BusyEvent => "error_event",
            Self::Unusable(_) => "unusable_answer",
            Self::Late(_) => "timeout",
        }
    }
}

/// How a request ended, as `pdproxy_requests_total` labels it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Ok,
    ClientError,
    Overloaded,
    Unavailable,
    WorkerError,
    Timeout,
    Aborted,
    /// The engine ended the generation early, as it does when it is put to sleep.
    EngineAborted,
}

impl Outcome {
    pub fn of(status: StatusCode) -> Self {
        match status.as_u16() {
            429 => Self::Overloaded,
            400..=499 | 501 => Self::ClientError,
            503 => Self::Unavailable,
            504 => Self::Timeout,
            500.. => Self::WorkerError,
            _ => Self::Ok,
        }
    }

    /// The client did nothing wrong, and still got no answer.
    pub fn is_our_failure(self) -> bool {
        !matches!(
            self,
            Self::Ok | Self::ClientError | Self::Aborted | Self::EngineAborted
        )
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::ClientError => "client_error",
            Self::Overloaded => "overloaded",
            Self::Unavailable => "unavailable",
            Self::WorkerError => "worker_error",
            Self::Timeout => "timeout",
            Self::Aborted => "aborted",
            Self::EngineAborted => "engine_aborted",
        }
    }
}

impl Error {
    pub fn of_decode(fault: Fault) -> Self {
        Self::Leg {
            role: Role::Decode,
            fault,
            answer: None,
        }
    }

    pub fn outcome(&self) -> Outcome {
        Outcome::of(self.status())
    }

    pub fn status(&self) -> StatusCode {
        match self {
            Self::BadRequest(_) => StatusCode::BAD_REQUEST,
            Self::Unauthorized => StatusCode::UNAUTHORIZED,
            Self::Forbidden | Self::NotForTenant(_) | Self::PrefillNotAllowed(_) => {
                StatusCode::FORBIDDEN
            }
            Self::NotFound | Self::NoSuchModel | Self::NoSuchResponse => StatusCode::NOT_FOUND,
            Self::WrongMethod(_) => StatusCode::METHOD_NOT_ALLOWED,
            Self::UploadStalled | Self::UploadTooSlow(_) => StatusCode::REQUEST_TIMEOUT,
            Self::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Compressed => StatusCode::UNSUPPORTED_MEDIA_TYPE,
            Self::Overloaded(_) | Self::OutOfTokens(_) => StatusCode::TOO_MANY_REQUESTS,
            Self::NotImplemented(_) => StatusCode::NOT_IMPLEMENTED,
            Self::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
            Self::PrefillUnusable(_) => StatusCode::BAD_GATEWAY,
            Self::Leg { fault, .. } => match fault {
                Fault::Late(_) => StatusCode::GATEWAY_TIMEOUT,
                Fault::NoSockets | Fault::NoMemory => StatusCode::SERVICE_UNAVAILABLE,
                _ if fault.is_busy() => StatusCode::SERVICE_UNAVAILABLE,
                _ => StatusCode::BAD_GATEWAY,
            },
        }
    }

    /// The error in OpenAI's shape, with vLLM's numeric `code`. The message names the request by the
    /// id that the proxy's and the workers' logs share.
    pub fn to_json(&self, request: impl fmt::Display) -> serde_json::Value {
        let status = self.status();
        let kind = match status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            429 => "rate_limit_error",
            400..=499 | 501 => "invalid_request_error",
            _ => "server_error",
        };
        serde_json::json!({"error": {
            "message": format!("pdproxy: {self} (request {request})"),
            "type": kind,
            "param": null,
            "code": status.as_u16(),
        }})
    }
}
