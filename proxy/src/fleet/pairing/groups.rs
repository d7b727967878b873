//! Describes a worker's group. KV that one version of the weights computed gives wrong text on
//! another, so workers pair only within their group.
//!
//! An operator can name a worker's group. Otherwise it is the `root` of the worker's model.

use std::sync::Arc;

use crate::{
    cluster::settings::GroupWeights, config::values::check_group_name, fleet::Snapshot, util::hash,
};

/// The names that would gain a weight although no worker is in their group. `old` are those that have one now.
pub(crate) fn unknown_in<'a>(
    weights: &'a GroupWeights,
    old: &GroupWeights,
    snapshot: &Snapshot,
) -> Vec<&'a str> {
    let has_worker = |name: &str| {
        snapshot
            .views()
            .iter()
            .any(|view| view.group.name.as_deref() == Some(name))
    };
    // A weight of 0 beside others says only what leaving the group out would.
    let has_any = weights.values().any(|&weight| weight > 0.0);
    let names = weights
        .iter()
        .filter(|&(_, &weight)| weight > 0.0 || !has_any)
        .map(|(name, _)| &**name);
    names
        .filter(|&name| {
            !has_worker(name) && old.get(name).is_none_or(|&weight| weight == 0.0 && has_any)
        })
        .collect()
}

pub(crate) fn name_for_root(root: &str) -> Arc<str> {
    // A final slash makes no other folder.
    let root = root.trim_end_matches('/');
    match check_group_name(root) {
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
