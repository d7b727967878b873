//! A session stays on its slot, and a new one takes the slot with the fewest sessions.

use std::{
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use lru::LruCache;

use super::{Candidates, Placement, PlacementRequest, Reason, least_loaded};
use crate::{fleet::Load, hash, lock, role::Role};

/// Past this, the session that has been idle longest is forgotten.
const MAX_SESSIONS: usize = 131_072;
/// A session has a seat for each role and model that it uses.
const MAX_SEATS: usize = 8;

pub(super) struct Sessions {
    /// By the hash of their names.
    table: Mutex<LruCache<u64, Session>>,
    idle_limit: Duration,
}

struct Session {
    last_used: Instant,
    seats: Vec<Assignment>,
}

/// Counts among its slot's sessions until dropped.
struct Assignment {
    purpose: (Role, u64),
    load: Arc<Load>,
}

impl Drop for Assignment {
    fn drop(&mut self) {
        self.load.sessions.fetch_sub(1, Relaxed);
    }
}

impl Sessions {
    pub fn new(idle_limit: Duration) -> Self {
        Self {
            table: Mutex::new(LruCache::unbounded()),
            idle_limit,
        }
    }

    pub fn choose(
        &self,
        candidates: Candidates<'_>,
        ask: &PlacementRequest<'_>,
        role: Role,
    ) -> Option<Placement> {
        let Some(name) = ask.session else {
            return least_loaded::choose(candidates);
        };
        let (mut table, now) = (lock(&self.table), Instant::now());
        while table.len() > MAX_SESSIONS
            || table
                .peek_lru()
                .is_some_and(|(_, oldest)| now - oldest.last_used > self.idle_limit)
        {
            table.pop_lru();
        }
        let session = table.get_or_insert_mut(name, || Session {
            last_used: now,
            seats: Vec::new(),
        });
        session.last_used = now;

        let purpose = (role, ask.model_hash());
        if let Some(seat) = session.seats.iter().find(|seat| seat.purpose == purpose)
            && let Some(slot) = candidates
                .iter()
                .find(|slot| Arc::ptr_eq(&slot.load, &seat.load))
        {
            return Some(Placement::new(slot, Reason::Session));
        }
        session.seats.retain(|seat| seat.purpose != purpose);
        session.seats.truncate(MAX_SEATS - 1);
        let slot = candidates
            .in_turn()
            .min_by_key(|slot| (slot.load.sessions.load(Relaxed), slot.load.work()))?;
        slot.load.sessions.fetch_add(1, Relaxed);
        session.seats.insert(
            0,
            Assignment {
                purpose,
                load: slot.load.clone(),
            },
        );
        Some(Placement::new(slot, Reason::NewSession))
    }

    pub fn finish(&self, name: &str) {
        lock(&self.table).pop(&hash::of(name.as_bytes()));
    }
}
