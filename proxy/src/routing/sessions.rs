//! The `sticky_least_loaded` policy keeps a session on its slot, and gives a new session the slot
//! that has the fewest sessions.
//!
//! Under any policy, the same table keeps a session in its group of workers.
//!
//! Two daemons may give a session different slots before either hears from the other. All daemons
//! rank the two choices alike, so they then agree without a further message.

use std::{
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use lru::LruCache;

use super::{
    Placement, PlacementRequest, Reason, RoutingChange, SessionUse,
    changes::ChangeQueue,
    policies::{Candidates, least_loaded},
};
use crate::{
    fleet::{Load, Slot, SlotsByHash},
    role::Role,
    util::{hash, lock},
};

/// Past this, the session that has been idle longest is forgotten.
const MAX_SESSIONS: usize = 131_072;
/// A session has one assignment for each role and model that it uses, up to this many.
const MAX_ASSIGNMENTS: usize = 8;

/// The key is the hash of the session's name.
type SessionTable = LruCache<u64, Session>;

pub(super) struct Sessions {
    table: Mutex<SessionTable>,
    idle_limit: Duration,
}

struct Session {
    last_used: Instant,
    assignments: Vec<Assignment>,
}

/// Counts as one of its slot's sessions until it is dropped.
struct Assignment {
    model: u64,
    group: u64,
    /// The slot with its role, or `None` if the session is assigned to the group as a whole.
    slot: Option<(Role, Arc<Load>)>,
    /// How many assignments for this role and model came before.
    moves: u32,
}

impl Drop for Assignment {
    fn drop(&mut self) {
        if let Some((_, load)) = &self.slot {
            load.sessions.fetch_sub(1, Relaxed);
        }
    }
}

impl Assignment {
    fn to_slot(slot: &Slot, model: u64, moves: u32) -> Self {
        slot.load.sessions.fetch_add(1, Relaxed);
        let group = slot.view.group.key.hash;
        let slot = Some((slot.worker().spec.role, slot.load.clone()));
        Self {
            model,
            group,
            slot,
            moves,
        }
    }

    fn to_group(group: u64, model: u64, moves: u32) -> Self {
        Self {
            model,
            group,
            slot: None,
            moves,
        }
    }

    fn role(&self) -> Option<Role> {
        self.slot.as_ref().map(|&(role, _)| role)
    }

    fn describe(&self, session: u64, idle: Duration) -> SessionUse {
        SessionUse {
            session,
            model: self.model,
            slot: self.slot.as_ref().map_or(self.group, |(_, load)| load.hash),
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

    fn assignment(&self, role: Option<Role>, model: u64) -> Option<&Assignment> {
        let mut assignments = self.assignments.iter();
        assignments.find(|assignment| (assignment.role(), assignment.model) == (role, model))
    }

    fn unassign(&mut self, role: Option<Role>, model: u64) {
        self.assignments
            .retain(|assignment| (assignment.role(), assignment.model) != (role, model));
        self.assignments.truncate(MAX_ASSIGNMENTS - 1);
    }

    fn assign(&mut self, assignment: Assignment) -> &Assignment {
        self.unassign(assignment.role(), assignment.model);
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
        let known = session.assignment(Some(role), model);
        let (assignment, placement) = if let Some(assignment) = known
            && let Some((_, load)) = &assignment.slot
            && let Some(slot) = candidates.iter().find(|slot| Arc::ptr_eq(&slot.load, load))
        {
            (assignment, Placement::new(slot, Reason::Session))
        } else {
            let moves = known.map_or(0, |known| known.moves.saturating_add(1));
            // The session must not count against its old slot.
            session.unassign(Some(role), model);
            let slot = candidates.in_turn().min_by_key(|slot| {
                [slot.load.sessions.load(Relaxed).into(), slot.load.work()]
                    .map(|load| slot.weigh(load))
            })?;
            let assignment = session.assign(Assignment::to_slot(slot, model, moves));
            (assignment, Placement::new(slot, Reason::NewSession))
        };
        // Peers hear of every use, or they would take the session for idle.
        let used = assignment.describe(name, Duration::ZERO);
        drop(table);
        changes.push(|| RoutingChange::SessionUsed(used));
        Some(placement)
    }

    /// The session's group, or that of its slot if it began before there were several groups.
    pub fn group_of(&self, request: &PlacementRequest<'_>) -> Option<u64> {
        let (name, model) = (request.session?, request.model_hash());
        let mut table = lock(&self.table);
        self.expire(&mut table, Instant::now());
        let assignments = table.peek(&name)?.assignments.iter();
        let for_model = assignments.filter(|assignment| assignment.model == model);
        let assignment = for_model.min_by_key(|assignment| assignment.slot.is_some())?;
        Some(assignment.group)
    }

    /// Keeps the request's session, if it has one, in this group.
    pub fn keep_in_group(&self, request: &PlacementRequest<'_>, group: u64, changes: &ChangeQueue) {
        let Some(name) = request.session else { return };
        let (mut table, now, model) = (lock(&self.table), Instant::now(), request.model_hash());
        let session = table.get_or_insert_mut(name, || Session::new(now));
        session.last_used = now;
        let known = session.assignment(None, model);
        let moves = known.map_or(0, |known| {
            known.moves.saturating_add((known.group != group).into())
        });
        let assignment = session.assign(Assignment::to_group(group, model, moves));
        let used = assignment.describe(name, Duration::ZERO);
        drop(table);
        changes.push(|| RoutingChange::SessionUsed(used));
    }

    fn expire(&self, table: &mut SessionTable, now: Instant) {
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
        let assignment = match slots.get(theirs.slot) {
            Some(slot) => Assignment::to_slot(slot, theirs.model, theirs.moves),
            None if slots.has_group(theirs.slot) => {
                Assignment::to_group(theirs.slot, theirs.model, theirs.moves)
            }
            None => return None,
        };
        let idle = Duration::from_millis(theirs.idle_ms.into());
        let (mut table, now) = (lock(&self.table), Instant::now());
        let last_used = now.checked_sub(idle).filter(|_| idle <= self.idle_limit)?;
        self.expire(&mut table, now);
        let session = match table.peek_mut(&theirs.session) {
            Some(session) if session.last_used >= last_used => session,
            _ => table.get_or_insert_mut(theirs.session, || Session::new(last_used)),
        };
        session.last_used = session.last_used.max(last_used);

        if let Some(ours) = session.assignment(assignment.role(), theirs.model) {
            let ours = ours.describe(theirs.session, now - session.last_used);
            if rank(&ours) > rank(&theirs) {
                return Some(ours);
            }
        }
        session.assign(assignment);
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
