//! Gets changes to the fleet into the snapshot, which only the control thread builds.
//!
//! A snapshot takes time in proportion to the fleet, and a fleet that starts makes several changes
//! for each worker. So changes are gathered, and each snapshot holds all that came since the last.

use std::{
    collections::HashSet,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use tokio::time::Instant;
use tracing::{info, warn};

use super::{Fleet, Snapshot, member::describe_all, warm_up};
use crate::lock;

/// After this long, requests are routed by the old snapshot rather than kept waiting.
const REQUEST_WAIT_LIMIT: Duration = Duration::from_millis(250);
/// The pause after a snapshot is this many times as long as building it took.
const PAUSE_FACTOR: u32 = 9;
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

impl Fleet {
    /// Runs on the control thread for as long as the process lives.
    pub async fn publish_snapshots(self: Arc<Self>) {
        self.has_publisher.store(true, Relaxed);
        let mut not_before = Instant::now();
        loop {
            let earliest = not_before;
            let publish = || {
                let began = Instant::now();
                // A worker that an operator has just removed goes at once if it is idle.
                self.expire();
                self.rebuild_snapshot();
                not_before = Instant::now() + LONGEST_PAUSE.min(began.elapsed() * PAUSE_FACTOR);
            };
            self.pending.publish_next(earliest, publish).await;
            // Shards could keep this loop busy, and probes and heartbeats share its thread.
            tokio::task::yield_now().await;
        }
    }

    /// Has the snapshot brought up to date. The caller must not hold the table's lock.
    ///
    /// A change from a shard is urgent, because the shard's next attempt or answer depends on it.
    pub(super) fn publish(&self) {
        if thread::current().id() != self.control_thread {
            self.pending.note_urgent_change();
        } else if self.has_publisher.load(Relaxed) {
            self.pending.note_change();
        } else {
            self.rebuild_snapshot();
        }
    }

    fn rebuild_snapshot(&self) {
        let (workers, admissions): (Vec<_>, _) = {
            let mut table = lock(&self.table);
            (
                table.workers.values().cloned().collect(),
                std::mem::take(&mut table.admissions),
            )
        };
        let previous = self.snapshot.load_full();
        let describe = |exclude_ejected| describe_all(&workers, self, exclude_ejected);
        let fresh = Arc::new(Snapshot::build(describe, &self.config, Some(&previous)));
        warm_up::begin(&previous, &fresh, self.config.routing.warm_up);
        self.snapshot.store(fresh.clone());
        self.changed.notify_one();

        admissions.iter().for_each(|line| info!("{line}"));
        let known: HashSet<_> = warnings(&previous).collect();
        for (name, warning) in warnings(&fresh).filter(|warning| !known.contains(warning)) {
            warn!("worker {name}: {warning}");
        }
        if let Some(problem) = &fresh.all_models.pairing_problem
            && fresh.all_models.pairing_problem != previous.all_models.pairing_problem
        {
            warn!("some prefill slots have no decode partner: {problem}");
        }
    }

    /// Waits until the snapshot holds every change that any thread has made so far.
    pub async fn until_all_published(&self) {
        self.pending.until_all_published().await;
    }

    /// Waits until the snapshot holds every change that a shard has made, but no longer than
    /// [`REQUEST_WAIT_LIMIT`]. With no change pending, this is one atomic load.
    pub async fn until_published(&self) {
        if self.pending.is_pending() {
            // Boxed, so that every request's future need not have room for the wait.
            Box::pin(self.is_published_within(REQUEST_WAIT_LIMIT)).await;
        }
    }

    /// The same wait with another limit. Returns false if the limit ended it.
    pub async fn is_published_within(&self, limit: Duration) -> bool {
        self.pending.until_published(limit).await
    }
}

fn warnings(snapshot: &Snapshot) -> impl Iterator<Item = (&String, &String)> {
    let members = snapshot.members().iter();
    members.flat_map(|member| {
        member
            .warnings
            .iter()
            .map(|text| (&member.worker.name, text))
    })
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::fleet::AdminState;

    #[tokio::test]
    async fn a_change_from_another_thread_shows_once_the_control_thread_has_published_it() {
        let fleet = Arc::new(Fleet::example("", 2, 1));
        let serving = || fleet.snapshot().all_models.serving.slots.len();
        let idle_wait = || assert!(fleet.until_published().now_or_never().is_some());
        assert_eq!(allocation_counter::measure(idle_wait).count_total, 0);

        let drain = || fleet.set_admin_state("10.0.0.1:8000", AdminState::Drained);
        thread::scope(|scope| scope.spawn(drain).join().unwrap()).unwrap();
        // Nothing publishes yet, so only the limit can end this wait.
        fleet.until_published().await;
        assert_eq!(serving(), 2);

        tokio::spawn(fleet.clone().publish_snapshots());
        assert!(fleet.is_published_within(Duration::from_secs(60)).await);
        assert_eq!(serving(), 1);
    }
}
