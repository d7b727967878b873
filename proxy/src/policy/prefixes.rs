//! Hashes of a prompt's beginnings, at lengths that do not depend on what follows.

use crate::{body::Prompt, hash};

const FIRST_BLOCKS: usize = 256;
/// Later blocks grow with the length so far, so a long prompt has few, and a match is still
/// measured to within this fraction.
const GROWTH: usize = 32;
/// About a million tokens. Hashing more would hold up the shard's streams.
const MAX_HASHED: usize = 4 << 20;

#[derive(Clone, Copy)]
pub(super) struct Prefix {
    pub hash: u64,
    pub tokens: u64,
}

pub(super) struct Prefixes {
    /// From the shortest to the longest.
    pub blocks: Vec<Prefix>,
    /// Includes the part after the last whole block.
    pub whole: u64,
}

impl Prefixes {
    pub fn of(prompt: &Prompt<'_>, model: u64) -> Self {
        let length: usize = prompt.parts.iter().map(|part| part.len()).sum();
        if length == 0 {
            // Such requests have nothing in common, so they should not gather on one slot.
            return Self {
                blocks: Vec::new(),
                whole: fastrand::u64(..),
            };
        }
        let (block_tokens, mut tokens) = (prompt.block_tokens(), 0.0);
        let mut blocks = Vec::with_capacity((length / FIRST_BLOCKS).min(8 * GROWTH));
        let (mut chain, mut done) = (hash::join(model, hash::of(prompt.salt)), 0);
        for mut rest in prompt.parts {
            while !rest.is_empty() && done < MAX_HASHED {
                let size = FIRST_BLOCKS.max(done / GROWTH);
                let (block, after) = rest.split_at(size.min(rest.len()));
                (chain, done, rest) = (
                    hash::join(chain, hash::of(block)),
                    done + block.len(),
                    after,
                );
                tokens += block_tokens(block);
                // The last block holds the closing bracket, which a longer prompt will not have.
                if done < length {
                    blocks.push(Prefix {
                        hash: chain,
                        tokens: (tokens as u64).min(prompt.tokens),
                    });
                }
            }
        }
        Self {
            blocks,
            whole: chain,
        }
    }
}
