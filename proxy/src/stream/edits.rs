//! Replaces values in a worker's JSON. Every other byte stays as the worker wrote it.

use std::{borrow::Cow, ops::Range};

use bytes::Bytes;
use serde_json::value::RawValue;

pub(super) struct Edits<'a> {
    source: &'a [u8],
    changes: Vec<(Range<usize>, Cow<'a, str>)>,
}

impl<'a> Edits<'a> {
    pub fn of(source: &'a [u8]) -> Self {
        let changes = Vec::new();
        Self { source, changes }
    }

    /// A value that is absent, or was not parsed from the source, changes nothing.
    pub fn replace(&mut self, old: Option<&RawValue>, new: impl Into<Cow<'a, str>>) {
        let is_in_source = |old: &&str| self.source.as_ptr_range().contains(&old.as_ptr());
        if let Some(old) = old.map(RawValue::get).filter(is_in_source) {
            let start = old.as_ptr().addr() - self.source.as_ptr().addr();
            self.changes.push((start..start + old.len(), new.into()));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    pub fn write(self, out: &mut Vec<u8>) {
        let source = self.source;
        for (kept, new) in self.steps() {
            out.extend_from_slice(&source[kept]);
            out.extend_from_slice(new.as_bytes());
        }
    }

    /// The same without a copy. `whole` holds the source.
    pub fn slice(self, whole: &Bytes, out: &mut Vec<Bytes>) {
        let source = self.source;
        for (kept, new) in self.steps() {
            out.extend([whole.slice_ref(&source[kept]), new.into_owned().into()]);
        }
    }

    /// Each run of the source that stays, with the text that follows it.
    fn steps(mut self) -> impl Iterator<Item = (Range<usize>, Cow<'a, str>)> {
        self.changes.sort_unstable_by_key(|(old, _)| old.start);
        let end = self.source.len();
        let changes = self.changes.into_iter().chain([(end..end, "".into())]);
        changes.scan(0, |from, (old, new)| {
            Some((std::mem::replace(from, old.end)..old.start, new))
        })
    }
}
