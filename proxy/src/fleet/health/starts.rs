//! Remembers the latest start of a process at each address, and tells it from the next one.
//!
//! The memory is kept by address and not with the worker, because a worker expires while it restarts.

use std::{num::NonZeroUsize, time::UNIX_EPOCH};

use lru::LruCache;
use serde::{Deserialize, Serialize};

use crate::fleet::WorkerSpec;

const MAX_ADDRESSES: NonZeroUsize = NonZeroUsize::new(32_768).unwrap();
/// Start times that are closer than this differ only by rounding.
const TOLERANCE_MS: u64 = 10;

/// One run of a worker's process. Times are in milliseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Start {
    /// vLLM does not say this if it has several API servers.
    pub at: Option<u64>,
    /// From this time on, it may have met a peer.
    pub first_used: Option<u64>,
    /// When a process last took over this address from one that had been used.
    pub port_reused_at: Option<u64>,
}

/// What one reading of a worker's metrics says about its process.
#[derive(Clone, Copy, Default)]
pub(crate) struct ProcessReading {
    pub started_at: Option<u64>,
    pub prompt_tokens: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Known {
    pub start: Start,
    prompt_tokens: u64,
    last_read: u64,
    /// Whether the port has refused a probe since the last reading.
    was_refused: bool,
}

/// The key is a worker's name, or else a [`handshake_key`].
pub(crate) struct Starts(LruCache<String, Known>);

impl Default for Starts {
    fn default() -> Self {
        // Unlike `new`, this takes no memory until the table is used.
        let mut known = LruCache::unbounded();
        known.resize(MAX_ADDRESSES);
        Self(known)
    }
}

/// MoRI-IO's peers know a worker by this address.
pub(super) fn handshake_key(spec: &WorkerSpec) -> Option<String> {
    let (role, moriio) = (spec.role, spec.moriio.as_ref()?);
    let (host, port, rank) = (&moriio.host, moriio.handshake_port, moriio.first_rank);
    Some(format!("{role} {host}:{port}@{rank}"))
}

pub(super) fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

impl Start {
    /// `None` unless both say when they began.
    fn differs_from(&self, at: Option<u64>) -> Option<bool> {
        Some(self.at?.abs_diff(at?) > TOLERANCE_MS)
    }

    /// `at` is what the next process says, and `restarted` is when we take it to have begun.
    fn followed_by(&self, at: Option<u64>, restarted: u64) -> Self {
        let reuse = self.first_used.map(|_| restarted);
        Self {
            at,
            first_used: None,
            port_reused_at: reuse.or(self.port_reused_at),
        }
    }

    /// Combines two accounts of one address, in either order.
    fn merged_with(self, other: Self) -> Self {
        let (earlier, later) = if self.at <= other.at {
            (self, other)
        } else {
            (other, self)
        };
        let earlier = match earlier.differs_from(later.at).zip(later.at) {
            Some((true, at)) => earlier.followed_by(later.at, at),
            _ => earlier,
        };
        Self {
            at: later.at,
            first_used: earlier.first_used.into_iter().chain(later.first_used).min(),
            port_reused_at: earlier.port_reused_at.max(later.port_reused_at),
        }
    }
}

impl Known {
    /// Returns whether the reading comes from another process than the last one did.
    pub fn update(&mut self, reading: ProcessReading) -> bool {
        let tokens = std::mem::replace(&mut self.prompt_tokens, reading.prompt_tokens);
        let was_refused = std::mem::take(&mut self.was_refused);
        let by_other_signs = reading.prompt_tokens < tokens || (was_refused && tokens == 0);
        let by_time = self.start.differs_from(reading.started_at);
        let has_restarted = by_time.unwrap_or(by_other_signs);
        let last_read = std::mem::replace(&mut self.last_read, now());
        if has_restarted {
            // The worker's clock may be wrong, but the restart came between our two readings.
            let at = reading.started_at.unwrap_or(u64::MAX);
            let restarted = at.max(last_read).min(self.last_read);
            self.start = self.start.followed_by(reading.started_at, restarted);
        }
        self.start.at = self.start.at.or(reading.started_at);
        has_restarted
    }
}

impl Starts {
    pub fn at(&mut self, key: String) -> &mut Known {
        self.0.get_or_insert_mut(key, Known::default)
    }

    pub fn merge(&mut self, key: String, start: Start) {
        let known = self.at(key);
        known.start = known.start.merged_with(start);
    }

    pub fn note_refusal(&mut self, spec: &WorkerSpec) {
        let name = spec.endpoint.to_string();
        for key in handshake_key(spec).into_iter().chain([name]) {
            if let Some(known) = self.0.get_mut(&key) {
                known.was_refused = true;
            }
        }
    }

    /// The address that was used least recently comes first.
    pub fn all(&self) -> Vec<(String, Known)> {
        let known = self.0.iter().rev();
        known
            .map(|(key, known)| (key.clone(), known.clone()))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start(at: u64, first_used: Option<u64>, port_reused_at: Option<u64>) -> Start {
        Start {
            at: Some(at),
            first_used,
            port_reused_at,
        }
    }

    #[test]
    fn the_start_time_decides_and_other_signs_stand_in_for_it() {
        for (times, tokens, was_refused, has_restarted) in [
            ([Some(1000), Some(1001)], [9, 0], true, false),
            ([Some(1000), Some(9000)], [0, 9], false, true),
            ([None, Some(9000)], [0, 0], false, false),
            ([None, None], [9, 0], false, true),
            ([None, None], [0, 0], true, true),
            ([None, None], [9, 9], true, false),
        ] {
            let [first, second] = [0, 1].map(|index| ProcessReading {
                started_at: times[index],
                prompt_tokens: tokens[index],
            });
            let mut known = Known::default();
            assert!(!known.update(first));
            known.was_refused = was_refused;
            assert_eq!(known.update(second), has_restarted, "{times:?} {tokens:?}");
        }
    }

    #[test]
    fn only_a_start_that_was_used_makes_its_port_a_reused_one() {
        let (unused, used) = (start(1000, None, None), start(1000, Some(2000), None));
        assert_eq!(unused.followed_by(Some(5000), 5000).port_reused_at, None);
        let second = used.followed_by(Some(5000), 5000);
        assert_eq!(
            second.followed_by(Some(7000), 7000),
            start(7000, None, Some(5000))
        );

        let seen_afresh = start(5000, None, None);
        assert_eq!(used.merged_with(seen_afresh), second);
        assert_eq!(seen_afresh.merged_with(used), second);
        assert_eq!(unused.merged_with(used), used);
    }
}
