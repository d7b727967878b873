//! Carries a client's request from its head to its last token, and cleans up after it.
//!
//! Start with `forward.rs`, and go on to `lifecycle.rs`, where one [`Exchange`] owns the request. It
//! calls `transfer.rs` to run the two legs, and `relay.rs` to pass the answer on. The other files
//! each do one step.

mod access_log;
mod admission;
mod blame;
mod broadcast;
mod budget;
mod cache_counts;
mod chunk;
mod cleanup;
mod context;
mod edits;
pub(crate) mod events;
mod failure;
mod forward;
pub(crate) mod headers;
mod hidden_addresses;
mod hold;
mod keep_alive;
mod large_body;
mod leg;
mod leg_state;
mod lifecycle;
mod meter;
mod models;
mod notify;
mod phases;
mod prompt_list;
mod queueing;
mod record;
mod redact;
mod relay;
mod relayed;
mod request;
mod response;
mod resume;
mod retry;
mod spare_buffers;
mod stale_models;
mod stored;
mod tenancy;
mod token_usage;
mod transfer;
mod upload;
mod usage;

pub(crate) use self::{
    cleanup::export_cleanup_zeros,
    context::{ShardContext, Shared},
    forward::ClientBody,
    lifecycle::Exchange,
    models::learn_models,
    record::Caller,
    request::{Effect, Forward},
    upload::{Upload, check_is_uncompressed},
};
