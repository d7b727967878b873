//! Gets changes to the fleet into the snapshot, which only the control thread builds.
//!
//! A snapshot takes time in proportion to the fleet, and a fleet that starts makes several changes
//! for each worker. So changes are gathered, and each snapshot holds all that came since the last.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::Instant;

use crate::fleet::registry::Fleet;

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

#[cfg(test)]
mod tests {
    use std::thread;

    use futures_util::FutureExt;

    use super::*;
    use crate::fleet::worker::state::AdminState;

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
