//! Remembers which slots were given which prefixes.

mod entry;
pub(crate) mod matches;
mod prefixes;
mod table;
pub(crate) mod tag;

pub(crate) use self::{
    matches::{Cached, Matches, capacity_of},
    prefixes::{MAX_BLOCKS, Prefixes},
    table::{PrefixIndex, RecordedPrompt},
    tag::Tag,
};
