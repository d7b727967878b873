//! The `sticky_least_loaded` policy keeps a session on its slot, and gives a new session the slot
//! that has the fewest sessions.

use std::{
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use lru::LruCache;

use super::{Placement, PlacementRequest, Reason, candidates::Candidates, least_loaded};
use crate::{fleet::Load, hash, lock, role::Role};

/// Past this, the session that has been idle longest is forgotten.
const MAX_SESSIONS: usize = 131_072;
/// A session has one assignment for each role and model that it uses, up to this many.
const MAX_ASSIGNMENTS: usize = 8;

pub(super) struct Sessions {
    /// The key is the hash of the session's name.
    table: Mutex<LruCache<u64, Session>>,
    idle_limit: Duration,
}

struct Session {
    last_used: Instant,
    assignments: Vec<Assignment>,
}

/// Counts as one of its slot's sessions until it is dropped.
struct Assignment {
    role_and_model: (Role, u64),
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
        request: &PlacementRequest<'_>,
        role: Role,
    ) -> Option<Placement> {
        let Some(name) = request.session else {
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
            assignments: Vec::new(),
        });
        session.last_used = now;

        let role_and_model = (role, request.model_hash());
        if let Some(assignment) = session
            .assignments
            .iter()
            .find(|assignment| assignment.role_and_model == role_and_model)
            && let Some(slot) = candidates
                .iter()
                .find(|slot| Arc::ptr_eq(&slot.load, &assignment.load))
        {
            return Some(Placement::new(slot, Reason::Session));
        }
        session
            .assignments
            .retain(|assignment| assignment.role_and_model != role_and_model);
        session.assignments.truncate(MAX_ASSIGNMENTS - 1);
        let slot = candidates
            .in_turn()
            .min_by_key(|slot| (slot.load.sessions.load(Relaxed), slot.load.work()))?;
        slot.load.sessions.fetch_add(1, Relaxed);
        session.assignments.insert(
            0,
            Assignment {
                role_and_model,
                load: slot.load.clone(),
            },
        );
        Some(Placement::new(slot, Reason::NewSession))
    }

    pub fn finish(&self, name: &str) {
        lock(&self.table).pop(&hash::of(name.as_bytes()));
    }
}
