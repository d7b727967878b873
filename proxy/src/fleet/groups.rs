//! Puts each worker into a group. KV that one version of the weights computed gives wrong text on
//! another, so workers pair only within their group.
//!
//! An operator can name a worker's group. Otherwise it is the `root` of the worker's model.

use std::{sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;

use super::Member;
use crate::{hash, role::Role};

const MAX_NAME: usize = 256;
/// Roots keep a model's workers apart for this long after its last pair with one root has gone.
/// Otherwise a roll-out that loses its last old prefill worker would mix the versions after all.
const STRICT_FOR: Duration = Duration::from_secs(30 * 60);
/// A series is never removed, so only this many groups get their own in the life of a process.
const MAX_COUNTED: usize = 256;
const MAX_STRICT_MODELS: usize = 4096;

pub(crate) fn check_name(name: &str) -> Result<(), &'static str> {
    let is_name = (1..=MAX_NAME).contains(&name.len()) && !name.contains(char::is_control);
    is_name
        .then_some(())
        .ok_or("a group's name is 1 to 256 bytes of printable text")
}

pub(super) fn name_for_root(root: &str) -> Arc<str> {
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
    source: Source,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Source {
    Unknown,
    /// No pair of the model has one root, so its roots may be two paths to the same weights.
    LooseRoot,
    StrictRoot,
    Operator,
}

impl GroupKey {
    pub(super) fn pairs_with(self, other: Self) -> bool {
        match (self.source, other.source) {
            _ if self.hash == other.hash => true,
            (Source::Operator, _) | (_, Source::Operator) => false,
            (Source::Unknown, _) | (_, Source::Unknown) => true,
            sources => sources == (Source::LooseRoot, Source::LooseRoot),
        }
    }
}

impl Group {
    pub(super) fn new(named: Option<Arc<str>>, root: Option<Arc<str>>) -> Self {
        let source = match (&named, &root) {
            (Some(_), _) => Source::Operator,
            (None, Some(_)) => Source::LooseRoot,
            (None, None) => Source::Unknown,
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

/// What earlier snapshots showed about groups.
#[derive(Default)]
pub(super) struct GroupMemory {
    /// When each alias, by its hash, last had a prefill and a decode worker with the same root.
    strict: HashMap<u64, Instant>,
    /// The aliases that had such a pair in the last snapshot.
    paired: Vec<u64>,
    counted: HashSet<u64>,
}

/// The groups in which each role serves an alias.
type Groups = HashMap<(u64, Role), HashSet<GroupKey>>;

fn groups_of(members: &[Member]) -> Groups {
    let mut groups = Groups::default();
    for member in members {
        for alias in member.info.models.bases() {
            let of_role = groups.entry((alias, member.worker.spec.role)).or_default();
            of_role.insert(member.group.key);
        }
    }
    groups
}

/// The groups of the workers that have this role and share an alias with the member.
fn beside<'a>(groups: &'a Groups, member: &Member, role: Role) -> Vec<&'a GroupKey> {
    let aliases = member.info.models.bases();
    aliases
        .filter_map(|alias| groups.get(&(alias, role)))
        .flatten()
        .collect()
}

impl GroupMemory {
    pub fn strict_models(&self) -> Vec<u64> {
        self.strict.keys().copied().collect()
    }

    /// Whether a model has been without such a pair for so long that the snapshot is out of date.
    pub fn has_lapsed(&self) -> bool {
        let mut strict = self.strict.iter();
        strict.any(|(alias, seen)| seen.elapsed() >= STRICT_FOR && !self.paired.contains(alias))
    }

    pub fn note_strict(&mut self, alias: u64) {
        if self.strict.len() < MAX_STRICT_MODELS || self.strict.contains_key(&alias) {
            self.strict.insert(alias, Instant::now());
        }
    }

    /// Completes the members' groups, each of which depends on the others.
    pub fn complete(&mut self, members: &mut [Member]) {
        self.find_strict_models(members);
        for member in members.iter_mut() {
            let mut aliases = member.info.models.bases();
            if member.group.key.source == Source::LooseRoot
                && aliases.any(|alias| self.strict.contains_key(&alias))
            {
                member.group.key.source = Source::StrictRoot;
            }
        }
        let groups = groups_of(members);
        for member in members {
            let key = member.group.key;
            let [prefill, decode, regular] = [Role::Prefill, Role::Decode, Role::Regular]
                .map(|role| beside(&groups, member, role));
            let is_one_of_several = prefill
                .iter()
                .chain(&decode)
                .chain(&regular)
                .any(|other| other.hash != key.hash);
            if (is_one_of_several || key.source == Source::Operator)
                && self.counted.len() < MAX_COUNTED
            {
                self.counted.insert(key.hash);
            }
            member.group.is_one_of_several = is_one_of_several;
            member.group.is_counted = self.counted.contains(&key.hash);
            let warning = match member.worker.spec.role {
                Role::Prefill => warning(key, &decode, Role::Decode),
                Role::Decode => warning(key, &prefill, Role::Prefill),
                Role::Regular => None,
            };
            member.warnings.extend(warning);
        }
    }

    fn find_strict_models(&mut self, members: &[Member]) {
        // A pair that the last snapshot had may have lasted until just now.
        for alias in std::mem::take(&mut self.paired) {
            self.note_strict(alias);
        }
        self.strict.retain(|_, seen| seen.elapsed() < STRICT_FOR);
        let groups = groups_of(members);
        for (&(alias, role), prefill) in &groups {
            let decode = groups
                .get(&(alias, Role::Decode))
                .filter(|_| role == Role::Prefill);
            let mut shared = decode
                .into_iter()
                .flat_map(|decode| prefill.intersection(decode));
            if shared.any(|key| key.source == Source::LooseRoot) {
                self.note_strict(alias);
                self.paired.push(alias);
            }
        }
    }
}

fn warning(own: GroupKey, partners: &[&GroupKey], role: Role) -> Option<String> {
    let mut usable = partners
        .iter()
        .filter(|other| own.pairs_with(***other))
        .peekable();
    let is_unchecked = |other: &&GroupKey| {
        other.hash != own.hash && [own.source, other.source] == [Source::LooseRoot; 2]
    };
    match usable.peek() {
        None if partners.is_empty() => None,
        None => Some(format!("no {role} worker is in its group, so it gets no transfers")),
        Some(_) => usable.any(is_unchecked).then(|| format!(
            "no {role} worker has its model's root, so it is paired across roots, which gives wrong text if the weights differ: name the workers' groups"
        )),
    }
}
