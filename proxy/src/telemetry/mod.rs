//! Logs, metrics and traces.

mod gaps;
mod handles;
pub(crate) mod log;
pub(crate) mod series;
mod shard;
pub(crate) mod span;
mod waiting;

pub(crate) use self::{
    gaps::{GapReader, GapRecorder},
    shard::{ShardMetrics, SharedMetrics},
    waiting::{Awaiting, WaitingRequests},
};
