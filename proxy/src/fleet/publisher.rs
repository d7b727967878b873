//! Gets the changes that shards make to the fleet into the snapshot. A shard ejects a worker, learns
//! an engine or applies an operator's edit, and the control thread then builds the new snapshot.

use std::{sync::Arc, time::Duration};

use super::Fleet;

/// After this long, requests are routed by the old snapshot rather than kept waiting.
const REQUEST_WAIT_LIMIT: Duration = Duration::from_millis(250);

impl Fleet {
    /// Runs on the control thread for as long as the process lives.
    pub async fn publish_snapshots(self: Arc<Self>) {
        let publish = || {
            self.publish();
            // A worker that an operator has just removed goes at once if it is idle.
            self.expire();
        };
        loop {
            self.pending.publish_next(publish).await;
            // Shards could keep this loop busy, and probes and heartbeats share its thread.
            tokio::task::yield_now().await;
        }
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
