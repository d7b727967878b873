//! The result of a policy's choice: a slot, and the reason for it.

use super::prefix_index::{Cached, RecordedPrompt};
use crate::fleet::Slot;

/// Why a slot was chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    Turn,
    Random,
    LeastWork,
    BetterOfTwo,
    Hash,
    /// The slot that the hash names has too much to do.
    HashOverflow,
    Session,
    NewSession,
    CachedPrefix,
    NewPrefix,
    /// Waiting for the slot that has the prefix would take longer than computing it again.
    Spill,
    Imbalance,
    /// The policy's choice was full.
    Backlog,
    /// The slot has KV that another is to fetch.
    Source,
    /// The slot fetches a prefix from another.
    Fetch,
    /// The worker stores the response that the request is about.
    StoredState,
    /// The gateway in front of a sidecar chose the worker.
    Gateway,
}

impl Reason {
    pub fn label(self) -> &'static str {
        match self {
            Self::Turn => "turn",
            Self::Random => "random",
            Self::LeastWork => "least_work",
            Self::BetterOfTwo => "better_of_two",
            Self::Hash => "hash",
            Self::HashOverflow => "hash_overflow",
            Self::Session => "session",
            Self::NewSession => "new_session",
            Self::CachedPrefix => "cached_prefix",
            Self::NewPrefix => "new_prefix",
            Self::Spill => "spill",
            Self::Imbalance => "imbalance",
            Self::Backlog => "backlog",
            Self::Source => "source",
            Self::Fetch => "fetch",
            Self::StoredState => "stored_state",
            Self::Gateway => "gateway",
        }
    }
}

#[derive(Clone)]
pub(crate) struct Placement {
    pub slot: Slot,
    pub reason: Reason,
    /// Prompt tokens that the slot is expected to have already.
    pub cached: u64,
    /// The cache hits that the engine should report. Unlike `cached`, this is in the engine's own
    /// tokens where its events are followed.
    pub predicted_hits: u64,
    /// What `cache_aware` added to its index, for `Router::retract` to undo.
    pub(super) recorded: Option<RecordedPrompt>,
}

impl Placement {
    pub fn new(slot: &Slot, reason: Reason) -> Self {
        Self {
            slot: slot.clone(),
            reason,
            cached: 0,
            predicted_hits: 0,
            recorded: None,
        }
    }

    pub(super) fn with_cached(mut self, cached: Cached) -> Self {
        (self.cached, self.predicted_hits) = (cached.worth, cached.predicted);
        self
    }

    /// The slot has computed the prompt, so a long stream need not keep the means to retract it.
    pub fn confirm(&mut self) {
        self.recorded = None;
    }
}
