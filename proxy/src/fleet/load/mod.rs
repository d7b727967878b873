//! How busy each slot is, and what it has cached.

mod counters;
mod pace;
mod prefix_cache;
mod progress;
mod recency;
mod reported;
pub(crate) mod reservation;
mod room;
mod sequence_limit;
mod speed;
mod upkeep;
pub(crate) mod warm_up;

pub(crate) use self::{
    counters::{CONTEXT_PER_UNIT, LegCounts, Load, LoadReport, PeerLoad, WORK_PER_LEG},
    pace::OutputPace,
    prefix_cache::PrefixCache,
    progress::Now,
    recency::{CacheUse, PeriodRecords},
    reported::{HeldPrefix, Reported, Tier},
    reservation::{Cost, Reservation},
    room::Demand,
    sequence_limit::{SequenceLimit, Sequences, find_sequence_limits},
    speed::Speed,
    upkeep::{compare_speeds, continue_warm_ups, record_load_reports},
};
