//! Keeps idle connections to each worker, so that most legs need no TCP handshake.

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::connection::HttpConnection;
use crate::fleet::WorkerId;

/// Workers close a connection that has been idle for 5 s. Staying a second under that keeps a leg
/// from being sent just as the worker closes.
pub(super) const MAX_IDLE: Duration = Duration::from_secs(4);
/// An idle connection costs a descriptor here, and one on the worker.
const MAX_IDLE_PER_WORKER: usize = 256;

/// Each list runs from the longest idle to the latest.
#[derive(Default)]
pub(super) struct IdleConnections(RefCell<HashMap<WorkerId, Vec<Idle>>>);

struct Idle {
    http: Box<HttpConnection>,
    since: Instant,
}

impl IdleConnections {
    pub fn take(&self, worker: WorkerId) -> Option<Box<HttpConnection>> {
        let mut pool = self.0.borrow_mut();
        let idle = pool.get_mut(&worker)?;
        while let Some(Idle { mut http, since }) = idle.pop() {
            if since.elapsed() < MAX_IDLE && http.is_idle() {
                return Some(http);
            }
        }
        None
    }

    pub fn has_any(&self, worker: WorkerId) -> bool {
        let pool = self.0.borrow();
        pool.get(&worker).is_some_and(|idle| !idle.is_empty())
    }

    /// Takes a connection whose answer was read to its end.
    pub fn put(&self, mut http: Box<HttpConnection>) {
        if !http.is_idle() {
            return;
        }
        let mut pool = self.0.borrow_mut();
        let idle = pool.entry(http.worker.id).or_default();
        if idle.len() < MAX_IDLE_PER_WORKER {
            let since = Instant::now();
            idle.push(Idle { http, since });
        }
    }

    pub fn close_expired(&self) {
        self.0.borrow_mut().retain(|_, idle| {
            idle.retain(|idle| idle.since.elapsed() < MAX_IDLE);
            !idle.is_empty()
        });
    }
}
