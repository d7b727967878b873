//! How workers are found, described and drained.

mod addresses;
mod discovery;
pub mod drains;
mod instances;
pub mod pods;
mod snapshots;
mod versions;
mod wide;
mod worker_api;
mod worker_paths;
