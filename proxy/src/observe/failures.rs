//! Remembers how requests have lately failed and for which models, so that the status can name both.

use std::sync::Mutex;

use tokio::time::Instant;

use crate::{error::Outcome, util::lock};

/// Beyond this many kinds, the one that was seen longest ago is forgotten.
const MAX_KINDS: usize = 16;

#[derive(Clone)]
pub(crate) struct FailureKind {
    /// As its worker names it. A request that was given no worker has none.
    pub model: Option<String>,
    pub outcome: Outcome,
    last_seen: Instant,
}

/// Written by one shard only.
#[derive(Default)]
pub(crate) struct RecentFailures(Mutex<Vec<FailureKind>>);

impl RecentFailures {
    pub fn note(&self, model: Option<&str>, outcome: Outcome) {
        let (mut kinds, now) = (lock(&self.0), Instant::now());
        let is_same =
            |kind: &&mut FailureKind| kind.outcome == outcome && kind.model.as_deref() == model;
        if let Some(kind) = kinds.iter_mut().find(is_same) {
            kind.last_seen = now;
            return;
        }
        if kinds.len() == MAX_KINDS {
            kinds.sort_unstable_by_key(|kind| kind.last_seen);
            kinds.remove(0);
        }
        kinds.push(FailureKind {
            model: model.map(str::to_owned),
            outcome,
            last_seen: now,
        });
    }

    pub fn since(&self, time: Instant) -> Vec<FailureKind> {
        let kinds = lock(&self.0);
        let recent = kinds.iter().filter(|kind| kind.last_seen >= time);
        recent.cloned().collect()
    }
}
