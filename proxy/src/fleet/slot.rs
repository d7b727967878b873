//! Slots, and the sets of them that a policy chooses from.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU32, AtomicUsize},
};

use super::{Cost, Load, Member, Reservation, Worker};

/// One DP rank of one worker.
#[derive(Clone)]
pub(crate) struct Slot {
    pub member: Arc<Member>,
    pub rank: u16,
    /// The worker has it too. Here it is one step away for a choice that reads a thousand.
    pub load: Arc<Load>,
}

impl Slot {
    pub fn new(member: &Arc<Member>, rank: u16) -> Self {
        Self {
            member: member.clone(),
            rank,
            load: member.worker.loads[usize::from(rank)].clone(),
        }
    }

    pub fn worker(&self) -> &Arc<Worker> {
        &self.member.worker
    }

    pub fn engine(&self) -> Option<&str> {
        self.member
            .info
            .engines
            .get(usize::from(self.rank))?
            .as_deref()
    }

    pub fn reserve(&self, cost: Cost) -> Reservation {
        Reservation::new(self.worker().clone(), self.rank, cost)
    }
}

/// Slots to choose among, with neighbours on different workers where possible.
pub(crate) struct SlotSet {
    pub slots: Vec<Slot>,
    /// Choices made so far, by all shards. The next snapshot goes on with the same count.
    pub turn: Arc<AtomicUsize>,
    /// A moving average that `cache_aware` keeps.
    pub busy_share: Arc<AtomicU32>,
    /// Points on the hash ring and the slots that own them, once a policy has needed that.
    pub ring: OnceLock<Box<[(u32, u32)]>>,
}

impl SlotSet {
    pub(super) fn of<'a>(
        members: impl Iterator<Item = &'a Arc<Member>>,
        previous: Option<&Self>,
    ) -> Self {
        let mut slots = Vec::new();
        for member in members {
            let ranks = (0..member.worker.spec.dp_size).map(|rank| Slot::new(member, rank));
            slots.extend(ranks.filter(|slot| !member.needs_engines || slot.engine().is_some()));
        }
        slots.sort_by_key(|slot| slot.rank);
        Self {
            slots,
            turn: previous.map(|set| set.turn.clone()).unwrap_or_default(),
            busy_share: previous
                .map(|set| set.busy_share.clone())
                .unwrap_or_default(),
            ring: OnceLock::new(),
        }
    }
}
