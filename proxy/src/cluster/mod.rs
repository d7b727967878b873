//! What daemons tell each other, and what a process tells its successor.

mod daemons;
pub(crate) mod hints;
pub(crate) mod leases;
mod record;
mod remote;
mod settings;
mod shared_settings;
pub(crate) mod takeover;

pub(crate) use self::{
    daemons::Daemons,
    record::FleetRecord,
    settings::{DrainEnd, GroupWeights, Setting, WorkerSettings},
    shared_settings::SharedSettings,
};
