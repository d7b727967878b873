//! Reads and edits request bodies without parsing them into a tree. A body is scanned once, and each
//! leg is spliced from slices of the client's bytes, so a prompt is never copied or altered.

mod api;
mod contents;
mod form;
mod json_body;
mod known_members;
mod leg;
mod member;
mod names;
#[cfg(any(test, fuzzing))]
pub(crate) mod oracle;
mod overrides;
mod prompt;
mod prompt_list;
mod resume;
mod scan;
mod shape;
mod skip;
mod splice;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    api::Api,
    form::model_in_form,
    json_body::JsonBody,
    leg::{Changes, Output},
    prompt::{BYTES_PER_TOKEN, Prompt},
    prompt_list::PromptList,
    resume::{StreamSettings, Unresumable},
    scan::{HUGE, RawMember, ScanError, each_member},
    shape::DecodeOnlyReason,
    splice::Chunks,
};
