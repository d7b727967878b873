//! The worker API: lists, edits, drains and groups.

mod drains;
mod groups;
mod worker_api;
pub(crate) mod worker_edits;
pub(crate) mod worker_lists;
