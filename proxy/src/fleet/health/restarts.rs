//! Notices that a worker has restarted, and notes when each start was first used.

use std::sync::atomic::Ordering::Relaxed;

use tracing::info;

use super::{
    Start,
    starts::{handshake_key, now},
};
use crate::{
    fleet::{Fleet, ProcessReading, Worker, WorkerSpec},
    observe::series,
    util::lock,
};

/// Call this with every reading of a worker that this daemon probes.
pub(crate) fn observe_process(fleet: &Fleet, worker: &Worker, reading: ProcessReading) {
    let mut starts = lock(&fleet.starts);
    let has_restarted = starts.at(worker.name.clone()).update(reading);
    let start = handshake_key(&worker.spec).map(|key| {
        let known = starts.at(key);
        let has_restarted = known.update(reading);
        // Other daemons' transfers are not seen here, so they are taken to have begun.
        if (!has_restarted && reading.prompt_tokens > worker.probe_tokens.load(Relaxed))
            || fleet.daemons.count() > 1
        {
            known.start.first_used.get_or_insert_with(now);
        }
        worker
            .has_transferred
            .store(known.start.first_used.is_some(), Relaxed);
        known.start
    });
    drop(starts);
    fleet.learn(worker, |info| info.start = start);
    if has_restarted {
        let role = worker.spec.role;
        info!("{role} worker {} has restarted", worker.name);
        metrics::counter!(series::WORKER_RESTARTS, "role" => role.name()).increment(1);
        worker.restarts.fetch_add(1, Relaxed);
        worker.forget_process(&mut worker.state());
        fleet.publish();
        worker.probe_now.notify_one();
    }
}

/// Call this for both workers of a transfer. After the first call, it is one atomic load.
pub(crate) fn note_transfer(fleet: &Fleet, worker: &Worker) {
    if worker.has_transferred.load(Relaxed) || worker.has_transferred.swap(true, Relaxed) {
        return;
    }
    let Some(key) = handshake_key(&worker.spec).filter(|_| !worker.is_remote()) else {
        return;
    };
    let mut starts = lock(&fleet.starts);
    let start = &mut starts.at(key).start;
    start.first_used.get_or_insert_with(now);
    // This changes no pair before some worker restarts, so it needs no snapshot of its own.
    worker.state().info.start = Some(*start);
}

/// Takes in what a Lease says about a worker, in case this daemon has that worker later.
pub(crate) fn recall_start(fleet: &Fleet, spec: &WorkerSpec, start: Option<Start>) {
    if let Some((key, start)) = handshake_key(spec).zip(start) {
        lock(&fleet.starts).merge(key, start);
    }
}
