//! Holds a client's JSON body together with the result of scanning it.

use std::ops::Range;

use bytes::{Buf, Bytes};

use super::{
    Chunks, ScanError,
    json::{BodyEdit, Contents, Key, Object, Summary, known_members, scan, splice, unquote},
};

/// A JSON object, with the places of the few members that the proxy reads or changes.
#[derive(Clone)]
pub(crate) struct JsonBody {
    pub(super) bytes: Bytes,
    pub(super) root: Object,
    pub(super) contents: Contents,
    /// Nested values that every leg gets in place of the client's, in the order of the body.
    pub(super) replacements: Vec<(Range<usize>, String)>,
    keeps_ec_params: bool,
    /// Its tenant's, with the lowest served first.
    pub priority: Option<i32>,
    /// Top-level members that every leg gets in place of the client's. `None` removes one.
    overrides: Vec<(Key, Option<String>)>,
}

impl JsonBody {
    /// This is the only step whose time grows with the body without limit, so a huge body is scanned
    /// off the shard. Every other method reads a bounded part of the body.
    pub fn scan(mut bytes: Bytes) -> Result<Self, ScanError> {
        if bytes.starts_with("\u{feff}".as_bytes()) {
            bytes.advance(3);
        }
        let (root, contents) = known_members::find(&bytes)?;
        Ok(Self {
            bytes,
            root,
            contents,
            replacements: Vec::new(),
            keeps_ec_params: false,
            priority: None,
            overrides: Vec::new(),
        })
    }

    /// Lets `ec_transfer_params` through, although they name a peer that the worker will dial.
    pub fn keep_ec_params(&mut self) {
        self.keeps_ec_params = true;
    }

    /// Call this at most once for each key. `value` is JSON.
    pub(super) fn set(&mut self, key: Key, value: Option<String>) {
        self.overrides.push((key, value));
    }

    /// Treats the body for one prompt of a list as the whole list's body is treated.
    pub fn inherit_from(&mut self, whole: &Self) {
        self.priority = whole.priority;
        self.keeps_ec_params = whole.keeps_ec_params;
        self.overrides.clone_from(&whole.overrides);
    }

    /// Scans a body that may be of any kind, and returns `None` if no worker could read it as a JSON
    /// object. A body that only a more lenient parser could read is an error, because its members
    /// could not be removed.
    pub fn scan_if_object(bytes: Bytes) -> Result<Option<Self>, ScanError> {
        // Python also reads UTF-16 and UTF-32, so zeros and byte order marks are skipped.
        let text = bytes
            .iter()
            .filter(|byte| !b" \t\r\n\0\xef\xbb\xbf\xfe\xff".contains(byte));
        if !text.take(2).eq(b"{\"") {
            return Ok(None);
        }
        match Self::scan(bytes) {
            // More follows the object, as in JSON Lines.
            Err(ScanError::Syntax {
                expected: scan::END_OF_BODY,
                ..
            }) => Ok(None),
            scanned => scanned.map(Some),
        }
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub fn has_transfer_params(&self) -> bool {
        self.value(Key::KvTransferParams).is_some()
    }

    /// Whether it has params at any level that reaches the engine.
    pub fn names_a_peer(&self) -> bool {
        fn has_params(object: &Object) -> bool {
            object.members.iter().any(|member| {
                matches!(
                    member.key,
                    Key::KvTransferParams
                        | Key::EcTransferParams
                        | Key::BootstrapHost
                        | Key::BootstrapRoom
                ) || member.inner.as_ref().is_some_and(has_params)
            })
        }
        has_params(&self.root)
    }

    /// Returns the body without the members that a client could use to redirect a transfer.
    pub fn sanitized(&self) -> Chunks {
        self.splice(&BodyEdit::default(), None)
    }

    /// `unwanted` is removed at every level that reaches the engine.
    pub fn splice(&self, edit: &BodyEdit<'_>, unwanted: Option<Key>) -> Chunks {
        let ec_params = (!self.keeps_ec_params).then_some(Key::EcTransferParams);
        let (source, unwanted) = (&self.bytes, [unwanted, ec_params]);
        let apply = |edit| splice::apply(source, &self.root, edit, unwanted, &self.replacements);
        if self.overrides.is_empty() {
            return apply(edit);
        }
        let mut members = Vec::with_capacity(edit.members.len() + self.overrides.len());
        members.extend(edit.members);
        for (key, value) in &self.overrides {
            if edit.members.iter().all(|(other, _)| other != key) {
                members.push((*key, value.as_deref()));
            }
        }
        apply(&BodyEdit {
            members: &members,
            ..*edit
        })
    }

    /// The raw value of a top-level member, unless it is absent or null.
    pub fn value(&self, key: Key) -> Option<&[u8]> {
        match self.overrides.iter().find(|(other, _)| *other == key) {
            Some((_, value)) => value.as_deref().map(str::as_bytes),
            None => self.root.value(&self.bytes, key),
        }
    }

    /// Whether it has a top-level member, even a null one.
    pub fn has(&self, key: Key) -> bool {
        self.root.last(key).is_some()
    }

    /// What the scan noted about the inside of a top-level member.
    pub(super) fn summary(&self, key: Key) -> Option<&Summary> {
        self.root.last(key)?.summary.as_ref()
    }

    /// See [`Summary::InnerValue`].
    pub(super) fn inner_value(&self, key: Key) -> Option<&[u8]> {
        match self.summary(key)? {
            Summary::InnerValue(value) => Some(&self.bytes[value.clone()]),
            _ => None,
        }
    }

    /// Whether a top-level member is an object with this `type`.
    pub fn has_type(&self, key: Key, wanted: &str) -> bool {
        let name = (self.inner_value(key)).and_then(|value| unquote(value, scan::MAX_WORD));
        name.is_some_and(|name| *name == *wanted.as_bytes())
    }
}
