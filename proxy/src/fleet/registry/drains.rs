//! Decides when a drained worker may be stopped.

use std::time::Duration;

use tokio::time::Instant;

use super::table::Fleet;
use crate::{
    cluster::{DrainEnd, Setting},
    fleet::worker::{AdminState, Worker},
    role::Role,
    util::lock,
};

/// Long enough for every daemon to learn of a drain, and for the engine to report once more.
const SETTLE: Duration = Duration::from_secs(2);

impl Fleet {
    /// Call this twice a second.
    pub fn follow_drains(&self) {
        for view in self.snapshot().views() {
            let (worker, is_out) = (&view.worker, view.admin_state != AdminState::Active);
            let is_idle = is_out && worker.requests() == 0;
            let mut state = worker.state();
            state.idle_since = is_idle.then(|| state.idle_since.unwrap_or_else(Instant::now));
            drop(state);
            let is_evacuated = is_out && lock(&self.settings).of_worker(&worker.name).moves_streams;
            worker.evacuation.renew(is_evacuated);
            if is_out && !self.may_stop(worker) {
                worker.scrape_now.notify_one();
            }
        }
        let table = lock(&self.table);
        let departed = lock(&self.settings).forget_old(|name| table.workers.contains_key(name));
        drop(table);
        for name in departed {
            self.end_drain_until_restart(&name);
        }
    }

    /// Whether the worker is drained or leaving, and no request needs it any more.
    pub fn may_stop(&self, worker: &Worker) -> bool {
        let state = worker.state();
        // Prefill's leg has ended by the time that decode fetches the blocks.
        let holds_blocks = worker.spec.role == Role::Prefill
            && state.reports.iter().any(|report| report.kv_usage > 0.0);
        let needed = if holds_blocks {
            SETTLE + self.config.deadlines.kv_hold
        } else {
            SETTLE
        };
        state
            .idle_since
            .is_some_and(|since| since.elapsed() >= needed)
            && worker.requests() == 0
    }

    pub fn shared_drain_of(&self, worker: &Worker) -> Option<DrainEnd> {
        lock(&self.settings).of_worker(&worker.name).drain
    }

    /// Returns whether that changed anything. A `preStop` hook must not undo what an operator has
    /// asked for, so a drain is never shortened and an evacuation never stopped.
    pub fn drain_everywhere(
        &self,
        worker: &Worker,
        until: DrainEnd,
        moves: bool,
    ) -> Result<bool, &'static str> {
        let known = lock(&self.settings).of_worker(&worker.name);
        self.change_setting(Setting::Drain {
            worker: worker.name.clone(),
            until: known
                .drain
                .filter(|&end| end == DrainEnd::Undrain)
                .or(Some(until)),
            moves: moves || known.moves_streams,
        })
    }

    pub fn undrain_everywhere(&self, name: &str) -> Result<bool, &'static str> {
        self.change_setting(Setting::Drain {
            worker: name.to_owned(),
            until: None,
            moves: false,
        })
    }

    pub fn end_drain_until_restart(&self, name: &str) {
        let drain = lock(&self.settings).of_worker(name).drain;
        if drain == Some(DrainEnd::Restart) {
            let _ = self.undrain_everywhere(name);
        }
    }
}
