//! SGLang's `/health` generates a token, which takes a second at best and can take 20. `/ready` answers at
//! once, with the verdict of the last `/health`. So the probes ask `/ready`, and `/health` runs beside them.

use std::{sync::Arc, time::Duration};

use hyper::http::uri::PathAndQuery;
use tokio::time::sleep;

use crate::{config::HealthChecks, engine::Prober, fleet::Worker};

const TEST_EVERY: Duration = Duration::from_secs(10);
const LONGEST_TEST: Duration = Duration::from_secs(60);

pub(super) fn quicker_probe(checks: &HealthChecks) -> Option<PathAndQuery> {
    (checks.endpoint == "/health").then(|| PathAndQuery::from_static("/ready"))
}

/// Nothing else would show that an engine hangs, or that it has recovered.
pub(super) async fn keep_testing(prober: &Prober, worker: &Arc<Worker>) {
    loop {
        sleep(TEST_EVERY.max(prober.checks().interval)).await;
        let checks = HealthChecks {
            timeout: LONGEST_TEST,
            ..prober.checks()
        };
        if quicker_probe(&checks).is_some() && !worker.needs_no_probe() {
            let _ = prober.upstream.get(worker, &checks.endpoint, &checks).await;
        }
    }
}
