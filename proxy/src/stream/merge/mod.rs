//! Serves a list of prompts as one request for each, because a transfer carries only one prompt.
//!
//! `parts.rs` runs those requests. `whole.rs` and `stream.rs` merge their answers into the one that
//! a single worker would have given.

mod parts;
mod split;
mod stream;
mod totals;
mod whole;

pub(crate) use self::split::{Merged, may_split, serve};
