//! Replaces values in a worker's JSON. Every other byte stays as the worker wrote it.

use std::{borrow::Cow, ops::Range};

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

    /// `old` must have been parsed from the source. An absent value stays absent.
    pub fn replace(&mut self, old: Option<&RawValue>, new: impl Into<Cow<'a, str>>) {
        if let Some(old) = old.map(RawValue::get) {
            let start = old.as_ptr().addr() - self.source.as_ptr().addr();
            self.changes.push((start..start + old.len(), new.into()));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    pub fn write(mut self, out: &mut Vec<u8>) {
        self.changes.sort_unstable_by_key(|(old, _)| old.start);
        let mut copied = 0;
        for (old, new) in self.changes {
            out.extend_from_slice(&self.source[copied..old.start]);
            out.extend_from_slice(new.as_bytes());
            copied = old.end;
        }
        out.extend_from_slice(&self.source[copied..]);
    }
}
