//! Lets requests have a worker's list of models read ahead of schedule.
//!
//! Requests only join the worker's next check, and the control thread runs the checks one after
//! another. So however many requests and names there are, a worker gets a bounded number of calls.

use std::sync::Mutex;

use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::util::lock;

/// The most adapters that one check asks a worker to load.
const MAX_ADAPTERS: usize = 8;
/// Any client can make up a name, so names that no worker lists may not take all of the room.
const MAX_UNLISTED_ADAPTERS: usize = MAX_ADAPTERS / 2;

/// One reading of a worker's models.
#[derive(Default)]
pub(crate) struct ModelCheck {
    /// The adapters to name to the worker first, in case it loads them on demand.
    pub adapters: Vec<String>,
    /// Cancel this once the snapshot holds the worker's new list.
    pub done: CancellationToken,
}

#[derive(Default)]
pub(crate) struct ModelChecks {
    next: Mutex<ModelCheck>,
    is_wanted: Notify,
}

impl ModelChecks {
    /// Joins the next check, and returns its `done`. If the check has no room for the adapter, the
    /// list is still read. `is_listed` says whether any worker lists the adapter.
    pub(super) fn join(&self, adapter: Option<&str>, is_listed: bool) -> CancellationToken {
        let limit = if is_listed {
            MAX_ADAPTERS
        } else {
            MAX_UNLISTED_ADAPTERS
        };
        let mut next = lock(&self.next);
        if let Some(adapter) = adapter
            && next.adapters.len() < limit
            && next.adapters.iter().all(|name| name != adapter)
        {
            next.adapters.push(adapter.to_owned());
        }
        self.is_wanted.notify_one();
        next.done.clone()
    }

    /// Waits until a check is wanted, and takes it.
    pub async fn next(&self) -> ModelCheck {
        self.is_wanted.notified().await;
        std::mem::take(&mut lock(&self.next))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_flood_of_names_makes_one_small_check_that_has_room_for_listed_adapters() {
        let checks = ModelChecks::default();
        for index in 0..1000 {
            checks.join(Some(&format!("{}", index / 2)), false);
        }
        let done = checks.join(Some("tuned"), true);
        let check = checks.next().now_or_never().unwrap();
        assert_eq!(check.adapters, ["0", "1", "2", "3", "tuned"]);
        assert!(checks.next().now_or_never().is_none());

        let later = checks.join(None, true);
        check.done.cancel();
        assert!(done.is_cancelled() && !later.is_cancelled());
    }
}
