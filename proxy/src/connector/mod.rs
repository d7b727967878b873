//! What a connector puts on each leg. Everything here is pure: slots in, text out.

mod answer;
pub(crate) mod moriio;

use std::fmt;

pub(crate) use self::answer::PrefillParams;
use crate::fleet::Slot;

/// Names one attempt: 32 lower-case hex digits, and never anything that a client chose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AttemptId(u128);

impl AttemptId {
    /// Unpredictable, since whoever knows a transfer's id can release its blocks.
    pub fn mint() -> Self {
        Self(rand::random())
    }
}

impl fmt::Display for AttemptId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

/// The two slots of one attempt.
#[derive(Clone)]
pub(crate) struct Pair {
    pub prefill: Slot,
    pub decode: Slot,
    pub id: AttemptId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    /// Decode's leg leaves after prefill has answered.
    Serial,
    Concurrent,
}
