//! Counts the changes that shards have made to the fleet and that no snapshot holds yet. The control
//! thread waits here for work, and shards wait here for the result.

use std::{
    sync::atomic::{
        AtomicBool,
        Ordering::{Acquire, Release},
    },
    time::Duration,
};

use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

#[derive(Default)]
pub(super) struct PendingChanges {
    /// Whether `made` is ahead of `published`. Every request reads this, so it takes no lock.
    is_pending: AtomicBool,
    counts: watch::Sender<Counts>,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    made: u64,
    published: u64,
    last_made_at: Option<Instant>,
}

impl PendingChanges {
    pub fn is_pending(&self) -> bool {
        self.is_pending.load(Acquire)
    }

    /// Call this after the change has been made.
    pub fn note_change(&self) {
        self.counts.send_modify(|counts| {
            counts.made += 1;
            counts.last_made_at = Some(Instant::now());
            self.is_pending.store(true, Release);
        });
    }

    /// Waits for a change, and then calls `publish` once for all that have been made so far.
    pub async fn publish_next(&self, publish: impl FnOnce()) {
        let mut updates = self.counts.subscribe();
        let _ = updates
            .wait_for(|counts| counts.made > counts.published)
            .await;
        let made = updates.borrow().made;
        publish();
        self.counts.send_modify(|counts| {
            counts.published = made;
            self.is_pending.store(counts.made > made, Release);
        });
    }

    /// Waits until the changes made so far are published, and returns whether they are. `limit`
    /// runs from the latest of them, so a stalled control thread does not slow every later request.
    pub async fn until_published(&self, limit: Duration) -> bool {
        let mut updates = self.counts.subscribe();
        let Counts {
            made, last_made_at, ..
        } = *updates.borrow();
        let deadline = last_made_at.unwrap_or_else(Instant::now) + limit;
        let published = updates.wait_for(|counts| counts.published >= made);
        timeout_at(deadline, published).await.is_ok()
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_change_made_during_a_rebuild_waits_for_the_next_but_holds_up_no_earlier_waiter() {
        let (pending, limit) = (PendingChanges::default(), Duration::from_secs(3600));
        pending.note_change();
        let mut earlier = pin!(pending.until_published(limit));
        assert_eq!(earlier.as_mut().now_or_never(), None);

        pending.publish_next(|| pending.note_change()).await;
        assert_eq!(earlier.now_or_never(), Some(true));
        assert!(pending.is_pending());
        assert!(!pending.until_published(Duration::ZERO).await);

        pending.publish_next(|| {}).await;
        assert!(!pending.is_pending());
    }
}
