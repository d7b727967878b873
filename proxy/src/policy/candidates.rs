//! Narrows a set of slots to those that one choice may take, leaving out workers that have already
//! failed the request.

use std::sync::atomic::Ordering::Relaxed;

use crate::fleet::{Slot, SlotSet, WorkerId};

#[derive(Clone, Copy)]
pub(super) struct Candidates<'a> {
    pub set: &'a SlotSet,
    avoid: &'a [WorkerId],
}

impl<'a> Candidates<'a> {
    pub fn new(set: &'a SlotSet, avoid: &'a [WorkerId]) -> Self {
        let wanted = Self { set, avoid };
        match wanted.iter().next() {
            Some(_) => wanted,
            None => Self { set, avoid: &[] },
        }
    }

    #[inline]
    pub fn includes(self, slot: &Slot) -> bool {
        self.avoid.is_empty() || !self.avoids(slot)
    }

    /// Only retries call this. Keeping it apart leaves the loops over all slots small enough to
    /// inline.
    #[cold]
    fn avoids(self, slot: &Slot) -> bool {
        self.avoid.contains(&slot.worker().id)
    }

    pub fn iter(self) -> impl Iterator<Item = &'a Slot> {
        self.set
            .slots
            .iter()
            .filter(move |slot| self.includes(slot))
    }

    /// Iterates from one slot further on at each call. All shards share the counter, so the spread
    /// is even.
    pub fn in_turn(self) -> impl Iterator<Item = &'a Slot> {
        let turn = self.set.turn.fetch_add(1, Relaxed);
        let (before, from) = self
            .set
            .slots
            .split_at(turn.checked_rem(self.set.slots.len()).unwrap_or(0));
        from.iter()
            .chain(before)
            .filter(move |slot| self.includes(slot))
    }

    pub fn count(self) -> usize {
        if self.avoid.is_empty() {
            self.set.slots.len()
        } else {
            self.iter().count()
        }
    }

    pub fn nth(self, index: usize) -> Option<&'a Slot> {
        if self.avoid.is_empty() {
            self.set.slots.get(index)
        } else {
            self.iter().nth(index)
        }
    }
}
