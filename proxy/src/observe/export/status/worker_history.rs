//! Follows each worker of the fleet, to know what it has done lately and when.

use std::{
    collections::{HashMap, VecDeque},
    sync::atomic::Ordering::Relaxed,
};

use tokio::time::Instant;

use super::trends::{SAMPLES, push};
use crate::fleet::{HealthStatus, Snapshot, WorkerId, WorkerView};

const SAMPLES_IN_A_MINUTE: usize = 30;

/// One for each worker of the fleet, by its name, since a restart can give it a new id.
#[derive(Default)]
pub(crate) struct WorkerHistories(HashMap<String, WorkerHistory>);

pub(super) struct WorkerHistory {
    seen: Seen,
    pub health_since: Instant,
    pub last_failure: Option<Instant>,
    /// When it last restarted, or came up after it had been down.
    pub came_back: Option<Instant>,
    /// Its open legs at each sample.
    legs: VecDeque<u16>,
    /// The legs that failed after each sample of the last minute.
    failures: VecDeque<u64>,
}

#[derive(Clone, Copy)]
struct Seen {
    id: WorkerId,
    health: HealthStatus,
    restarts: u32,
    failures: u64,
}

impl WorkerHistories {
    pub(super) fn follow(&mut self, snapshot: &Snapshot) {
        let (mut before, now) = (std::mem::take(&mut self.0), Instant::now());
        self.0.reserve(snapshot.views().len());
        for view in snapshot.views() {
            let worker = &view.worker;
            let seen = Seen {
                id: worker.id,
                health: view.health,
                restarts: worker.restarts.load(Relaxed),
                failures: worker.failures.load(Relaxed),
            };
            let (name, mut history) = before
                .remove_entry(&worker.name)
                .unwrap_or_else(|| (worker.name.clone(), WorkerHistory::new(seen, now)));
            history.update(seen, now);
            self.0.insert(name, history);
        }
    }

    /// Call this every two seconds.
    pub fn sample(&mut self, snapshot: &Snapshot) {
        for view in snapshot.views() {
            if let Some(history) = self.0.get_mut(&view.worker.name) {
                let legs = view.worker.open_legs().try_into().unwrap_or(u16::MAX);
                push(&mut history.legs, legs, SAMPLES);
                push(&mut history.failures, 0, SAMPLES_IN_A_MINUTE);
            }
        }
    }

    /// The view must be of the snapshot that was last followed.
    pub(super) fn of(&self, view: &WorkerView) -> &WorkerHistory {
        &self.0[&view.worker.name]
    }
}

impl WorkerHistory {
    fn new(seen: Seen, now: Instant) -> Self {
        Self {
            seen: Seen {
                failures: 0,
                ..seen
            },
            health_since: now,
            last_failure: None,
            came_back: None,
            legs: VecDeque::new(),
            failures: [0].into(),
        }
    }

    fn update(&mut self, seen: Seen, now: Instant) {
        let before = std::mem::replace(&mut self.seen, seen);
        let is_new = seen.id != before.id;
        let failed = seen.failures - if is_new { 0 } else { before.failures };
        if let Some(latest) = self.failures.back_mut().filter(|_| failed > 0) {
            *latest += failed;
            self.last_failure = Some(now);
        }
        if is_new || seen.health != before.health {
            self.health_since = now;
        }
        let has_come_up = seen.health.passes_probes() && !before.health.passes_probes();
        let was_in_trouble = before.health == HealthStatus::Down || self.last_failure.is_some();
        let has_restarted = seen.restarts > before.restarts;
        if has_restarted || ((is_new || has_come_up) && was_in_trouble) {
            self.came_back = Some(now);
        }
    }

    pub fn legs(&self) -> Vec<u16> {
        self.legs.clone().into()
    }

    /// Its legs that have failed in the last minute.
    pub fn recent_failures(&self) -> u64 {
        self.failures.iter().sum()
    }
}
