//! What is known of a slot's prefix cache as a whole. `policy::prefix_index` has its contents.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

#[repr(C)]
pub(crate) struct PrefixCache {
    id: AtomicU32,
    /// In tokens.
    capacity: AtomicU32,
    /// Tokens that have entered it. A prefix is gone once a whole capacity has come after it.
    clock: AtomicU64,
}

fn fresh_id() -> u32 {
    static ISSUED: AtomicU32 = AtomicU32::new(0);
    ISSUED.fetch_add(1, Relaxed) % ((1 << PrefixCache::ID_BITS) - 1) + 1
}

impl PrefixCache {
    pub const ID_BITS: u32 = 20;

    pub(super) fn new() -> Self {
        Self {
            id: fresh_id().into(),
            capacity: u32::MAX.into(),
            clock: 0.into(),
        }
    }

    /// Names its present contents. Never 0.
    #[inline]
    pub fn id(&self) -> u32 {
        self.id.load(Relaxed)
    }

    /// Whatever the index says that it holds, it no longer does.
    pub fn forget(&self) {
        self.id.store(fresh_id(), Relaxed);
    }

    pub fn capacity(&self) -> u64 {
        self.capacity.load(Relaxed).into()
    }

    pub(super) fn set_capacity(&self, tokens: Option<u32>) {
        self.capacity.store(tokens.unwrap_or(u32::MAX), Relaxed);
    }

    pub fn clock(&self) -> u64 {
        self.clock.load(Relaxed)
    }

    /// Returns the clock after these tokens.
    pub fn admit(&self, tokens: u64) -> u64 {
        self.clock.fetch_add(tokens, Relaxed) + tokens
    }

    /// Undoes [`Self::admit`]. What was recorded since counts as gone until the clock is back there.
    pub fn retract(&self, tokens: u64) {
        self.clock.fetch_sub(tokens, Relaxed);
    }
}
