//! How busy each slot is, and what it has cached.

mod counters;
mod pace;
mod prefix_cache;
mod progress;
mod reported;
pub(crate) mod reservation;
mod speed;
mod upkeep;
pub(crate) mod warm_up;

pub(crate) use self::{
    counters::{LegCounts, Load, LoadReport, PeerLoad},
    pace::OutputPace,
    prefix_cache::PrefixCache,
    progress::Now,
    reported::{HeldPrefix, Reported, Tier},
    reservation::{Cost, Reservation},
    speed::Speed,
    upkeep::{compare_speeds, continue_warm_ups, record_load_reports},
};
