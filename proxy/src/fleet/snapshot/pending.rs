//! Counts the changes to the fleet that no snapshot holds yet. The control thread waits here for
//! work, and others wait here for the result.

use std::{
    sync::atomic::{
        AtomicBool,
        Ordering::{Acquire, Release},
    },
    thread::{self, ThreadId},
    time::Duration,
};

use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

pub(crate) struct PendingChanges {
    /// Only this thread builds snapshots.
    control_thread: ThreadId,
    /// Whether `urgent` is ahead of `published`. Every request reads this, so it takes no lock.
    is_pending: AtomicBool,
    counts: watch::Sender<Counts>,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    made: u64,
    /// What `made` was after the latest urgent change.
    urgent: u64,
    published: u64,
    last_urgent_at: Option<Instant>,
}

impl PendingChanges {
    /// The calling thread is taken to be the control thread.
    pub fn new() -> Self {
        Self {
            control_thread: thread::current().id(),
            is_pending: AtomicBool::new(false),
            counts: watch::Sender::default(),
        }
    }

    /// Call this after the change has been made. One from a shard is urgent, because the shard's next
    /// attempt or answer depends on it.
    pub fn note(&self) {
        if thread::current().id() == self.control_thread {
            self.note_change()
        } else {
            self.note_urgent_change()
        }
    }

    /// Whether an urgent change is waiting.
    pub fn is_pending(&self) -> bool {
        self.is_pending.load(Acquire)
    }

    fn note_change(&self) {
        self.counts.send_modify(|counts| counts.made += 1);
    }

    fn note_urgent_change(&self) {
        self.counts.send_modify(|counts| {
            counts.made += 1;
            (counts.urgent, counts.last_urgent_at) = (counts.made, Some(Instant::now()));
            self.is_pending.store(true, Release);
        });
    }

    /// Waits for a change, and then calls `publish` once for all that have been made so far. Only
    /// an urgent change is published before `not_before`.
    pub async fn publish_next(&self, not_before: Instant, publish: impl FnOnce()) {
        let mut updates = self.counts.subscribe();
        let _ = updates
            .wait_for(|counts| counts.made > counts.published)
            .await;
        if Instant::now() < not_before {
            let urgent = updates.wait_for(|counts| counts.urgent > counts.published);
            let _ = timeout_at(not_before, urgent).await;
        }
        let made = updates.borrow().made;
        publish();
        self.counts.send_modify(|counts| {
            counts.published = made;
            self.is_pending.store(counts.urgent > made, Release);
        });
    }

    /// Waits until the urgent changes so far are published, and returns whether they are. `limit`
    /// runs from the latest of them, so a stalled control thread does not slow every later request.
    pub async fn until_published(&self, limit: Duration) -> bool {
        let mut updates = self.counts.subscribe();
        let before = *updates.borrow();
        let deadline = before.last_urgent_at.unwrap_or_else(Instant::now) + limit;
        let published = updates.wait_for(|counts| counts.published >= before.urgent);
        timeout_at(deadline, published).await.is_ok()
    }

    pub async fn until_all_published(&self) {
        let mut updates = self.counts.subscribe();
        let made = updates.borrow().made;
        let _ = updates.wait_for(|counts| counts.published >= made).await;
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_change_made_during_a_rebuild_waits_for_the_next_but_holds_up_no_earlier_waiter() {
        let (pending, limit) = (PendingChanges::new(), Duration::from_secs(3600));
        pending.note_urgent_change();
        let mut earlier = pin!(pending.until_published(limit));
        assert_eq!(earlier.as_mut().now_or_never(), None);

        pending
            .publish_next(Instant::now(), || pending.note_urgent_change())
            .await;
        assert_eq!(earlier.now_or_never(), Some(true));
        assert!(pending.is_pending());
        assert!(!pending.until_published(Duration::ZERO).await);

        pending.publish_next(Instant::now(), || {}).await;
        assert!(!pending.is_pending());
    }

    #[tokio::test]
    async fn only_an_urgent_change_ends_the_pause_between_rebuilds() {
        let pending = PendingChanges::new();
        pending.note_change();
        assert!(!pending.is_pending());
        let mut next =
            pin!(pending.publish_next(Instant::now() + Duration::from_secs(3600), || {}));
        let mut all = pin!(pending.until_all_published());
        assert_eq!(
            (next.as_mut().now_or_never(), all.as_mut().now_or_never()),
            (None, None)
        );
        pending.note_urgent_change();
        assert_eq!(
            (next.now_or_never(), all.now_or_never()),
            (Some(()), Some(()))
        );
    }
}
