//! One [`Request`] for each client request: its upload, its tenant, its response and its report.
//!
//! Start with `forward.rs`, which takes it from its head to its response.

mod context;
pub(crate) mod fan_out;
mod feature;
pub(crate) mod forward;
pub(crate) mod headers;
mod input;
mod kind;
mod report;
mod response;
mod state;
mod targets;
mod upload;

pub(crate) use self::{
    context::{ShardContext, Shared},
    fan_out::learn_models,
    feature::{Bill, Feature},
    headers::REQUEST_ID,
    input::Input,
    kind::{Effect, Forward},
    response::{ClientBody, answer_locally},
    state::{Caller, Request},
    upload::{Upload, check_is_uncompressed},
};
