//! Follows a new worker's first transfer to its end. `trial.rs` says what the trial is for.

use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;
use tracing::warn;

use crate::{
    cluster::DrainEnd,
    fleet::{
        registry::Fleet,
        worker::{Trial, Worker},
    },
};

impl Fleet {
    /// Call this for both workers of a transfer that gave output. It is usually one atomic load.
    pub fn note_good_transfer(&self, worker: &Worker) {
        if worker.is_proven.load(Relaxed) || worker.is_proven.swap(true, Relaxed) {
            return;
        }
        let mut state = worker.state();
        if matches!(state.trial, Trial::Pending | Trial::Failed { .. }) {
            state.trial = Trial::Over;
            drop(state);
            self.publish();
        }
    }

    pub fn note_failed_transfer(&self, prefill: &Worker, decode: &Worker) {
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
                self.publish();
            }
        }
    }

    /// Call this twice a second.
    pub fn judge_trials(&self) {
        let (snapshot, checks) = (self.snapshot(), &self.config.health);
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
                if let Err(problem) = self.drain_everywhere(worker, DrainEnd::Restart, false) {
                    warn!("worker {} cannot be drained: {problem}", worker.name);
                }
                worker.state().trial = Trial::Blamed;
            } else if at.elapsed() > time_to_notice {
                worker.state().trial = Trial::Over;
            } else {
                continue;
            }
            self.publish();
        }
    }
}
