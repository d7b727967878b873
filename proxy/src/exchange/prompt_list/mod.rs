//! Serves a list of prompts as one request for each, because a transfer carries only one prompt.
//!
//! `parts.rs` runs those requests. `whole.rs` and `stream.rs` merge their answers into the one that
//! a single worker would have given.

mod parts;
mod serve;
mod stream;
mod totals;
mod whole;

pub(super) use self::serve::{Merged, may_split, serve};
