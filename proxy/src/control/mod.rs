//! The control thread's work, kept off the shards so that none of it delays a token.

pub(crate) mod drain;
pub(crate) mod probes;
pub(crate) mod scrape;
