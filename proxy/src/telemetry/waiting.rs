//! How long the oldest request of each kind has been waiting.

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
    /// One of `--max-concurrent-requests`.
    Turn,
    FirstToken,
    /// The whole of one that is not a stream.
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

/// One shard's longest waits at its last look, in milliseconds.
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

pub(crate) struct Waiter<'a>(&'a WaitingRequests, usize);

impl WaitingRequests {
    pub fn new(longest: Arc<LongestWaits>) -> Self {
        Self {
            requests: RefCell::default(),
            longest,
        }
    }

    pub fn enter(&self, awaiting: Awaiting, since: Instant) -> Waiter<'_> {
        Waiter(self, self.requests.borrow_mut().insert((awaiting, since)))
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

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.requests.borrow_mut().remove(self.1);
    }
}
