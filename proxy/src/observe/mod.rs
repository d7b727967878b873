//! Records what the proxy does, as log lines, Prometheus series and spans. `export/` gives them out.

pub(crate) mod export;
mod failures;
mod gaps;
mod handles;
pub(crate) mod log;
pub(crate) mod series;
mod shard;
mod span;
mod waiting;

pub(crate) use self::{
    shard::{ShardMetrics, SharedMetrics},
    span::{Span, TRACEPARENT, Tracer},
    waiting::{Awaiting, LONG_SILENCE, SilenceGuard},
};
