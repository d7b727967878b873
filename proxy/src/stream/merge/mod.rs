//! The stage that serves a list of prompts with a generation for each, because a transfer carries only one. On
//! some engines, each choice needs its own too.
//!
//! `list.rs` runs them. `whole.rs` and `events.rs` merge their answers into the one that a single worker
//! would have given.

mod events;
pub(crate) mod list;
mod totals;
mod whole;
