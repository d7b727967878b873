//! Mirrors the blocks in one rank's cache, and ties our prefixes to them.
//!
//! The engine hashes blocks of tokens, and we hash bytes. A tag says which prefixes a chain of blocks
//! stands for. Its last prefix is tied to the chain's end, and the others to their share of the chain.
//! Where two prompts part, the blocks that they have in common show the true boundary. When a block is
//! evicted its ties move to its parent, so a tie always says how much is still cached.

use super::{
    block_table::{Block, BlockTable, Copies},
    message::{BlockHash, Event},
    ties::{Basis, Tie, Ties},
};
use crate::{
    fleet::{HeldPrefix, Tier},
    routing::{Tag, prefix_index::Prefix},
    util::hash,
};

/// What an unseen parent takes at worst.
const BYTES_PER_PARENT: usize = 32;

/// Every block is looked up as it comes and goes, and the standard hasher would double that cost.
type HashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;

/// A prefix's new state. `None` means that the rank no longer has it.
pub(super) type BlockChange = (u64, Option<HeldPrefix>);

#[derive(Default)]
pub(crate) struct Blocks {
    blocks: BlockTable,
    ties: Ties,
    /// The parents that we never saw stored, and how many known blocks follow each. Such a parent
    /// may never be reported as removed, so it goes with the last of those.
    unseen_parents: HashMap<BlockHash, u32>,
    block_size: u32,
    /// The one group of a hybrid model's layers that is followed.
    group: Option<u32>,
    /// Whether any event has had a tag. Releases before 0.30 repeat none.
    pub has_seen_tags: bool,
    changes: Vec<BlockChange>,
    /// The prefixes whose blocks were just evicted, and the parent of the last such block. A prompt is
    /// evicted block by block from its end, so its ties are moved once, when that stops.
    untied: (Vec<u64>, Option<BlockHash>),
}

/// The blocks of one prompt, after an event has added some.
#[derive(Clone, Copy)]
struct Chain {
    /// The block that the event's first one follows.
    parent: Option<BlockHash>,
    /// How many blocks the rank had before.
    common: u32,
    last: BlockHash,
    length: u32,
}

impl Blocks {
    pub fn bytes(&self) -> usize {
        self.blocks.bytes() + self.ties.bytes() + self.unseen_parents.len() * BYTES_PER_PARENT
    }

    pub fn apply(&mut self, event: &Event<'_>) {
        if event.kind == "BlockStored" && event.tier() == Tier::Gpu && event.keeps_every_block() {
            self.group = self.group.or(event.group_idx);
        }
        let is_followed = event.group_idx.is_none() || event.group_idx == self.group;
        if event.kind != "BlockRemoved" {
            self.move_ties();
        }
        match (event.kind, event.tier()) {
            ("AllBlocksCleared", _) => self.clear(),
            _ if !is_followed || !event.keeps_every_block() => {}
            ("BlockStored", Tier::Gpu) => self.store(event),
            ("BlockStored", tier) => {
                for &hash in &event.block_hashes {
                    self.add_copy(hash, tier);
                }
            }
            ("BlockRemoved", tier) => {
                for &hash in &event.block_hashes {
                    self.remove_copy(hash, tier);
                }
            }
            _ => {}
        }
    }

    /// The changes since the last call.
    pub fn take_changes(&mut self) -> Vec<BlockChange> {
        self.move_ties();
        std::mem::take(&mut self.changes)
    }

    fn clear(&mut self) {
        self.changes
            .extend(self.ties.prefixes().map(|prefix| (prefix, None)));
        (self.blocks, self.ties, self.unseen_parents) = Default::default();
    }

