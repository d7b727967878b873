//! What daemons tell each other, and what a process tells its successor.

mod edits;
pub(crate) mod hints;
pub(crate) mod leases;
mod record;
mod remote;
mod settings;
pub(crate) mod takeover;

pub(crate) use self::settings::{DrainEnd, GroupWeights, Setting, SettingTable, WorkerSettings};
