//! Whether a worker is fit to serve, going by its probes, its legs and its restarts.

pub(crate) mod abandonment;
mod failed_pairs;
pub(crate) mod notify_ports;
pub(crate) mod restarts;
mod starts;
mod status;
pub(crate) mod trial;
pub(crate) mod trial_results;
pub(crate) mod verdicts;

pub(crate) use self::{
    failed_pairs::FailedPairs,
    starts::{Known, ProcessReading, Start, Starts},
    status::{Health, HealthStatus},
};
