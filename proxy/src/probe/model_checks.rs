//! Runs the checks of a worker's models that requests have asked for.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use hyper::HeaderMap;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::Prober;
use crate::{fleet::Worker, request::learn_models};

/// The least time between two checks of one worker.
const PAUSE: Duration = Duration::from_millis(250);
/// A worker may have to download an adapter, and gives up if we close the connection.
const LOAD_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) async fn run(prober: &Prober, worker: &Arc<Worker>) {
    let Prober { fleet, upstream } = prober;
    loop {
        let check = worker.model_checks.next().await;
        let done = check.done.drop_guard();
        // `/tokenize` makes a worker look for the adapter as any request would, but runs no model.
        // Its answer does not matter, because the worker lists an adapter that it has found.
        let headers = HeaderMap::new();
        let loads = check.adapters.iter().map(|adapter| {
            let body = json!({"model": adapter, "prompt": "a"});
            upstream.post(worker, "/tokenize", body, &headers)
        });
        let _ = timeout(LOAD_TIMEOUT, join_all(loads)).await;
        learn_models(fleet, upstream, worker, &prober.checks()).await;
        fleet.snapshots.until_all_published().await;
        drop(done);
        sleep(PAUSE).await;
    }
}