    fn store(&mut self, event: &Event<'_>) {
        let Some(&last) = event.block_hashes.last() else {
            return;
        };
        // A hybrid model also announces a prompt's partial last block.
        if event.block_size < self.block_size {
            return;
        }
        self.block_size = event.block_size.max(1);
        let tag = event.session_id.and_then(Tag::parse);
        let parent = event.parent_block_hash;
        let mut length = parent.map_or(0, |parent| self.depth_of(parent, event, tag.as_ref()));
        let (mut common, mut previous) = (length, parent);
        for &hash in &event.block_hashes {
            length = length.saturating_add(1);
            let parent = previous.replace(hash);
            let known = self.blocks.get(hash).map(|known| known.copies);
            let copies = known.unwrap_or(Copies::ON_GPU);
            self.blocks.insert(
                hash,
                Block {
                    parent,
                    depth: length,
                    copies,
                },
            );
            if known.is_none() {
                let children = parent.and_then(|parent| self.unseen_parents.get_mut(&parent));
                children.into_iter().for_each(|children| *children += 1);
            } else if self.unseen_parents.remove(&hash).is_some() {
                self.blocks.set_copies(hash, Copies::ON_GPU);
            } else {
                common += u32::from(common == length - 1);
                self.add_copy(hash, Tier::Gpu);
            }
        }
        if let Some((tag, text)) = tag.zip(event.session_id) {
            self.has_seen_tags = true;
            let chain = Chain {
                parent,
                common,
                last,
                length,
            };
            let prompt = (hash::of(text.as_bytes()) as u16).to_le_bytes();
            self.tie_prefixes(&tag, Basis::Share(prompt), chain);
        }
    }

    /// A parent that was stored before we began to listen is added, at the depth that the tag suggests.
    fn depth_of(&mut self, parent: BlockHash, event: &Event<'_>, tag: Option<&Tag>) -> u32 {
        if let Some(known) = self.blocks.get(parent) {
            return known.depth;
        }
        let whole_prompt = tag.map_or(0, |tag| tag.tokens as u32 / self.block_size);
        let unknown = Block {
            parent: None,
            depth: whole_prompt
                .saturating_sub(event.block_hashes.len() as u32)
                .max(1),
            copies: Copies::ON_GPU,
        };
        self.blocks.insert(parent, unknown);
        self.unseen_parents.insert(parent, 0);
        unknown.depth
    }

    /// Goes from the longest prefix to the shortest, and stops at the first that needs no change.
    fn tie_prefixes(&mut self, tag: &Tag, this_prompt: Basis, chain: Chain) {
        let share = |index: Option<usize>| match index {
            None => 0,
            Some(index) if index + 1 == tag.prefixes.len() => chain.length,
            Some(index) => {
                (u64::from(chain.length) * tag.prefixes[index].tokens / tag.tokens.max(1)) as u32
            }
        };
        let tie_of = |prefix: &Prefix| self.ties.get(prefix.hash);
        let is_settled = |tie: &Tie| ![this_prompt, Basis::Remainder].contains(&tie.basis);
        let settled = tag
            .prefixes
            .iter()
            .rposition(|prefix| tie_of(prefix).is_some_and(is_settled));
        let first_own = settled.map_or(0, |index| index + 1);
        // Prefixes that no other prompt had lie beyond the blocks that it shares with this one.
        let shared = settled.map_or(0, |_| chain.common);
        // vLLM reports a long prompt in several events, and then each block of its output.
        let last_tie = tag.prefixes.last().and_then(tie_of);
        let is_later_part =
            last_tie.is_some_and(|tie| tie.basis == this_prompt && Some(tie.block) == chain.parent);
        let is_output = is_later_part && chain.length - chain.common == 1;
        let mut block = chain.last;

        for (index, prefix) in tag.prefixes.iter().enumerate().rev() {
            let old = self.ties.get(prefix.hash).copied();
            let is_last = index + 1 == tag.prefixes.len();
            let floor = share(index.checked_sub(1));
            let (depth, floor, basis) = match old {
                Some(old) if old.basis == this_prompt && index >= first_own => (
                    share(Some(index)).max(old.depth),
                    floor.max(old.floor),
                    this_prompt,
                ),
                _ if index >= first_own => (
                    share(Some(index)).max(shared.saturating_add(1)),
                    floor.max(shared),
                    this_prompt,
                ),
                // This prompt goes on where a known one ended, by less than one of our blocks.
                Some(old)
                    if is_last && old.basis != Basis::Boundary && old.depth <= chain.common =>
                {
                    (chain.length, old.floor, this_prompt)
                }
                // A known boundary only falls. What this prompt has beyond it may be left from its own last turn.
                Some(old)
                    if !is_later_part
                        && (old.depth > chain.common
                            || (Some(index) == settled && old.basis != Basis::Boundary)) =>
                {
                    (chain.common, old.floor, Basis::Boundary)
                }
                _ => break,
            };
            let depth = depth.min(chain.length);
            block = self.ancestor(block, depth);
            self.tie(Tie {
                prefix: prefix.hash,
                block,
                depth,
                floor,
                basis,
            });
            if is_output {
                break;
            }
        }
    }

