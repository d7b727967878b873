//! Keeps the prefill workers that requests name in a header, which they do only in a sidecar.
//!
//! Such a worker joins with its first request. It leaves once it has been idle for a while, or to
//! make room for another.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, timeout};
use tracing::debug;

use crate::{
    error::Error,
    fleet::{EditRefusal, Fleet, Origin, Table, Worker, WorkerSpec, WorkerView},
    util::lock,
};

/// How long a request waits for a new worker to say what it is. After that, it is taken to be an
/// old release.
const FIRST_CHECK_WAIT: Duration = Duration::from_secs(5);

/// Returns the worker with this spec, and adds it or replaces another at its address if need be.
pub(crate) fn ensure(
    fleet: &Fleet,
    mut spec: WorkerSpec,
    origin: Origin,
) -> Result<Arc<Worker>, EditRefusal> {
    let mut table = lock(&fleet.registry.table);
    match table.workers.get(&spec.endpoint.to_string()) {
        Some(known) if known.origin != origin => return Err(EditRefusal::Exists),
        Some(known) => {
            let mut state = known.state();
            // Only its bootstrap server says how many ranks a Mooncake worker has.
            let engines = state.info.engines.len() as u16;
            if spec.moriio.is_none() {
                spec.dp_size = spec.dp_size.max(known.spec.dp_size).max(engines);
            }
            if known.spec.is_named_as(&spec) {
                state.last_heard = Instant::now();
                return Ok(known.clone());
            }
        }
        None if table.workers.len() >= fleet.config().limits.max_workers as usize => {
            evict_longest_idle(&mut table);
        }
        None => {}
    }
    let worker = fleet.registry.insert_worker(&mut table, spec, origin)?;
    debug!("{} worker {} was added", worker.spec.role, worker.name);
    drop(table);
    fleet.publish();
    Ok(worker)
}

/// Returns the worker once it has been probed, whatever the probe found.
pub(crate) async fn named_prefill(
    fleet: &Fleet,
    spec: WorkerSpec,
) -> Result<Arc<WorkerView>, Error> {
    let ensure = || {
        ensure(fleet, spec.clone(), Origin::Header).map_err(|refusal| match refusal {
            EditRefusal::Exists => Error::PrefillUnusable("is this pod's decode worker"),
            other => Error::Unavailable(format!("the prefill worker cannot be used: {other}")),
        })
    };
    let mut worker = ensure()?;
    if !is_checked(fleet, &worker) {
        let checks = async {
            until_checked(&worker).await;
            // The check may have found more ranks, which makes it a new worker.
            let grown = ensure()?;
            if std::mem::replace(&mut worker, grown).id != worker.id {
                until_checked(&worker).await;
            }
            Ok::<_, Error>(())
        };
        Box::pin(timeout(FIRST_CHECK_WAIT, checks))
            .await
            .unwrap_or(Ok(()))?;
    }
    let view = fleet.snapshot().view(worker.id).cloned();
    let view = view
        .ok_or_else(|| Error::Unavailable("too many prefill workers are named at once".into()))?;
    if !view.health.passes_probes() {
        worker.probe_now.notify_one();
    }
    Ok(view)
}

fn is_checked(fleet: &Fleet, worker: &Worker) -> bool {
    let lacks_engines = |view: &Arc<WorkerView>| {
        view.needs_engines && !view.info.engines.iter().any(Option::is_some)
    };
    *worker.checks.borrow() > 0 && !fleet.snapshot().view(worker.id).is_none_or(lacks_engines)
}

async fn until_checked(worker: &Worker) {
    let mut checks = worker.checks.subscribe();
    if *checks.borrow() > 0 {
        worker.probe_now.notify_one();
    }
    worker.departed.run_until_cancelled(checks.changed()).await;
}

/// A worker whose check some request is waiting for is not idle.
fn evict_longest_idle(table: &mut Table) {
    let idle = table.workers.values();
    let idle = idle.filter(|worker| {
        worker.is_named_by_header() && worker.open_legs() == 0 && worker.checks.is_closed()
    });
    if let Some(worker) = idle.min_by_key(|worker| worker.state().last_heard).cloned() {
        table.workers.remove(&worker.name);
        worker.depart();
    }
}
