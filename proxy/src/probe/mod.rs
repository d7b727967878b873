//! Asks workers how and what they are: health, engine, models, fingerprint and load.

mod adoption;
mod fingerprints;
pub(crate) mod health;
mod identity;
mod introduction;
mod model_checks;
mod moriio_checks;
mod reports;

use crate::engine::Prober;
