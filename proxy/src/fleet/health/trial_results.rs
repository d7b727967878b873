//! Follows a new worker's first transfer to its end. `trial.rs` says what the trial is for.

use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;
use tracing::warn;

use crate::{
    cluster::settings::DrainEnd,
    fleet::{Fleet, Worker, worker::Trial},
};

/// Call this for both workers of a transfer that gave output. It is usually one atomic load.
pub(crate) fn note_good_transfer(fleet: &Fleet, worker: &Worker) {
    if worker.is_proven.load(Relaxed) || worker.is_proven.swap(true, Relaxed) {
        return;
    }
    let mut state = worker.state();
    if matches!(state.trial, Trial::Pending | Trial::Failed { .. }) {
        state.trial = Trial::Over;
        drop(state);
        fleet.publish();
    }
}

pub(crate) fn note_failed_transfer(fleet: &Fleet, prefill: &Worker, decode: &Worker) {
    for (worker, partner) in [(prefill, decode), (decode, prefill)] {
        // Of two new workers, neither can be blamed.
        let is_established = partner.state().trial == Trial::Over;
        let mut state = worker.state();
        if state.trial == Trial::Pending && is_established {
            state.trial = Trial::Failed {
                partner: partner.id,
                partners_restarts: partner.restarts.load(Relaxed),
                at: Instant::now(),
            };
            drop(state);
            fleet.publish();
        }
    }
}

/// Call this twice a second.
pub(crate) fn judge_trials(fleet: &Fleet) {
    let (snapshot, checks) = (fleet.snapshot(), &fleet.config().health);
    let time_to_notice = checks.interval + checks.timeout * checks.failure_threshold;
    for worker in snapshot.views().iter().map(|view| &view.worker) {
        let trial = worker.state().trial;
        let Trial::Failed {
            partner,
            partners_restarts,
            at,
        } = trial
        else {
            continue;
        };
        let has_died = snapshot.view(partner).is_none_or(|partner| {
            !partner.health.passes_probes()
                || partner.worker.last_outage() > Some(at)
                || partner.worker.restarts.load(Relaxed) != partners_restarts
        });
        if has_died {
            let (settings, name) = (&fleet.settings, &worker.name);
            if let Err(problem) = settings.drain_everywhere(name, DrainEnd::Restart, false) {
                warn!("worker {name} cannot be drained: {problem}");
            }
            worker.state().trial = Trial::Blamed;
        } else if at.elapsed() > time_to_notice {
            worker.state().trial = Trial::Over;
        } else {
            continue;
        }
        fleet.publish();
    }
}
