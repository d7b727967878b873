//! Keeps the tie of each prefix to a block, and finds it by either.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use slab::Slab;

use super::{message::BlockHash, reserve_an_eighth};
use crate::fleet::HeldPrefix;

/// Enough for all prefixes of one prompt.
const MAX_PER_BLOCK: usize = 256;
/// What a prefix takes in the table that the policies read, which grows as ours do.
const REPORTED_BYTES: usize = size_of::<(u64, HeldPrefix)>() + 1;

#[derive(Clone, Copy)]
pub(super) struct Tie {
    pub prefix: u64,
    pub block: BlockHash,
    /// How many blocks a prompt finds cached if this is its longest known prefix.
    pub depth: u32,
    /// At this depth the tie adds nothing to the next shorter prefix, and is dropped.
    pub floor: u32,
    pub basis: Basis,
}

/// Where a tie's depth comes from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Basis {
    /// The prefix's share of the prompt that had the tag with this hash.
    Share([u8; 2]),
    /// Two prompts were seen to part there.
    Boundary,
    /// The rest was evicted.
    Remainder,
}

#[derive(Default)]
pub(super) struct Ties {
    all: Slab<Tie>,
    by_prefix: HashTable<u32>,
    by_block: HashTable<u32>,
    hasher: RandomState,
}

impl Ties {
    pub fn bytes(&self) -> usize {
        self.all.capacity() * size_of::<Tie>()
            + self.by_prefix.allocation_size()
            + self.by_block.allocation_size()
            + self.by_prefix.num_buckets().saturating_sub(1) * REPORTED_BYTES
    }

    pub fn prefixes(&self) -> impl Iterator<Item = u64> {
        self.all.iter().map(|(_, tie)| tie.prefix)
    }

    pub fn get(&self, prefix: u64) -> Option<&Tie> {
        let candidates = self.by_prefix.iter_hash(self.hasher.hash_one(prefix));
        candidates
            .map(|&index| &self.all[index as usize])
            .find(|tie| tie.prefix == prefix)
    }

    pub fn tied_to(&self, block: BlockHash) -> impl Iterator<Item = u64> {
        let candidates = self.by_block.iter_hash(self.hasher.hash_one(block));
        let ties = candidates.map(|&index| &self.all[index as usize]);
        ties.filter_map(move |tie| (tie.block == block).then_some(tie.prefix))
    }

    /// It replaces the prefix's earlier tie.
    pub fn insert(&mut self, tie: Tie) {
        self.remove(tie.prefix);
        if self.tied_to(tie.block).count() >= MAX_PER_BLOCK {
            return;
        }
        reserve_an_eighth(&mut self.all);
        let index = self.all.insert(tie) as u32;
        let of_prefix = |&index: &u32| self.hasher.hash_one(self.all[index as usize].prefix);
        let of_block = |&index: &u32| self.hasher.hash_one(self.all[index as usize].block);
        self.by_prefix
            .insert_unique(of_prefix(&index), index, of_prefix);
        self.by_block
            .insert_unique(of_block(&index), index, of_block);
    }

    pub fn remove(&mut self, prefix: u64) -> Option<Tie> {
        let is_it = |&index: &u32| self.all[index as usize].prefix == prefix;
        let entry = self
            .by_prefix
            .find_entry(self.hasher.hash_one(prefix), is_it);
        let (index, _) = entry.ok()?.remove();
        let tie = self.all.remove(index as usize);
        let of_block = self.hasher.hash_one(tie.block);
        if let Ok(entry) = self.by_block.find_entry(of_block, |&other| other == index) {
            entry.remove();
        }
        if self.all.is_empty() {
            *self = Self::default();
        }
        Some(tie)
    }
}
