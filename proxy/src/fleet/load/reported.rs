//! What a slot's KV events say about its prefix cache, in the form that policies read.

use std::collections::HashMap;

/// Where a block is kept, from the fastest place to the slowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tier {
    Gpu,
    Host,
    External,
    Disk,
}

impl Tier {
    pub const ALL: [Self; 4] = [Self::Gpu, Self::Host, Self::External, Self::Disk];
}

/// What a prompt finds cached if this is the longest of its prefixes that the slot has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HeldPrefix {
    /// In the engine's own tokens.
    pub tokens: u32,
    /// Where the last of those tokens is.
    pub tier: Tier,
    /// False once the prefix's end has been evicted.
    pub is_whole: bool,
}

pub(crate) struct Reported {
    /// By the prefix's hash.
    pub prefixes: HashMap<u64, HeldPrefix>,
    /// The [id](super::PrefixCache::id) that the cache had. Under a new id, all of this is void.
    pub cache_id: u32,
    /// The cache's clock at the latest event. No event covers what was placed since.
    pub clock_at_last_event: u64,
    /// If the earliest events were missed, the clock at the first one that was not.
    pub clock_at_first_event: Option<u64>,
}
