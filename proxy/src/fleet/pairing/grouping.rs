//! Decides how strictly roots keep a model's workers apart, and warns of workers that their group
//! leaves without a partner.

use std::time::Duration;

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;

use super::groups::GroupSource;
use crate::{
    fleet::{GroupKey, WorkerView},
    role::Role,
};

/// Roots keep a model's workers apart for this long after its last pair with one root has gone.
/// Otherwise a roll-out that loses its last old prefill worker would mix the versions after all.
const STRICT_FOR: Duration = Duration::from_secs(30 * 60);
/// A series is never removed, so only this many groups get their own in the life of a process.
const MAX_COUNTED: usize = 256;
const MAX_STRICT_MODELS: usize = 4096;

/// What earlier snapshots showed about groups.
#[derive(Default)]
pub(crate) struct GroupMemory {
    /// When each alias, by its hash, last had a prefill and a decode worker with the same root.
    strict: HashMap<u64, Instant>,
    /// The aliases that had such a pair in the last snapshot.
    paired: Vec<u64>,
    counted: HashSet<u64>,
}

/// The groups in which each role serves an alias.
type Groups = HashMap<(u64, Role), HashSet<GroupKey>>;

fn groups_of(views: &[WorkerView]) -> Groups {
    let mut groups = Groups::default();
    for view in views {
        for alias in view.info.models.bases() {
            let of_role = groups.entry((alias, view.role())).or_default();
            of_role.insert(view.group.key);
        }
    }
    groups
}

/// The groups of the workers that have this role and share an alias with this one.
fn beside<'a>(groups: &'a Groups, view: &WorkerView, role: Role) -> Vec<&'a GroupKey> {
    let aliases = view.info.models.bases();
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

    /// Completes the workers' groups, each of which depends on the others.
    pub fn complete(&mut self, views: &mut [WorkerView]) {
        self.find_strict_models(views);
        for view in views.iter_mut() {
            let mut aliases = view.info.models.bases();
            if view.group.key.source == GroupSource::LooseRoot
                && aliases.any(|alias| self.strict.contains_key(&alias))
            {
                view.group.key.source = GroupSource::StrictRoot;
            }
        }
        let groups = groups_of(views);
        for view in views {
            let key = view.group.key;
            let [prefill, decode, regular] = [Role::Prefill, Role::Decode, Role::Regular]
                .map(|role| beside(&groups, view, role));
            let mut others = prefill.iter().chain(&decode).chain(&regular);
            let is_one_of_several = others.any(|other| other.hash != key.hash);
            if (is_one_of_several || key.source == GroupSource::Operator)
                && self.counted.len() < MAX_COUNTED
            {
                self.counted.insert(key.hash);
            }
            view.group.is_one_of_several = is_one_of_several;
            view.group.is_counted = self.counted.contains(&key.hash);
            let warning = match view.role() {
                Role::Prefill => warning(key, &decode, Role::Decode),
                Role::Decode => warning(key, &prefill, Role::Prefill),
                Role::Regular => None,
            };
            view.warnings.extend(warning);
        }
    }

    fn find_strict_models(&mut self, views: &[WorkerView]) {
        // A pair that the last snapshot had may have lasted until just now.
        for alias in std::mem::take(&mut self.paired) {
            self.note_strict(alias);
        }
        self.strict.retain(|_, seen| seen.elapsed() < STRICT_FOR);
        let groups = groups_of(views);
        for (&(alias, role), prefill) in &groups {
            if role == Role::Prefill
                && let Some(decode) = groups.get(&(alias, Role::Decode))
                && let mut shared = prefill.intersection(decode)
                && shared.any(|key| key.source == GroupSource::LooseRoot)
            {
                self.note_strict(alias);
                self.paired.push(alias);
            }
        }
    }
}

fn warning(own: GroupKey, partners: &[&GroupKey], role: Role) -> Option<String> {
    let is_alone = !partners.is_empty() && !partners.iter().any(|other| own.pairs_with(**other));
    is_alone.then(|| format!("no {role} worker is in its group, so it gets no transfers"))
}
