//! Builds a leg's body from slices of the client's body and the few members that change.

use std::{collections::VecDeque, io::IoSlice, ops::Range};

use bytes::{Buf, Bytes, BytesMut};

use super::{Key, Object};

/// Shorter slices are copied beside their neighbours, which is cheaper than another `iovec`.
const SHARE_FROM: usize = 1024;

/// A body as a list of slices. They share the client's buffer, so a clone copies no prompt.
#[derive(Clone, Debug, Default)]
pub(crate) struct Chunks(VecDeque<Bytes>);

impl Chunks {
    pub fn len(&self) -> usize {
        self.0.iter().map(Bytes::len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Buf for Chunks {
    fn remaining(&self) -> usize {
        self.len()
    }

    fn chunk(&self) -> &[u8] {
        self.0.front().map_or(&[], |chunk| chunk)
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        for (slice, chunk) in slices.iter_mut().zip(&self.0) {
            *slice = IoSlice::new(chunk);
        }
        slices.len().min(self.0.len())
    }

    fn advance(&mut self, mut count: usize) {
        while let Some(chunk) = self.0.pop_front_if(|chunk| chunk.len() <= count) {
            count -= chunk.len();
        }
        if let Some(chunk) = self.0.front_mut() {
            chunk.advance(count);
        }
    }
}

impl From<Bytes> for Chunks {
    fn from(bytes: Bytes) -> Self {
        Self((!bytes.is_empty()).then_some(bytes).into_iter().collect())
    }
}

#[cfg(any(test, fuzzing))]
impl Iterator for Chunks {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        self.0.pop_front()
    }
}

/// A member to give a raw JSON value, or with `None` to remove.
pub(crate) type MemberChange<'a> = (Key, Option<&'a str>);

/// Changes to an object. Members that could redirect a transfer are removed in any case.
#[derive(Clone, Copy, Default)]
pub(crate) struct BodyEdit<'a> {
    pub members: &'a [MemberChange<'a>],
    /// A JSON object whose members are added. It must have some, and `members` must remove their namesakes.
    pub merged: Option<&'a str>,
    /// One more member. `members` must remove its namesake.
    pub long: Option<LongMember<'a>>,
    /// Changes to the inside of one member, if that is an object.
    pub inner: Option<(Key, &'a BodyEdit<'a>)>,
}

/// A member whose value is too long to copy. It lies between two short texts.
#[derive(Clone, Copy)]
pub(crate) struct LongMember<'a> {
    pub key: Key,
    pub before: &'a str,
    pub value: &'a Bytes,
    pub after: &'a str,
}

pub(crate) fn apply(
    source: &Bytes,
    root: &Object,
    edit: &BodyEdit<'_>,
    unwanted: [Option<Key>; 2],
    replacements: &[(Range<usize>, String)],
) -> Chunks {
    let mut writer = Writer {
        source,
        replacements,
        unwanted,
        chunks: VecDeque::with_capacity(4),
        copied: BytesMut::with_capacity(SHARE_FROM),
    };
    writer.keep(0..root.span.start);
    writer.object(root, edit, true);
    writer.keep(root.span.end..source.len());
    writer.finish_chunk();
    Chunks(writer.chunks)
}

struct Writer<'a> {
    source: &'a Bytes,
    /// Those that lie beyond what has been written.
    replacements: &'a [(Range<usize>, String)],
    unwanted: [Option<Key>; 2],
    chunks: VecDeque<Bytes>,
    copied: BytesMut,
}

impl Writer<'_> {
    fn object(&mut self, object: &Object, edit: &BodyEdit<'_>, is_root: bool) {
        self.text("{");
        let mut empty = true;
        let mut kept_from = object.span.start + 1;
        for member in &object.members {
            // vLLM parses peer addresses out of a body's `request_id` when it rejects a leg.
            let dropped = member.key == Key::KvTransferParams
                || self.unwanted.contains(&Some(member.key))
                || (is_root && member.key == Key::RequestId)
                || edit.members.iter().any(|(key, _)| *key == member.key);
            if !dropped && member.inner.is_none() {
                continue;
            }
            self.members(kept_from..member.span.start - 1, &mut empty);
            kept_from = member.span.end + 1;
            if let Some(inner) = member.inner.as_ref().filter(|_| !dropped) {
                let inner_edit = match edit.inner {
                    Some((key, inner_edit)) if key == member.key => *inner_edit,
                    _ => BodyEdit::default(),
                };
                self.members(member.span.start..member.value.start, &mut empty);
                self.object(inner, &inner_edit, false);
                self.keep(member.value.end..member.span.end);
            }
        }
        if !object.is_empty {
            self.members(kept_from..object.span.end - 1, &mut empty);
        }
        for (key, value) in edit.members {
            if let Some(value) = value {
                self.separate(&mut empty);
                for text in ["\"", key.name(), "\":", value] {
                    self.text(text);
                }
            }
        }
        if let Some(long) = &edit.long {
            self.separate(&mut empty);
            self.long_member(long);
        }
        match edit.merged {
            Some(merged) => {
                self.separate(&mut empty);
                self.text(&merged[1..]);
            }
            None => self.text("}"),
        }
    }

    fn long_member(&mut self, long: &LongMember<'_>) {
        for text in ["\"", long.key.name(), "\":", long.before] {
            self.text(text);
        }
        self.finish_chunk();
        self.chunks.push_back(long.value.clone());
        self.text(long.after);
    }

    /// Keeps a run of members. The range is empty between two members that were both removed.
    fn members(&mut self, range: Range<usize>, empty: &mut bool) {
        if !range.is_empty() {
            self.separate(empty);
            self.keep(range);
        }
    }

    fn separate(&mut self, empty: &mut bool) {
        if !std::mem::take(empty) {
            self.text(",");
        }
    }

    fn keep(&mut self, mut range: Range<usize>) {
        while let [(old, new), later @ ..] = self.replacements
            && old.end <= range.end
        {
            self.replacements = later;
            // One that lies before the range was inside a member that was removed.
            if old.start >= range.start {
                self.keep_unchanged(range.start..old.start);
                self.text(new);
                range.start = old.end;
            }
        }
        self.keep_unchanged(range);
    }

    fn keep_unchanged(&mut self, range: Range<usize>) {
        if range.len() < SHARE_FROM {
            self.copied.extend_from_slice(&self.source[range]);
        } else {
            self.finish_chunk();
            self.chunks.push_back(self.source.slice(range));
        }
    }

    fn text(&mut self, text: &str) {
        self.copied.extend_from_slice(text.as_bytes());
    }

    fn finish_chunk(&mut self) {
        if !self.copied.is_empty() {
            self.chunks.push_back(self.copied.split().freeze());
        }
    }
}
