//! Logs, metrics, traces and the status page.

mod logs;
mod prometheus;
mod status;
mod status_trouble;
mod traces;
mod utilization;
