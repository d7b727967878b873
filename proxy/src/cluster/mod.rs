//! What daemons tell each other, and what a process tells its successor.

pub(crate) mod daemons;
pub(crate) mod hints;
pub(crate) mod leases;
mod record;
mod remote;
pub(crate) mod settings;
pub(crate) mod shared_settings;
pub(crate) mod takeover;

pub(crate) use self::record::FleetRecord;
