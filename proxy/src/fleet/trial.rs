//! Keeps a new worker from killing a whole pool, for a cause that the proxy cannot see.
//!
//! A worker that joins a working fleet is *on trial* until its first transfer has ended, and has only
//! one partner meanwhile. If that transfer fails and that partner then dies, the new worker is drained.

use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashSet;
use tokio::time::Instant;
use tracing::warn;

use super::{AdminState, DrainEnd, Fleet, Member, Worker, WorkerId, worker_state::WorkerState};

const BLAMED: &str = "its first transfer was followed by its partner's death, so it was drained: \
    compare its flags with its peers', and then restart or undrain it";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Trial {
    /// The worker has not been admitted since it started.
    Undecided,
    Pending,
    /// A transfer has failed, and the worker gets no other until its partner has proved to be alive.
    Failed {
        partner: WorkerId,
        partners_restarts: u32,
        at: Instant,
    },
    Blamed,
    Over,
}

pub(super) fn mark(members: &mut [Member]) {
    let job = |member: &Member| (member.worker.spec.role, member.family);
    let is_proven = |member: &&Member| member.serving && member.worker.is_proven.load(Relaxed);
    let covered: HashSet<_> = members.iter().filter(is_proven).map(job).collect();
    for member in members {
        // A worker that has no stand-in is better than none.
        let has_stand_in = covered.contains(&job(member));
        let mut state = member.worker.state();
        state.trial = match state.trial {
            Trial::Undecided if !member.health.passes_probes() => Trial::Undecided,
            Trial::Undecided if has_stand_in => Trial::Pending,
            Trial::Undecided => Trial::Over,
            Trial::Blamed if member.admin_state == AdminState::Active => Trial::Over,
            other => other,
        };
        match state.trial {
            Trial::Pending => member.is_on_trial = true,
            Trial::Failed { .. } => member.serving &= !has_stand_in,
            Trial::Blamed => member.warnings.push(BLAMED.to_owned()),
            Trial::Undecided | Trial::Over => {}
        }
    }
}

impl Worker {
    /// Call this when the worker may have become another process.
    pub(super) fn forget_transfers(&self, state: &mut WorkerState) {
        self.is_proven.store(false, Relaxed);
        if matches!(state.trial, Trial::Pending | Trial::Over) {
            state.trial = Trial::Undecided;
        }
    }
}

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
        for worker in snapshot.members().iter().map(|member| &member.worker) {
            let trial = worker.state().trial;
            let Trial::Failed {
                partner,
                partners_restarts,
                at,
            } = trial
            else {
                continue;
            };
            let has_died = snapshot.member(partner).is_none_or(|partner| {
                partner.worker.last_outage() > Some(at)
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
