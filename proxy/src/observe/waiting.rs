//! Tracks how long the oldest waiting request has waited, in all and for each worker.
//!
//! A histogram learns of a wait only when it ends, so it cannot show a request that is stuck.

use std::{
    cell::RefCell,
    collections::HashMap,
    rc::Rc,
    sync::{Arc, Mutex},
    time::Duration,
};

use slab::Slab;
use tokio::time::Instant;

use crate::util::lock;

/// A stream counts as waiting once its worker has been silent for this long, so that one which flows
/// costs nothing here.
pub(crate) const LONG_SILENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Awaiting {
    /// A place among the `--max-concurrent-requests`, or room on a slot.
    Turn,
    FirstToken,
    /// The whole response, for a request that is not streamed.
    Answer,
    /// More of an answer that has begun. It is known only by worker.
    NextToken,
}

impl Awaiting {
    /// Those that are known for whole requests.
    pub const ALL: [Self; 3] = [Self::Turn, Self::FirstToken, Self::Answer];

    pub fn label(self) -> &'static str {
        match self {
            Self::Turn => "turn",
            Self::FirstToken => "first_token",
            Self::Answer => "answer",
            Self::NextToken => "next_token",
        }
    }
}

/// One shard's longest waits when it last published them.
pub(super) type LongestWaits = Arc<Mutex<HashMap<Wait, Duration>>>;

/// What is awaited, and for a leg the number of its worker's id.
type Wait = (Awaiting, Option<u64>);

type Waits = RefCell<Slab<(Wait, Instant)>>;

/// One shard's waiting requests.
pub(crate) struct WaitingRequests {
    requests: Rc<Waits>,
    longest: LongestWaits,
}

/// Counts a request as waiting until it is dropped.
pub(crate) struct WaitGuard<'a>(&'a WaitingRequests, usize);

/// The same for a silent stream, which outlives any borrow.
pub(crate) struct SilenceGuard(Rc<Waits>, usize);

impl WaitingRequests {
    pub(super) fn new(longest: LongestWaits) -> Self {
        Self {
            requests: Rc::default(),
            longest,
        }
    }

    pub fn enter(&self, awaiting: Awaiting, since: Instant) -> WaitGuard<'_> {
        self.insert((awaiting, None), since)
    }

    /// The request waits for this worker from now on.
    pub fn enter_leg(&self, worker: u64, awaiting: Awaiting) -> WaitGuard<'_> {
        self.insert((awaiting, Some(worker)), Instant::now())
    }

    pub fn enter_silence(&self, worker: u64, since: Instant) -> SilenceGuard {
        let wait = (Awaiting::NextToken, Some(worker));
        let key = self.requests.borrow_mut().insert((wait, since));
        SilenceGuard(self.requests.clone(), key)
    }

    fn insert(&self, wait: Wait, since: Instant) -> WaitGuard<'_> {
        WaitGuard(self, self.requests.borrow_mut().insert((wait, since)))
    }

    pub fn publish(&self) {
        let (mut longest, now) = (HashMap::<_, Duration>::new(), Instant::now());
        for (_, &(wait, since)) in self.requests.borrow().iter() {
            let length = longest.entry(wait).or_default();
            *length = (now - since).max(*length);
        }
        *lock(&self.longest) = longest;
    }
}

impl Drop for SilenceGuard {
    fn drop(&mut self) {
        self.0.borrow_mut().remove(self.1);
    }
}

impl Drop for WaitGuard<'_> {
    fn drop(&mut self) {
        self.0.requests.borrow_mut().remove(self.1);
    }
}