    /// The block at this depth in a chain, or else the nearest to it that is known.
    fn ancestor(&self, mut hash: BlockHash, depth: u32) -> BlockHash {
        // A worker could name a block as its own ancestor, so each step must go up.
        while let Some(block) = self.blocks.get(hash).filter(|block| block.depth > depth)
            && let Some(parent) = block.parent
            && self
                .blocks
                .get(parent)
                .is_some_and(|parent| parent.depth < block.depth)
        {
            hash = parent;
        }
        hash
    }

    fn tie(&mut self, tie: Tie) {
        self.ties.insert(tie);
        self.note_change(tie.prefix);
    }

    /// A copy of a block that we never saw on the GPU has no prefix, and is left out.
    fn add_copy(&mut self, hash: BlockHash, tier: Tier) {
        self.change_copies(hash, |copies| copies.with_one_more(tier));
    }

    fn remove_copy(&mut self, hash: BlockHash, tier: Tier) {
        if self.untied.1 != Some(hash) {
            self.move_ties();
        }
        self.change_copies(hash, |copies| copies.with_one_less(tier));
    }

    fn change_copies(&mut self, hash: BlockHash, change: impl FnOnce(Copies) -> Copies) {
        let Some(block) = self.blocks.get(hash) else {
            return;
        };
        let copies = change(block.copies);
        self.blocks.set_copies(hash, copies);
        if copies == Copies::NONE {
            self.unseen_parents.remove(&hash);
            self.untied.0.extend(self.ties.tied_to(hash));
            self.untied.1 = block.parent;
            block.parent.inspect(|&parent| self.note_lost_child(parent));
        } else if copies.tier() != block.copies.tier() {
            for prefix in Vec::from_iter(self.ties.tied_to(hash)) {
                self.note_change(prefix);
            }
        }
    }

    fn note_lost_child(&mut self, parent: BlockHash) {
        match self.unseen_parents.get_mut(&parent) {
            Some(..=1) => self.change_copies(parent, Copies::without_gpu),
            Some(children) => *children -= 1,
            None => {}
        }
    }

    /// Ties the prefixes of evicted blocks to what is left of their prompt.
    fn move_ties(&mut self) {
        let (prefixes, parent) = std::mem::take(&mut self.untied);
        for prefix in prefixes {
            let moved = self.ties.remove(prefix).and_then(|tie| {
                let (block, depth) = (parent?, self.blocks.get(parent?)?.depth);
                (depth > tie.floor).then_some(Tie {
                    block,
                    depth: depth.min(tie.depth),
                    basis: Basis::Remainder,
                    ..tie
                })
            });
            match moved {
                Some(tie) => self.tie(tie),
                None => self.note_change(prefix),
            }
        }
    }

    fn note_change(&mut self, prefix: u64) {
        let held = self.ties.get(prefix).and_then(|tie| {
            Some(HeldPrefix {
                tokens: tie.depth.saturating_mul(self.block_size),
                tier: self.blocks.get(tie.block)?.copies.tier()?,
                is_whole: tie.basis != Basis::Remainder,
            })
        });
        self.changes.push((prefix, held));
    }
}
