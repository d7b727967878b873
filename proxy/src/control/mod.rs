//! The control thread's work: health probes, metrics, trace export, signals and takeovers.
//!
//! This work is kept off the shards, so that none of it delays a token.

mod adoption;
mod excerpt;
mod fingerprints;
pub(crate) mod instance;
mod introduction;
pub(crate) mod lifecycle;
mod memory;
mod model_checks;
mod moriio_checks;
pub(crate) mod node;
pub(crate) mod probes;
pub(crate) mod readiness;
pub(crate) mod reload;
mod reports;
mod router_series;
pub(crate) mod scrape;
pub(crate) mod siblings;
pub(crate) mod signals;
mod sleep;
pub(crate) mod status;
pub(crate) mod takeover;
mod tenant_series;
pub(crate) mod traces;
pub(crate) mod upkeep;
mod utilization;
mod worker_metrics;
mod worker_series;
