//! Asks workers how and what they are: health, version, models, fingerprint and metrics.

mod adoption;
mod excerpt;
mod fingerprints;
pub(crate) mod health;
mod introduction;
mod model_checks;
mod moriio_checks;
mod reports;
mod sleep;
mod worker_metrics;
