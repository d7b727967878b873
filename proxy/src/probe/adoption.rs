//! Checks that a worker from a dead daemon's Lease is the process that the Lease described.
//!
//! vLLM does not say which role it has, but its metrics say when it started. A process that started
//! after the Lease's last renewal has taken over the address, and may have the other role.

use std::time::{Duration, UNIX_EPOCH};

use crate::fleet::Worker;

/// The start time is derived from the host's boot time, which is known only to a second.
const TOLERANCE: Duration = Duration::from_secs(2);

/// `started_at` is in milliseconds since 1970. A worker that gives none passes. One that is too new
/// stays unconfirmed, and so expires.
pub(super) fn check_age(worker: &Worker, started_at: Option<u64>) {
    let Some(renewed) = worker.adopted_renewal() else {
        return;
    };
    let renewed = renewed.duration_since(UNIX_EPOCH).unwrap_or_default();
    if started_at.is_none_or(|at| Duration::from_millis(at) <= renewed + TOLERANCE) {
        worker.confirm_age();
    }
}
