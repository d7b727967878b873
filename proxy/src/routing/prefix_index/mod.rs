//! Remembers which slots were given which prefixes.

mod entry;
mod matches;
mod prefixes;
mod table;
mod tag;

pub(crate) use self::{
    entry::rounded_clock,
    matches::{Cached, Matches, capacity_of},
    prefixes::{MAX_BLOCKS, Prefix, Prefixes},
    table::{PrefixIndex, RecordedPrompt},
    tag::Tag,
};
