//! Logs, metrics, traces and the status page.

mod logs;
mod prometheus;
mod status;
mod traces;
mod utilization;
