//! Reads a request's body, and frees it.

pub(crate) mod large_body;
mod read;
pub(crate) mod spare_buffers;

pub(crate) use self::read::{Upload, UploadLimits, check_is_uncompressed};
