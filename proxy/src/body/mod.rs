//! Reads and edits request bodies without parsing them into a tree. A body is scanned once, and each
//! leg is spliced from slices of the client's bytes, so a prompt is never copied or altered.

pub(crate) mod api;
mod contents;
mod first_token;
mod form;
pub(crate) mod json;
pub(crate) mod json_body;
mod labelled;
mod leg;
mod overrides;
mod parts;
mod prompt;
mod prompt_ids;
pub(crate) mod resume;
pub(crate) mod shape;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    api::Api,
    first_token::{FirstTokenSettings, NotEarly},
    form::model_in_form,
    json::{Chunks, HUGE, RawMember, ScanError, each_member, inner_members},
    json_body::JsonBody,
    labelled::labelled,
    leg::{Changes, Output},
    parts::Parts,
    prompt::{BYTES_PER_TOKEN, Prompt},
    prompt_ids::{IdFilter, PackedIds, split_off_ids},
    resume::{StreamSettings, Unresumable},
    shape::DecodeOnlyReason,
};
