//! Tracks how long the oldest waiting request has waited, in all and for each worker.
//!
//! A histogram learns of a wait only when it ends, so it cannot show a request that is stuck.

use std::{
    cell::RefCell,
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use slab::Slab;
use tokio::time::Instant;

use crate::util::lock;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Awaiting {
    /// A place among the `--max-concurrent-requests`, or room on a slot.
    Turn,
    FirstToken,
    /// The whole response, for a request that is not streamed.
    Answer,
}

impl Awaiting {
    pub const ALL: [Self; 3] = [Self::Turn, Self::FirstToken, Self::Answer];

    pub fn label(self) -> &'static str {
        match self {
            Self::Turn => "turn",
            Self::FirstToken => "first_token",
            Self::Answer => "answer",
        }
    }
}

/// One shard's longest waits when it last published them.
#[derive(Default)]
pub(crate) struct LongestWaits(Mutex<HashMap<Wait, Duration>>);

/// What is awaited, and for a leg the number of its worker's id.
type Wait = (Awaiting, Option<u64>);

impl LongestWaits {
    pub fn get(&self, awaiting: Awaiting, worker: Option<u64>) -> Duration {
        lock(&self.0)
            .get(&(awaiting, worker))
            .copied()
            .unwrap_or_default()
    }
}

/// One shard's waiting requests.
pub(crate) struct WaitingRequests {
    requests: RefCell<Slab<(Wait, Instant)>>,
    longest: Arc<LongestWaits>,
}

/// Counts a request as waiting until it is dropped.
pub(crate) struct WaitGuard<'a>(&'a WaitingRequests, usize);

impl WaitingRequests {
    pub fn new(longest: Arc<LongestWaits>) -> Self {
        Self {
            requests: RefCell::default(),
            longest,
        }
    }

    pub fn enter(&self, awaiting: Awaiting, since: Instant) -> WaitGuard<'_> {
        WaitGuard(
            self,
            self.requests.borrow_mut().insert(((awaiting, None), since)),
        )
    }

    /// The request waits for this worker from now on.
    pub fn enter_leg(&self, worker: u64, awaiting: Awaiting) -> WaitGuard<'_> {
        let wait = (awaiting, Some(worker));
        WaitGuard(
            self,
            self.requests.borrow_mut().insert((wait, Instant::now())),
        )
    }

    pub fn publish(&self) {
        let (mut longest, now) = (HashMap::<_, Duration>::new(), Instant::now());
        for (_, &(wait, since)) in self.requests.borrow().iter() {
            let length = longest.entry(wait).or_default();
            *length = (now - since).max(*length);
        }
        *lock(&self.longest.0) = longest;
    }
}

impl Drop for WaitGuard<'_> {
    fn drop(&mut self) {
        self.0.requests.borrow_mut().remove(self.1);
    }
}
