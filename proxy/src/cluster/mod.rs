//! What daemons tell each other, and what a process leaves to the next one.

pub(crate) mod daemons;
pub(crate) mod hints;
pub(crate) mod leases;
mod record;
mod remote;
pub(crate) mod settings;
pub(crate) mod shared_settings;
pub(crate) mod state;
pub(crate) mod state_file;
pub(crate) mod takeover;

use std::sync::LazyLock;

pub(crate) use self::record::FleetRecord;

/// Names this process to its peers and to its siblings.
static PROCESS_ID: LazyLock<u64> = LazyLock::new(|| fastrand::u64(..));
