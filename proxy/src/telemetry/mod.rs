//! Logs and metrics.

mod gaps;
pub(crate) mod log;
pub(crate) mod series;

pub(crate) use self::gaps::{GapReader, GapRecorder};
