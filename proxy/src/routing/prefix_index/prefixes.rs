//! Hashes the prefixes of a prompt. Where a block ends does not depend on what follows it, so prompts
//! that begin alike get the same hashes.

use std::{iter::successors, rc::Rc};

use smallvec::SmallVec;

use crate::{body::Prompt, util::hash};

const MIN_BLOCK_BYTES: usize = 256;
/// A later block is the length so far divided by this. A long prompt then has few blocks, and a
/// match is still measured to within that fraction.
const GROWTH: usize = 32;
/// This is about a million tokens. Hashing more would hold up the shard's streams.
const MAX_HASHED: usize = 4 << 20;
/// More blocks than `MAX_HASHED` bytes can make.
pub(crate) const MAX_BLOCKS: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Prefix {
    pub hash: u64,
    pub tokens: u64,
}

/// A clone shares the list, so a placement can keep it at no cost after the body is gone.
#[derive(Clone)]
pub(crate) struct Prefixes {
    /// `None` saves an allocation for a prompt that is shorter than one block.
    blocks: Option<Rc<[Prefix]>>,
    /// This hash includes the part after the last full block.
    pub prompt_hash: u64,
}

impl Prefixes {
    pub fn of(prompt: &Prompt<'_>, model: u64) -> Self {
        let parts = prompt.rendered_parts(MAX_HASHED);
        let length: usize = parts.iter().map(|part| part.len()).sum();
        if length == 0 {
            // Such requests have nothing in common, so they should not gather on one slot.
            return Self {
                blocks: None,
                prompt_hash: fastrand::u64(..),
            };
        }
        let (block_tokens, mut tokens) = (prompt.block_tokens(), 0.0);
        let mut blocks = SmallVec::<[Prefix; MAX_BLOCKS]>::new();
        let (mut chain, mut done) = (hash::join(model, hash::of(prompt.salt)), 0);
        for mut rest in parts.iter().map(|part| &**part) {
            while !rest.is_empty() && done < MAX_HASHED && blocks.len() < MAX_BLOCKS {
                let size = MIN_BLOCK_BYTES.max(done / GROWTH);
                let (block, after) = rest.split_at(size.min(rest.len()));
                chain = hash::join(chain, hash::of(block));
                done += block.len();
                rest = after;
                tokens += block_tokens(block);
                // The last block holds the closing bracket, which a longer prompt will not have.
                if done < length {
                    let tokens = (tokens as u64).min(prompt.tokens);
                    blocks.push(Prefix {
                        hash: chain,
                        tokens,
                    });
                }
            }
        }
        Self {
            blocks: (!blocks.is_empty()).then(|| blocks[..].into()),
            prompt_hash: chain,
        }
    }

    /// The prefixes that a peer has placed, of which the longest has `tokens`. The others' follow from how blocks grow.
    pub fn from_hashes(hashes: &[u64], tokens: u64) -> Self {
        let ends = || {
            successors(Some(MIN_BLOCK_BYTES), |&done| {
                Some(done + MIN_BLOCK_BYTES.max(done / GROWTH))
            })
        };
        let longest = ends().take(hashes.len()).last().unwrap_or(1) as u64;
        let blocks = hashes.iter().zip(ends()).map(|(&hash, end)| Prefix {
            hash,
            tokens: tokens * end as u64 / longest,
        });
        Self {
            blocks: Some(blocks.collect()),
            prompt_hash: 0,
        }
    }

    /// The length of the longest.
    pub fn tokens(&self) -> u64 {
        self.blocks().last().map_or(0, |prefix| prefix.tokens)
    }

    /// One prefix for each full block, from the shortest to the longest.
    pub fn blocks(&self) -> &[Prefix] {
        self.blocks.as_deref().unwrap_or_default()
    }
}
