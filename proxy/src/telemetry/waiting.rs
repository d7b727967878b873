//! Tracks how long the oldest waiting request has waited.
//!
//! A histogram learns of a wait only when it ends, so it cannot show a request that is stuck.

use std::{
    cell::RefCell,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use slab::Slab;
use tokio::time::Instant;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Awaiting {
    /// A place among the `--max-concurrent-requests`.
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

/// One shard's longest waits when it last published them, in milliseconds.
#[derive(Default)]
pub(crate) struct LongestWaits([AtomicU64; 3]);

impl LongestWaits {
    pub fn get(&self, awaiting: Awaiting) -> Duration {
        Duration::from_millis(self.0[awaiting as usize].load(Relaxed))
    }
}

/// One shard's waiting requests.
pub(crate) struct WaitingRequests {
    requests: RefCell<Slab<(Awaiting, Instant)>>,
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
        WaitGuard(self, self.requests.borrow_mut().insert((awaiting, since)))
    }

    pub fn publish(&self) {
        let requests = self.requests.borrow();
        for kind in Awaiting::ALL {
            let oldest = requests
                .iter()
                .filter(|(_, (awaiting, _))| *awaiting == kind)
                .map(|(_, &(_, since))| since)
                .min();
            self.longest.0[kind as usize].store(
                oldest.map_or(0, |since| since.elapsed().as_millis() as u64),
                Relaxed,
            );
        }
    }
}

impl Drop for WaitGuard<'_> {
    fn drop(&mut self) {
        self.0.requests.borrow_mut().remove(self.1);
    }
}
