//! One rank's KV blocks. Running sequences pin theirs, and the rest are evicted as in vLLM: the least recently
//! freed first, and a prompt from its end.

use std::collections::VecDeque;

use foldhash::HashMap;

/// Far larger than vLLM's, which makes a replay quick and changes a hit by half a block on average.
pub const BLOCK_TOKENS: u64 = 512;

#[derive(Default)]
struct Block {
    pins: u32,
    freed_at: u64,
}

#[derive(Default)]
pub struct Cache {
    size: usize,
    blocks: HashMap<u64, Block>,
    /// An entry is void if its block has been pinned since.
    freed: VecDeque<(u64, u64)>,
    frees: u64,
    pinned: usize,
    /// Blocks that hold output, or the part of a prompt that is not cached.
    unhashed: usize,
}

impl Cache {
    pub fn new(tokens: u64) -> Self {
        Self {
            size: (tokens / BLOCK_TOKENS) as usize,
            ..Self::default()
        }
    }

    pub fn usage(&self) -> f64 {
        (self.pinned + self.unhashed) as f64 / self.size as f64
    }

    pub fn cached(&self, hashes: &[u64]) -> usize {
        hashes
            .iter()
            .take_while(|hash| self.blocks.contains_key(hash))
            .count()
    }

    /// Pins a prompt's blocks and `unhashed` more, and returns how many were cached. `None` if they do not fit.
    pub fn allocate(&mut self, hashes: &[u64], unhashed: usize) -> Option<usize> {
        let is_unpinned = |hash: &&u64| self.blocks.get(hash).is_none_or(|block| block.pins == 0);
        let taken = self.pinned + self.unhashed;
        // vLLM refuses a prompt that could never fit. Here it runs alone.
        if taken > 0 && taken + hashes.iter().filter(is_unpinned).count() + unhashed > self.size {
            return None;
        }
        let cached = self.cached(hashes);
        for &hash in hashes {
            let block = self.blocks.entry(hash).or_default();
            self.pinned += usize::from(block.pins == 0);
            block.pins += 1;
        }
        self.unhashed += unhashed;
        self.evict();
        Some(cached)
    }

    pub fn free(&mut self, hashes: &[u64], unhashed: usize) {
        self.unhashed -= unhashed;
        for &hash in hashes.iter().rev() {
            let block = self.blocks.get_mut(&hash).expect("it is pinned");
            block.pins -= 1;
            if block.pins == 0 {
                (self.pinned, self.frees) = (self.pinned - 1, self.frees + 1);
                block.freed_at = self.frees;
                self.freed.push_back((hash, self.frees));
            }
        }
    }

    fn evict(&mut self) {
        while self.blocks.len() + self.unhashed > self.size
            && let Some((hash, freed_at)) = self.freed.pop_front()
        {
            if self
                .blocks
                .get(&hash)
                .is_some_and(|block| block.pins == 0 && block.freed_at == freed_at)
            {
                self.blocks.remove(&hash);
            }
        }
    }
}
