//! Records what the proxy does, as log lines, Prometheus series and spans. The `control` module
//! exports the series and the spans.

mod gaps;
mod handles;
pub(crate) mod log;
pub(crate) mod series;
mod shard;
pub(crate) mod span;
mod waiting;

pub(crate) use self::{
    gaps::GapReader,
    shard::{ShardMetrics, SharedMetrics},
    waiting::Awaiting,
};
