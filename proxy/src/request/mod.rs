//! Carries a client's request from its head to its last token, and cleans up after it.
//!
//! Start with `forward.rs`, and go on to `lifecycle.rs`, where one [`Exchange`] owns the request. It
//! calls `transfer.rs` to run the two legs, and `relay.rs` to pass the answer on. The other files
//! each do one step.

pub(crate) mod access_log;
mod context;
pub(crate) mod fan_out;
mod forward;
pub(crate) mod headers;
mod input;
mod large_body;
mod phases;
mod report;
mod response;
mod spare_buffers;
mod tenancy;
mod upload;

pub(crate) use self::{
    context::{ShardContext, Shared},
    fan_out::learn_models,
    forward::ClientBody,
    headers::REQUEST_ID,
    input::{Effect, Forward, Input},
    report::{Caller, RequestRecord},
    response::ResponseBody,
    upload::{Upload, check_is_uncompressed},
};
