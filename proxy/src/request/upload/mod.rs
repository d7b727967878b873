//! Reads a request's body, and frees it.

pub(crate) mod large_body;
mod read;
mod source;

pub(crate) use self::{
    read::{UploadLimits, check_is_uncompressed},
    source::Upload,
};
