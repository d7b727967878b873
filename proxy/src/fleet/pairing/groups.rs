//! Describes a worker's group. KV that one version of the weights computed gives wrong text on
//! another, so workers pair only within their group.
//!
//! An operator can name a worker's group. Otherwise it is the `root` of the worker's model.

use std::sync::Arc;

use crate::util::hash;

const MAX_NAME: usize = 256;

pub(crate) fn check_name(name: &str) -> Result<(), &'static str> {
    if !(1..=MAX_NAME).contains(&name.len()) || name.contains(char::is_control) {
        return Err("a group's name is 1 to 256 bytes of printable text");
    }
    Ok(())
}

pub(crate) fn name_for_root(root: &str) -> Arc<str> {
    // A final slash makes no other folder.
    let root = root.trim_end_matches('/');
    match check_name(root) {
        Ok(()) => root.into(),
        Err(_) => format!("{:016x}", hash::of(root.as_bytes())).into(),
    }
}

#[derive(Clone)]
pub(crate) struct Group {
    /// `None` if nobody has named it, and the worker does not say its root.
    pub name: Option<Arc<str>>,
    pub key: GroupKey,
    /// The group's share of its model's requests, in relation to the other groups' weights.
    pub weight: f32,
    /// Whether the model has workers in another group too.
    pub is_one_of_several: bool,
    /// Whether the group has series of its own.
    pub is_counted: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct GroupKey {
    pub hash: u64,
    pub(super) source: GroupSource,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum GroupSource {
    Unknown,
    /// No pair of the model has one root, so its roots may be two paths to the same weights.
    LooseRoot,
    StrictRoot,
    Operator,
}

impl GroupKey {
    /// Whether the group keeps its workers apart from those of any other.
    pub(super) fn is_strict(self) -> bool {
        matches!(self.source, GroupSource::StrictRoot | GroupSource::Operator)
    }

    /// Such workers pair only if their fingerprints agree.
    pub(super) fn has_other_root(self, other: Self) -> bool {
        self.hash != other.hash && [self.source, other.source] == [GroupSource::LooseRoot; 2]
    }

    pub fn pairs_with(self, other: Self) -> bool {
        match (self.source, other.source) {
            _ if self.hash == other.hash => true,
            (GroupSource::Operator, _) | (_, GroupSource::Operator) => false,
            (GroupSource::Unknown, _) | (_, GroupSource::Unknown) => true,
            sources => sources == (GroupSource::LooseRoot, GroupSource::LooseRoot),
        }
    }
}

impl Group {
    pub fn new(named: Option<Arc<str>>, root: Option<Arc<str>>) -> Self {
        let source = match (&named, &root) {
            (Some(_), _) => GroupSource::Operator,
            (None, Some(_)) => GroupSource::LooseRoot,
            (None, None) => GroupSource::Unknown,
        };
        let name = named.or(root);
        let hash = hash::of(name.as_deref().unwrap_or_default().as_bytes());
        Self {
            name,
            key: GroupKey { hash, source },
            weight: 0.0,
            is_one_of_several: false,
            is_counted: false,
        }
    }
}
