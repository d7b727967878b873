//! Whether a worker is fit to serve, going by its probes, its legs and its restarts.

mod abandonment;
mod failed_pairs;
mod restarts;
mod starts;
mod status;
pub(crate) mod trial;
mod trial_results;

pub(crate) use self::{
    failed_pairs::FailedPairs,
    starts::{Known, ProcessReading, Start, Starts},
    status::{Health, HealthStatus},
};
