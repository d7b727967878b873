//! A map from a block's hash to its place in a prompt, in about a fifth of a hash map's memory.
//!
//! Most blocks follow the one that was stored before them. So they are kept in pages, where a block's
//! parent and depth follow from its position.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use slab::Slab;

use super::{message::BlockHash, reserve_an_eighth};
use crate::fleet::Tier;

const PAGE_BLOCKS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Block {
    pub parent: Option<BlockHash>,
    /// The number of blocks up to and including this one.
    pub depth: u32,
    pub copies: Copies,
}

/// An engine can store one hash several times on its GPU, and then removes it as often. So five bits count
/// those copies, and each other tier has one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Copies(u8);

impl Copies {
    pub const NONE: Self = Self(0);
    pub const ON_GPU: Self = Self(1);

    fn mask(tier: Tier) -> u8 {
        match tier {
            Tier::Gpu => 0x1f,
            Tier::Host => 0x20,
            Tier::External => 0x40,
            Tier::Disk => 0x80,
        }
    }

    pub fn with_one_more(self, tier: Tier) -> Self {
        let mask = Self::mask(tier);
        Self(self.0 + (u8::from(self.0 & mask != mask) << mask.trailing_zeros()))
    }

    pub fn with_one_less(self, tier: Tier) -> Self {
        let mask = Self::mask(tier);
        Self(self.0 - (u8::from(self.0 & mask != 0) << mask.trailing_zeros()))
    }

    pub fn without_gpu(self) -> Self {
        Self(self.0 & !Self::mask(Tier::Gpu))
    }

    /// The fastest one that has a copy.
    pub fn tier(self) -> Option<Tier> {
        let has_copy = |&tier: &Tier| self.0 & Self::mask(tier) != 0;
        Tier::ALL.into_iter().find(has_copy)
    }
}

struct Page {
    /// These two are its first block's.
    parent: Option<BlockHash>,
    depth: u32,
    /// A block that is gone keeps its hash here, because that is the next one's parent.
    hashes: [BlockHash; PAGE_BLOCKS],
    copies: [Copies; PAGE_BLOCKS],
}

#[derive(Default)]
pub(super) struct BlockTable {
    pages: Slab<Page>,
    /// The position of each block that has a copy, counted over all pages.
    positions: HashTable<u32>,
    hasher: RandomState,
}

fn page_and_offset(position: u32) -> (usize, usize) {
    let position = position as usize;
    (position / PAGE_BLOCKS, position % PAGE_BLOCKS)
}

fn hash_at(pages: &Slab<Page>, position: u32) -> BlockHash {
    let (page, offset) = page_and_offset(position);
    pages[page].hashes[offset]
}

impl BlockTable {
    pub fn bytes(&self) -> usize {
        self.pages.capacity() * size_of::<Page>() + self.positions.allocation_size()
    }

    fn find(&self, hash: BlockHash) -> Option<(usize, usize)> {
        let is_it = |&position: &u32| hash_at(&self.pages, position) == hash;
        let position = self.positions.find(self.hasher.hash_one(hash), is_it)?;
        Some(page_and_offset(*position))
    }

    pub fn get(&self, hash: BlockHash) -> Option<Block> {
        let (page, offset) = self.find(hash)?;
        let page = &self.pages[page];
        Some(Block {
            parent: page.hashes[..offset].last().copied().or(page.parent),
            depth: page.depth + offset as u32,
            copies: page.copies[offset],
        })
    }

    /// The block must have a copy. It replaces any with the same hash.
    pub fn insert(&mut self, hash: BlockHash, block: Block) {
        self.set_copies(hash, Copies::NONE);
        let (page, offset) = self.room_after_parent(hash, block).unwrap_or_else(|| {
            reserve_an_eighth(&mut self.pages);
            let page = self.pages.insert(Page {
                parent: block.parent,
                depth: block.depth,
                hashes: [hash; PAGE_BLOCKS],
                copies: [Copies::NONE; PAGE_BLOCKS],
            });
            (page, 0)
        });
        self.pages[page].hashes[offset] = hash;
        self.pages[page].copies[offset] = block.copies;

        let rehash = |&position: &u32| self.hasher.hash_one(hash_at(&self.pages, position));
        let position = (page * PAGE_BLOCKS + offset) as u32;
        self.positions
            .insert_unique(self.hasher.hash_one(hash), position, rehash);
    }

    fn room_after_parent(&self, hash: BlockHash, block: Block) -> Option<(usize, usize)> {
        let (index, parent) = self.find(block.parent?)?;
        let (page, offset) = (&self.pages[index], parent + 1);
        let is_free = *page.hashes.get(offset)? == hash || are_gone(&page.copies[offset..]);
        let has_its_depth = page.depth.checked_add(offset as u32) == Some(block.depth);
        (is_free && has_its_depth).then_some((index, offset))
    }

    /// A block is removed with its last copy.
    pub fn set_copies(&mut self, hash: BlockHash, copies: Copies) {
        let is_it = |&position: &u32| hash_at(&self.pages, position) == hash;
        let Ok(entry) = self.positions.find_entry(self.hasher.hash_one(hash), is_it) else {
            return;
        };
        let (page, offset) = page_and_offset(*entry.get());
        self.pages[page].copies[offset] = copies;
        if copies == Copies::NONE {
            entry.remove();
            if self.positions.is_empty() {
                *self = Self::default();
            } else if are_gone(&self.pages[page].copies) {
                self.pages.remove(page);
            }
        }
    }
}

fn are_gone(blocks: &[Copies]) -> bool {
    blocks.iter().all(|&copies| copies == Copies::NONE)
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn it_holds_what_a_hash_map_would() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut table, mut expected) = (BlockTable::default(), HashMap::new());
        let hash = |number: u32| BlockHash::of(&number.to_le_bytes());
        for _ in 0..20_000 {
            let number = rng.u32(1..60);
            if rng.u8(..4) == 0 {
                table.set_copies(hash(number), Copies::NONE);
                expected.remove(&number);
            } else {
                // Most continue one chain, so that pages fill.
                let mut mostly = |usual| {
                    if rng.u8(..20) > 0 {
                        usual
                    } else {
                        rng.u32(..60)
                    }
                };
                let block = Block {
                    parent: Some(hash(mostly(number - 1))),
                    depth: mostly(number),
                    copies: Copies(rng.u8(1..)),
                };
                table.insert(hash(number), block);
                expected.insert(number, block);
            }
            let number = rng.u32(1..60);
            assert_eq!(table.get(hash(number)), expected.get(&number).copied());
        }
    }
}
