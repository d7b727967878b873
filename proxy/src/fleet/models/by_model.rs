//! Finds the slots that serve each model and adapter.
//!
//! Workers may list hundreds of adapters each, and most of those are idle. So an adapter's slots
//! are sorted with the snapshot only if it was used lately, and otherwise when a request names it.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use foldhash::HashMap;
use tokio::time::Instant;

use crate::{
    config::Config,
    fleet::{EligibleSlots, WorkerView},
};

const RECENT: Duration = Duration::from_secs(60);

pub(crate) struct SlotsByModel {
    config: Arc<Config>,
    all: Arc<EligibleSlots>,
    /// `None` stands for all workers. Names with the same workers share one `Subset`.
    subsets: HashMap<String, Option<Arc<Subset>>>,
}

#[derive(Default)]
struct Subset {
    /// Positions in the list of all workers.
    indices: Vec<usize>,
    slots: OnceLock<EligibleSlots>,
    is_used: AtomicBool,
    /// When an earlier snapshot's subset for these workers was last found to be in use.
    last_used: OnceLock<Instant>,
}

impl SlotsByModel {
    pub fn of(all: Arc<EligibleSlots>, config: &Arc<Config>, previous: Option<&Self>) -> Self {
        let (mut listers, mut unknown) = (HashMap::<&String, Vec<usize>>::default(), Vec::new());
        for (index, view) in all.views.iter().enumerate() {
            let models = &view.info.models;
            unknown.extend(models.is_unknown().then_some(index));
            for name in models.names.iter() {
                listers.entry(name).or_default().push(index);
            }
        }
        let mut by_workers = HashMap::<Vec<usize>, _>::default();
        let subsets = listers.into_iter().map(|(name, mut indices)| {
            indices.extend(&unknown);
            indices.sort_unstable();
            indices.dedup();
            let subset = (indices.len() < all.views.len()).then(|| {
                let subset = by_workers.entry(indices).or_insert_with_key(|indices| {
                    Arc::new(Subset {
                        indices: indices.clone(),
                        ..Subset::default()
                    })
                });
                subset.clone()
            });
            (name.clone(), subset)
        });
        let fresh = Self {
            config: config.clone(),
            subsets: subsets.collect(),
            all: all.clone(),
        };
        previous.inspect(|previous| fresh.prepare_those_in_use(previous));
        fresh
    }

    fn prepare_those_in_use(&self, previous: &Self) {
        let now = Instant::now();
        for (name, subset) in &self.subsets {
            let (Some(subset), Some(Some(old))) = (subset, previous.subsets.get(name)) else {
                continue;
            };
            let is_used = old.is_used.load(Relaxed);
            let last_used = is_used.then_some(&now).or(old.last_used.get());
            if let Some(&last_used) = last_used.filter(|&&at| now < at + RECENT) {
                let _ = subset.last_used.set(last_used);
                self.slots_of(subset, old.slots.get());
            }
        }
    }

    fn slots_of<'a>(&self, subset: &'a Subset, old: Option<&EligibleSlots>) -> &'a EligibleSlots {
        subset.slots.get_or_init(|| {
            let indices = subset.indices.iter();
            let views: Vec<_> = indices
                .map(|&index| self.all.views[index].clone())
                .collect();
            // Reuse counters only from the same set of workers. Two sets that shared a round-robin
            // counter could each skip half of their slots.
            let id = |view: &Arc<WorkerView>| view.worker.id;
            let old = old.filter(|old| old.views.iter().map(id).eq(views.iter().map(id)));
            EligibleSlots::of(views, &self.config.routing, old)
        })
    }

    pub fn get(&self, name: &str) -> Option<&EligibleSlots> {
        let Some(subset) = self.subsets.get(name)? else {
            return Some(&self.all);
        };
        if !subset.is_used.load(Relaxed) {
            subset.is_used.store(true, Relaxed);
        }
        Some(self.slots_of(subset, None))
    }

    pub fn contains(&self, name: &str) -> bool {
        self.subsets.contains_key(name)
    }

    /// The names that some workers list and others do not.
    pub fn partial(&self) -> impl Iterator<Item = &String> {
        let partial = self.subsets.iter().filter(|(_, subset)| subset.is_some());
        partial.map(|(name, _)| name)
    }
}

#[cfg(test)]
mod tests {
    use crate::fleet::{models::list::Models, parts::Fleet};

    #[test]
    fn only_the_slots_of_adapters_in_use_are_sorted_with_the_snapshot() {
        let fleet = Fleet::example("", 3, 1);
        for (view, adapter) in fleet.snapshot().views().iter().zip(["a", "b", "c"]) {
            let list =
                format!(r#"{{"data": [{{"id": "m"}}, {{"id": "{adapter}", "parent": "m"}}]}}"#);
            fleet.learn(&view.worker, |info| {
                info.models = Models::read(list.as_bytes()).0
            });
        }
        fleet.published();
        let sorted = || {
            let snapshot = fleet.snapshot();
            let subsets = snapshot.by_model.subsets.values().flatten();
            subsets.filter_map(|subset| subset.slots.get()).count()
        };
        assert_eq!(sorted(), 0);
        let slots = fleet.snapshot().eligible_for(Some("b")).serving.slots.len();
        assert_eq!(slots, 1);
        for _ in 0..2 {
            fleet.published();
            assert_eq!(sorted(), 1);
        }
    }
}
