//! Logs, metrics and traces.

mod gaps;
mod handles;
pub(crate) mod log;
mod meters;
pub(crate) mod series;
pub(crate) mod span;
mod waiting;

pub(crate) use self::{
    gaps::{GapReader, GapRecorder},
    meters::{Dials, Meters},
    waiting::{Awaiting, WaitingRoom},
};
