//! Request bodies: the client's bytes, scanned once and spliced for each leg, never re-serialised.

mod api;
mod member;
mod names;
#[cfg(any(test, fuzzing))]
pub(crate) mod oracle;
mod prompt;
mod scan;
mod shape;
mod skip;
mod splice;
#[cfg(test)]
mod tests;

use bytes::Bytes;

pub(crate) use self::{
    api::{Additions, Api, Output},
    names::model_in_form,
    prompt::{BYTES_PER_TOKEN, Prompt},
    scan::ScanError,
    shape::DecodeOnlyReason,
    splice::Chunks,
};
use self::{
    member::{Key, Object},
    splice::Edit,
};

/// A JSON object, with the places of the few members that the proxy reads or changes.
pub(crate) struct JsonBody {
    bytes: Bytes,
    root: Object,
}

impl JsonBody {
    pub fn scan(bytes: Bytes) -> Result<Self, ScanError> {
        let bytes = match bytes.starts_with("\u{feff}".as_bytes()) {
            true => bytes.slice(3..),
            false => bytes,
        };
        let root = scan::object(&bytes)?;
        Ok(Self { bytes, root })
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// The body with nothing left in it that could steer a transfer.
    pub fn sanitized(&self) -> Chunks {
        self.splice(&Edit::default())
    }

    fn splice(&self, edit: &Edit<'_>) -> Chunks {
        splice::apply(&self.bytes, &self.root, edit)
    }

    /// The raw value of a top-level member, unless it is absent or null.
    fn value(&self, key: Key) -> Option<&[u8]> {
        self.root.value(&self.bytes, key)
    }
}
