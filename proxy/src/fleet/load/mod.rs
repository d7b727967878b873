//! How busy each slot is, and what it has cached.

mod counters;
mod prefix_cache;
mod progress;
mod reported;
pub(crate) mod reservation;
pub(crate) mod speed;
pub(crate) mod warm_up;

pub(crate) use self::{
    counters::{LegCounts, Load, LoadReport, PeerLoad},
    prefix_cache::PrefixCache,
    progress::Now,
    reported::{HeldPrefix, Reported, Tier},
    reservation::{Cost, Reservation},
    speed::Speed,
};
