//! Narrows a set of slots to those that one choice may take, leaving out workers that have already
//! failed the request.

use std::sync::atomic::Ordering::Relaxed;

use crate::fleet::{Slot, SlotSet, WorkerId};

#[derive(Clone, Copy)]
pub(crate) struct Candidates<'a> {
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

    pub fn avoids_any(self) -> bool {
        !self.avoid.is_empty()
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
        let slots = self.set.slots.iter();
        slots.filter(move |slot| self.includes(slot))
    }

    #[inline]
    pub fn is_weighted(self) -> bool {
        !self.set.weight_sums.is_empty()
    }

    /// Iterates from another slot at each call, and from each as often as its weight says. All
    /// shards share the counter, so the spread is even.
    pub fn in_turn(self) -> impl Iterator<Item = &'a Slot> {
        // Multiples of the golden ratio cover a circle more evenly than any others.
        const GOLDEN_RATIO: u32 = 0x9e37_79b9;
        let turn = self.set.turn.fetch_add(1, Relaxed);
        self.starting_at(if self.is_weighted() {
            self.index_at((turn as u32).wrapping_mul(GOLDEN_RATIO))
        } else {
            turn.checked_rem(self.set.slots.len()).unwrap_or(0)
        })
    }

    pub fn draw_by_weight(self) -> Option<&'a Slot> {
        self.starting_at(self.index_at(fastrand::u32(..))).next()
    }

    fn starting_at(self, index: usize) -> impl Iterator<Item = &'a Slot> {
        let (before, from) = self.set.slots.split_at(index);
        from.iter()
            .chain(before)
            .filter(move |slot| self.includes(slot))
    }

    /// The slot that owns a point, if the slots divide all `u32`s among them by their weights.
    fn index_at(self, point: u32) -> usize {
        let sums = &self.set.weight_sums;
        let point = sums.last().unwrap_or(&0.0) * f64::from(point) / f64::from(u32::MAX);
        sums.partition_point(|&sum| sum < point)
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
