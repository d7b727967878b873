//! A worker that joins a busy fleet has no work, so every new request would go to it at once. It
//! is therefore said to have its peers' work, and less of that as time passes.

use std::collections::HashSet;

use tokio::time::Instant;

use super::{Fleet, Snapshot, Worker};

#[derive(Clone, Copy)]
pub(super) struct WarmUp {
    began: Instant,
    handicap: u64,
}

impl Fleet {
    /// Begins for each worker that serves in `fresh` and did not before.
    pub(super) fn begin_warm_ups(&self, previous: &Snapshot, fresh: &Snapshot) {
        let peers = &previous.all_models.serving.slots;
        let served: HashSet<_> = peers.iter().map(|slot| slot.worker().id).collect();
        for member in fresh
            .members()
            .iter()
            .filter(|member| member.serving && !served.contains(&member.worker.id))
        {
            let alike = peers.iter().filter(|slot| {
                slot.worker().spec.role == member.worker.spec.role
                    && slot.member.family == member.family
            });
            let (slots, work) = alike.fold((0, 0), |(slots, work), slot| {
                (slots + 1, work + slot.load.work())
            });
            let handicap = u64::checked_div(work, slots).unwrap_or(0);
            member.worker.state().warm_up = Some(WarmUp {
                began: Instant::now(),
                handicap,
            });
            self.continue_warm_up(&member.worker);
        }
    }

    pub fn continue_warm_ups(&self) {
        self.snapshot()
            .members()
            .iter()
            .for_each(|member| self.continue_warm_up(&member.worker));
    }

    fn continue_warm_up(&self, worker: &Worker) {
        let (mut state, length) = (worker.state(), self.config.routing.warm_up);
        let Some(WarmUp { began, handicap }) = state.warm_up else {
            return;
        };
        let left = length.saturating_sub(began.elapsed());
        let share_left = if left.is_zero() {
            0.0
        } else {
            left.div_duration_f64(length)
        };
        worker
            .loads
            .iter()
            .for_each(|load| load.set_handicap((handicap as f64 * share_left) as u64));
        state.warm_up.take_if(|_| left.is_zero());
    }
}
