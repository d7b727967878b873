//! The flags that say how long to wait for a worker, when to retry, and when to stop using it.

use std::time::Duration;

use clap::Args;
use hyper::http::uri::PathAndQuery;

use crate::config::{
    seconds,
    values::{
        at_least_one, fraction, milliseconds, multiplier, positive_seconds, seconds_or_never,
    },
};

#[derive(Clone, Debug, Args)]
pub(crate) struct Deadlines {
    /// How long concurrent legs wait for prefill. Only a sidecar's flags set it.
    #[arg(skip)]
    pub prefill: Option<Duration>,
    /// Longest wait for an answer that is not a stream
    #[arg(id = "request-timeout-secs", long, value_name = "SECS", default_value = "1800", value_parser = positive_seconds)]
    pub request: Duration,
    /// Longest wait for a stream's first output; 0 turns it off
    #[arg(id = "first-token-timeout-secs", long, value_name = "SECS", default_value = "600", value_parser = seconds_or_never)]
    pub first_token: Duration,
    /// Longest silence within a stream; 0 turns it off
    #[arg(id = "stream-idle-timeout-secs", long, value_name = "SECS", default_value = "300", value_parser = seconds_or_never)]
    pub stream_idle: Duration,
    /// Send an SSE comment after this much silence in a stream, before its first token too [default: never]
    #[arg(id = "sse-keep-alive-secs", long, value_name = "SECS", value_parser = seconds)]
    sse_keep_alive: Option<Duration>,
    /// How long prefill holds a prompt's blocks; must equal the workers' defer_timeout
    #[arg(id = "kv-hold-secs", long, value_name = "SECS", default_value = "60", value_parser = positive_seconds)]
    pub kv_hold: Duration,
    /// Longest wait for a client: for a whole request head, for more of a body, or for it to read
    #[arg(id = "client-timeout-secs", long, value_name = "SECS", default_value = "30", value_parser = positive_seconds)]
    pub client: Duration,
    /// Longest wait for open streams and clean-ups before the process exits
    #[arg(id = "drain-timeout-secs", long, alias = "shutdown-grace-period-secs", value_name = "SECS", default_value = "600", value_parser = seconds)]
    pub drain: Duration,
}

impl Deadlines {
    /// As with the other stream flags, 0 turns it off.
    pub fn sse_keep_alive(&self) -> Option<Duration> {
        self.sse_keep_alive.filter(|period| !period.is_zero())
    }
}

#[derive(Clone, Debug, Args)]
pub(crate) struct RetryFlags {
    /// Most attempts for one request, counting the first attempt too
    #[arg(id = "retry-max-retries", long, value_name = "N", default_value_t = 5)]
    max_attempts: u32,
    /// Pause before the first retry
    #[arg(id = "retry-initial-backoff-ms", long, value_name = "MS", default_value = "10", value_parser = milliseconds)]
    pub initial_backoff: Duration,
    /// Longest pause before a retry
    #[arg(id = "retry-max-backoff-ms", long, value_name = "MS", default_value = "1000", value_parser = milliseconds)]
    pub max_backoff: Duration,
    /// Growth of the pause from one retry to the next
    #[arg(id = "retry-backoff-multiplier", long, value_name = "FACTOR", default_value = "2", value_parser = multiplier)]
    pub multiplier: f64,
    /// Share by which each pause varies at random
    #[arg(id = "retry-jitter-factor", long, value_name = "SHARE", default_value = "0.2", value_parser = fraction)]
    pub jitter: f64,
    /// Make one attempt only
    #[arg(long)]
    disable_retries: bool,
    /// Continue a completion or a chat on another worker if its stream breaks, or if a drain moves it
    #[arg(long)]
    pub resume_streams: bool,
}

impl RetryFlags {
    pub fn max_attempts(&self) -> u32 {
        if self.disable_retries {
            1
        } else {
            self.max_attempts
        }
    }
}

#[derive(Clone, Debug, Args)]
pub(crate) struct Breaker {
    /// Failed legs in a row that eject a worker
    #[arg(id = "cb-failure-threshold", long, value_name = "N", default_value = "3", value_parser = at_least_one)]
    pub failure_threshold: u32,
    /// Good legs that a worker needs after an ejection; until then, a single failure ejects it again
    #[arg(id = "cb-success-threshold", long, value_name = "N", default_value = "2", value_parser = at_least_one)]
    pub success_threshold: u32,
    /// How long an ejected worker is left out
    #[arg(id = "cb-timeout-duration-secs", long, value_name = "SECS", default_value = "3", value_parser = seconds)]
    pub ejection: Duration,
    /// Failed legs that are further apart than this do not count as being in a row
    #[arg(id = "cb-window-duration-secs", long, value_name = "SECS", default_value = "120", value_parser = positive_seconds)]
    pub window: Duration,
    /// Never eject a worker for failed legs
    #[arg(id = "disable-circuit-breaker", long)]
    pub disabled: bool,
}

#[derive(Clone, Debug, Args)]
pub(crate) struct HealthChecks {
    /// Failed probes in a row that take a worker out
    #[arg(id = "health-failure-threshold", long, value_name = "N", default_value = "2", value_parser = at_least_one)]
    pub failure_threshold: u32,
    /// Good probes in a row that bring a worker back
    #[arg(id = "health-success-threshold", long, value_name = "N", default_value = "2", value_parser = at_least_one)]
    pub success_threshold: u32,
    /// Longest wait for one probe
    #[arg(id = "health-check-timeout-secs", long, value_name = "SECS", default_value = "2", value_parser = positive_seconds)]
    pub timeout: Duration,
    /// Time between probes of a healthy worker
    #[arg(id = "health-check-interval-secs", long, value_name = "SECS", default_value = "1", value_parser = positive_seconds)]
    pub interval: Duration,
    /// The path that is probed; in the place of /health, SGLang is asked for /ready
    #[arg(id = "health-check-endpoint", long, value_name = "PATH", default_value = "/health", value_parser = path)]
    pub endpoint: PathAndQuery,
}

fn path(text: &str) -> Result<PathAndQuery, &'static str> {
    let path = text.parse().ok().filter(|_| text.starts_with('/'));
    path.ok_or("expected a path such as /health")
}
