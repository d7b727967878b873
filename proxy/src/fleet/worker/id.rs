//! Tells a worker from an earlier one at the same address.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// An id is never reused within a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WorkerId(u64);

impl WorkerId {
    pub(super) fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }

    pub fn number(self) -> u64 {
        self.0
    }
}
