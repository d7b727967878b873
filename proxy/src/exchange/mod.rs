//! Carries a client's request from its head to its last token, and cleans up after it.
//!
//! Start with `lifecycle.rs`, where one [`Exchange`] owns the request. It calls `transfer.rs` to
//! run the two legs, and `relay.rs` to pass the answer on. The other files each do one step.

mod admission;
mod blame;
mod broadcast;
mod cleanup;
mod context;
pub(crate) mod events;
mod failure;
pub(crate) mod headers;
mod keep_alive;
mod large_body;
mod leg;
mod leg_state;
mod lifecycle;
mod models;
mod notify;
mod record;
mod redact;
mod relay;
mod request;
mod retry;
mod spare_buffers;
mod stale_models;
mod stored;
mod transfer;
mod upload;
mod usage;

pub(crate) use self::{
    cleanup::export_cleanup_zeros,
    context::{ShardContext, Shared},
    lifecycle::{ClientBody, Exchange},
    models::learn_models,
    record::Caller,
    request::{Effect, Forward},
    upload::Upload,
};
