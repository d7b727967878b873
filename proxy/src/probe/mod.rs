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

use std::{rc::Rc, sync::Arc};

use crate::{config::HealthChecks, fleet::Fleet, upstream::Upstream};

/// What every question to a worker needs. `health.rs` and `introduction.rs` add its methods.
#[derive(Clone)]
struct Prober {
    fleet: Arc<Fleet>,
    upstream: Rc<Upstream>,
}

impl Prober {
    fn checks(&self) -> HealthChecks {
        self.fleet.config().health.clone()
    }
}
