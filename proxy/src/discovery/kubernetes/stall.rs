//! Notices when the watches have stalled. If an API server vanishes without closing its connections,
//! a watch stays silent for minutes and reports no error. Each write of this daemon's own Lease must
//! come back through the watch of Leases, so a write that does not come back reveals the stall.

use std::time::Duration;

use tokio::{
    sync::{Notify, futures::Notified, watch},
    time::{Instant, sleep},
};

pub(crate) struct StallDetector {
    /// When the last successful write began. Its event can arrive before its response does.
    last_write: watch::Sender<Instant>,
    stalled: Notify,
}

impl StallDetector {
    pub fn new() -> Self {
        Self {
            last_write: watch::Sender::new(Instant::now()),
            stalled: Notify::new(),
        }
    }

    pub fn record_write(&self, began: Instant) {
        self.last_write.send_replace(began);
    }

    /// Returns `limit` after a new write has succeeded, and tells the other watches. The watch of
    /// Leases drops this future whenever it hears anything.
    pub async fn detect(&self, limit: Duration) {
        let (silent_since, mut writes) = (Instant::now(), self.last_write.subscribe());
        let _ = writes.wait_for(|&began| began > silent_since).await;
        sleep(limit).await;
        self.stalled.notify_waiters();
    }

    /// Completes at the first stall after this call.
    pub fn next_stall(&self) -> Notified<'_> {
        self.stalled.notified()
    }
}
