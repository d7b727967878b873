//! The `sticky_least_loaded` policy keeps a session on its slot, and gives a new session the slot
//! that has the fewest sessions.
//!
//! Two daemons may give a session different slots before either hears from the other. All daemons
//! rank the two choices alike, so they then agree without a further message.

use std::{
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use lru::LruCache;

use super::{
    Placement, PlacementRequest, Reason,
    candidates::Candidates,
    changes::{Change, ChangeQueue, SessionUse},
    least_loaded,
};
use crate::{
    fleet::{Load, Slot, SlotsByHash},
    hash, lock,
    role::Role,
};

/// Past this, the session that has been idle longest is forgotten.
pub(super) const MAX_SESSIONS: usize = 131_072;
/// A session has one assignment for each role and model that it uses, up to this many.
const MAX_ASSIGNMENTS: usize = 8;

/// The key is the hash of the session's name.
type Table = LruCache<u64, Session>;

pub(super) struct Sessions {
    table: Mutex<Table>,
    idle_limit: Duration,
}

struct Session {
    last_used: Instant,
    assignments: Vec<Assignment>,
}

/// Counts as one of its slot's sessions until it is dropped.
struct Assignment {
    role: Role,
    model: u64,
    load: Arc<Load>,
    /// How many assignments for this role and model came before.
    moves: u32,
}

impl Drop for Assignment {
    fn drop(&mut self) {
        self.load.sessions.fetch_sub(1, Relaxed);
    }
}

impl Assignment {
    fn describe(&self, session: u64, idle: Duration) -> SessionUse {
        SessionUse {
            session,
            model: self.model,
            slot: self.load.hash,
            moves: self.moves,
            idle_ms: idle.as_millis().try_into().unwrap_or(u32::MAX),
        }
    }
}

impl Session {
    fn new(last_used: Instant) -> Self {
        Self {
            last_used,
            assignments: Vec::new(),
        }
    }

    fn assignment(&self, role: Role, model: u64) -> Option<&Assignment> {
        let mut assignments = self.assignments.iter();
        assignments.find(|assignment| (assignment.role, assignment.model) == (role, model))
    }

    fn unassign(&mut self, role: Role, model: u64) {
        self.assignments
            .retain(|assignment| (assignment.role, assignment.model) != (role, model));
        self.assignments.truncate(MAX_ASSIGNMENTS - 1);
    }

    /// Call [`Self::unassign`] first.
    fn assign(&mut self, slot: &Slot, model: u64, moves: u32) -> &Assignment {
        slot.load.sessions.fetch_add(1, Relaxed);
        let assignment = Assignment {
            role: slot.worker().spec.role,
            model,
            load: slot.load.clone(),
            moves,
        };
        self.assignments.insert(0, assignment);
        &self.assignments[0]
    }
}

/// Of two choices for one session, the one with the higher rank stands. A session moves only when
/// its slot cannot serve it, so a later move wins. The hash breaks a tie without favouring a slot.
fn rank(choice: &SessionUse) -> (u32, u64) {
    (choice.moves, hash::join(choice.session, choice.slot))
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
        changes: &ChangeQueue,
    ) -> Option<Placement> {
        let Some(name) = request.session else {
            return least_loaded::choose(candidates);
        };
        let (mut table, now) = (lock(&self.table), Instant::now());
        self.expire(&mut table, now);
        let session = table.get_or_insert_mut(name, || Session::new(now));
        session.last_used = now;

        let model = request.model_hash();
        let known = session.assignment(role, model);
        let (assignment, placement) = if let Some(assignment) = known
            && let Some(slot) = candidates
                .iter()
                .find(|slot| Arc::ptr_eq(&slot.load, &assignment.load))
        {
            (assignment, Placement::new(slot, Reason::Session))
        } else {
            let moves = known.map_or(0, |known| known.moves.saturating_add(1));
            session.unassign(role, model);
            let slot = candidates
                .in_turn()
                .min_by_key(|slot| (slot.load.sessions.load(Relaxed), slot.load.work()))?;
            let placement = Placement::new(slot, Reason::NewSession);
            (session.assign(slot, model, moves), placement)
        };
        // Peers hear of every use, or they would take the session for idle.
        let used = assignment.describe(name, Duration::ZERO);
        drop(table);
        changes.push(|| Change::SessionUsed(used));
        Some(placement)
    }

    fn expire(&self, table: &mut Table, now: Instant) {
        while table.len() > MAX_SESSIONS
            || table
                .peek_lru()
                .is_some_and(|(_, oldest)| now - oldest.last_used > self.idle_limit)
        {
            table.pop_lru();
        }
    }

    /// Adopts another process's choice, unless ours outranks it. In that case ours is returned.
    pub fn merge(&self, theirs: SessionUse, slots: &SlotsByHash) -> Option<SessionUse> {
        let slot = slots.get(theirs.slot)?;
        let idle = Duration::from_millis(theirs.idle_ms.into());
        let (mut table, now) = (lock(&self.table), Instant::now());
        let last_used = now.checked_sub(idle).filter(|_| idle <= self.idle_limit)?;
        self.expire(&mut table, now);
        let session = match table.peek_mut(&theirs.session) {
            Some(session) if session.last_used >= last_used => session,
            _ => table.get_or_insert_mut(theirs.session, || Session::new(last_used)),
        };
        session.last_used = session.last_used.max(last_used);

        let role = slot.worker().spec.role;
        if let Some(ours) = session.assignment(role, theirs.model) {
            let ours = ours.describe(theirs.session, now - session.last_used);
            if rank(&ours) > rank(&theirs) {
                return Some(ours);
            }
        }
        session.unassign(role, theirs.model);
        session.assign(slot, theirs.model, theirs.moves);
        None
    }

    /// The assignments of the `count` sessions that were used last, with the latest at the end.
    pub fn latest(&self, count: usize) -> Vec<SessionUse> {
        let (table, now) = (lock(&self.table), Instant::now());
        let uses = table.iter().take(count).flat_map(|(&name, session)| {
            let assignments = session.assignments.iter();
            assignments.map(move |assignment| assignment.describe(name, now - session.last_used))
        });
        let mut uses: Vec<_> = uses.collect();
        drop(table);
        uses.reverse();
        uses
    }

    pub fn finish(&self, session: u64) {
        lock(&self.table).pop(&session);
    }
}
