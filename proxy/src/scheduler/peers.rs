//! What daemons tell each other about their queues.

use std::time::Duration;

use tokio::time::Instant;

use super::order::Urgency;

/// How many of a lane's first requests peers are told of.
pub(crate) const MAX_CLAIMS: usize = 8;
/// The request waits for decode, or is held.
pub(super) const NO_SLOT: u64 = 0;
/// No slot has more of its prompt than another, so it will take the first that comes free.
pub(super) const ANY_SLOT: u64 = 1;
/// A deadline that a peer gives is taken to be at most this far off.
const FURTHEST: Duration = Duration::from_secs(86_400);

/// What a daemon tells its peers about one lane.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LaneReport {
    pub pool: u64,
    pub tenant: u64,
    pub priority: i16,
    /// How many of the sender's requests are in the lane, and how long the oldest has waited.
    pub waiting: u32,
    pub waited_micros: u32,
    pub start: u64,
    /// How far the sender's own requests have advanced the start since its last report.
    pub advance: u64,
    pub clock: u64,
    /// The length of its cold prompts.
    pub cold_tokens: u64,
    pub claims: Vec<ClaimReport>,
}

/// A waiting request's call on one place on decode, and on the slot that is to compute its prompt.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Claim {
    /// The slot's hash, [`ANY_SLOT`] or [`NO_SLOT`].
    pub slot: u64,
    pub work: u32,
    pub urgency: Urgency,
}

/// A claim as it travels. Daemons share no clock, so its deadline counts from now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ClaimReport {
    pub slot: u64,
    pub work: u32,
    pub due_in_micros: i64,
    pub is_cold: bool,
}

impl Claim {
    /// It waits for room in a cache, and calls on nothing else yet.
    pub fn is_held(self) -> bool {
        self.urgency.is_cold && self.slot == NO_SLOT
    }

    pub fn told_at(self, now: Instant) -> ClaimReport {
        let Urgency { is_cold, due } = self.urgency;
        ClaimReport {
            slot: self.slot,
            work: self.work,
            due_in_micros: (due - now).as_micros() as i64 - (now - due).as_micros() as i64,
            is_cold,
        }
    }
}

impl ClaimReport {
    pub(super) fn heard_at(self, now: Instant) -> Claim {
        let distance = Duration::from_micros(self.due_in_micros.unsigned_abs()).min(FURTHEST);
        let due = match self.due_in_micros {
            0.. => now + distance,
            _ => now.checked_sub(distance).unwrap_or(now),
        };
        Claim {
            slot: self.slot,
            work: self.work,
            urgency: Urgency {
                is_cold: self.is_cold,
                due,
            },
        }
    }
}
