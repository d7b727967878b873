//! Decides which workers to ask about a model when their lists may be out of date.
//!
//! LoRA adapters are loaded and unloaded on workers directly, and some workers load one only when a
//! request names it. So an adapter that is missing from a worker's list may still be served there.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::{
    fleet::{Models, WorkerView},
    util::hash,
};

/// While requests name an adapter, the workers that lack it are asked at pauses that double from the
/// first of these to the second.
const MIN_PAUSE_MS: u64 = 250;
const MAX_PAUSE_MS: u64 = 30_000;

/// The adapters that some of a snapshot's workers list and others do not.
pub(crate) struct PartialAdapters {
    created: Instant,
    /// When to ask about each one next, in milliseconds after `created`.
    due: HashMap<String, AtomicU64>,
    /// The same for all names that no worker lists.
    unlisted_due: AtomicU64,
}

impl PartialAdapters {
    pub fn of<'a>(views: &[Arc<WorkerView>], partial: impl Iterator<Item = &'a String>) -> Self {
        let aliases = views.iter().flat_map(|view| view.info.models.bases());
        let aliases: HashSet<_> = aliases.collect();
        let adapters = partial.filter(|name| !aliases.contains(&hash::of(name.as_bytes())));
        Self {
            created: Instant::now(),
            unlisted_due: AtomicU64::new(0),
            due: adapters
                .map(|name| (name.clone(), AtomicU64::new(0)))
                .collect(),
        }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.due.contains_key(name)
    }

    /// Returns true for one caller each time that a pause has ended.
    pub fn take_turn(&self, name: &str) -> bool {
        (self.due.get(name)).is_some_and(|due| self.take_turn_at(due, MAX_PAUSE_MS))
    }

    pub fn take_turn_for_unlisted(&self) -> bool {
        self.take_turn_at(&self.unlisted_due, MIN_PAUSE_MS)
    }

    fn take_turn_at(&self, due: &AtomicU64, longest_pause: u64) -> bool {
        let now = self.created.elapsed().as_millis() as u64;
        let next = |due| (due <= now).then(|| now + now.clamp(MIN_PAUSE_MS, longest_pause));
        due.fetch_update(Relaxed, Relaxed, next).is_ok()
    }
}

/// Has the serving workers that could have a model read their lists again, and returns each check's
/// `done`. Workers that list the model already are asked only with `including_listers`.
pub(crate) fn check_workers(
    views: &[Arc<WorkerView>],
    name: &str,
    including_listers: bool,
) -> Vec<CancellationToken> {
    if !Models::can_list(name) {
        return Vec::new();
    }
    let lists_it = |view: &WorkerView| view.info.models.names.iter().any(|known| known == name);
    let families: HashMap<_, _> = views
        .iter()
        .filter(|view| lists_it(view))
        .map(|view| (view.family, &view.info.models))
        .collect();
    let is_listed = !families.is_empty();
    let is_base = families
        .values()
        .any(|models| models.aliases().any(|alias| alias == name));
    // A worker with other weights might load some other adapter of this name.
    let could_load = |view: &WorkerView| {
        let shares_weights = |models: &&Models| models.shares_weights_with(&view.info.models);
        !is_base && (!is_listed || families.values().any(shares_weights))
    };
    views
        .iter()
        .filter(|view| view.serving && !view.info.models.is_unknown())
        .filter_map(|view| {
            let checks = &view.worker.model_checks;
            if lists_it(view) {
                including_listers.then(|| checks.join(None, is_listed))
            } else {
                could_load(view).then(|| checks.join(Some(name), is_listed))
            }
        })
        .collect()
}
