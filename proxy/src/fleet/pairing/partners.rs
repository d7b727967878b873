//! Gives each prefill slot its decode partners, and says why any worker has none.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::{
    Obstacle,
    rule::{self, Addressing},
};
use crate::{
    config::Routing,
    fleet::{GroupKey, Slot, SlotSet, WorkerId, WorkerView, snapshot::StaleMark},
    util::hash,
};

/// Prefill slots with the same key have the same partners.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PartnerKey {
    addressing: Option<Addressing>,
    family: u64,
    format: u64,
    group: GroupKey,
    stale_mark: Option<StaleMark>,
    /// Set for a worker that is on trial, or is the partner of one.
    trial: Option<WorkerId>,
}

#[derive(Default)]
pub(crate) struct Partners {
    sets: HashMap<PartnerKey, Arc<SlotSet>>,
    /// The one partner of each worker that is on trial.
    trials: Vec<(WorkerId, WorkerId)>,
    /// The serving workers of which some slot has no partner, in the order of the fleet.
    pub unpaired: Vec<(Arc<WorkerView>, Obstacle)>,
}

impl Partners {
    pub fn find(
        prefill: &[Slot],
        decode: &[&Arc<WorkerView>],
        flags: &Routing,
        previous: Option<&Self>,
    ) -> Self {
        let mut partners = Self::default();
        let mut kinds = HashSet::default();
        let has_sure_pair = prefill.iter().any(|slot| {
            let obstacle = |decode| rule::obstacle(&slot.view, slot.rank, decode);
            kinds.insert(partners.key(slot)) && decode.iter().any(|view| obstacle(view).is_none())
        });
        let obstacle = |slot: &Slot, decode: &WorkerView| {
            let obstacle = rule::obstacle(&slot.view, slot.rank, decode);
            obstacle.filter(|obstacle| has_sure_pair || !obstacle.is_only_a_doubt())
        };
        let can_pair = |slot: &Slot, decode: &WorkerView| obstacle(slot, decode).is_none();
        partners.trials = trials(prefill, decode, can_pair);

        // Prefill slots with the same partners share one set, and so one round-robin counter.
        let mut sets: HashMap<Vec<WorkerId>, Arc<SlotSet>> = HashMap::default();
        for slot in prefill {
            let key = partners.key(slot);
            if partners.sets.contains_key(&key) {
                continue;
            }
            let is_usable = |decode: &&Arc<WorkerView>| {
                can_pair(slot, decode) && partners.may_meet(&slot.view, decode)
            };
            let usable: Vec<_> = decode.iter().copied().filter(is_usable).collect();
            // If a set has split in two, only one of them may keep its counter.
            let is_free =
                |old: &&SlotSet| sets.values().all(|set| !Arc::ptr_eq(&set.turn, &old.turn));
            let old = previous.and_then(|old| old.of(slot)).filter(is_free);
            let ids = usable.iter().map(|view| view.worker.id).collect();
            let new = || Arc::new(SlotSet::of(usable.into_iter(), old).prepared(flags, old));
            let set = sets.entry(ids).or_insert_with(new);
            partners.sets.insert(key, set.clone());
        }

        let paired: HashSet<_> = sets.keys().flatten().collect();
        let mut unpaired = Vec::new();
        for slot in prefill.iter().filter(|slot| !partners.has_any(slot)) {
            let cause = closest(decode.iter().map(|decode| obstacle(slot, decode)));
            unpaired.extend(cause.map(|cause| (slot.view.clone(), cause)));
        }
        for &view in decode {
            if !paired.contains(&view.worker.id) {
                let cause = closest(prefill.iter().map(|slot| obstacle(slot, view)));
                unpaired.extend(cause.map(|cause| (view.clone(), cause)));
            }
        }
        let mut listed = HashSet::default();
        unpaired.retain(|(view, _)| listed.insert(view.worker.id));
        partners.unpaired = unpaired;
        partners
    }

    pub fn of(&self, prefill: &Slot) -> Option<&SlotSet> {
        self.sets.get(&self.key(prefill)).map(|set| &**set)
    }

    pub fn has_any(&self, prefill: &Slot) -> bool {
        self.of(prefill).is_some_and(|set| !set.slots.is_empty())
    }

    fn key(&self, slot: &Slot) -> PartnerKey {
        let (view, id) = (&slot.view, slot.worker().id);
        let is_in_trial = view.is_on_trial || self.trials.iter().any(|&(_, partner)| partner == id);
        PartnerKey {
            addressing: Addressing::of(view, slot.rank),
            family: view.family,
            format: view.format_hash,
            group: view.group.key,
            stale_mark: view.stale_mark,
            trial: is_in_trial.then_some(id),
        }
    }

    fn may_meet(&self, prefill: &WorkerView, decode: &WorkerView) -> bool {
        let allows = |own: &WorkerView, other: &WorkerView| {
            !own.is_on_trial || self.trials.contains(&(own.worker.id, other.worker.id))
        };
        allows(prefill, decode) && allows(decode, prefill)
    }
}

/// The obstacle to report, unless some candidate has none.
fn closest(obstacles: impl Iterator<Item = Option<Obstacle>>) -> Option<Obstacle> {
    let obstacles: Vec<_> = obstacles.collect::<Option<_>>()?;
    obstacles.into_iter().rev().max_by_key(Obstacle::interest)
}

/// Every daemon chooses alike. Two workers that have only each other's kind choose each other.
fn trials(
    prefill: &[Slot],
    decode: &[&Arc<WorkerView>],
    can_pair: impl Fn(&Slot, &WorkerView) -> bool,
) -> Vec<(WorkerId, WorkerId)> {
    let choose = |own: &WorkerView, others: &mut dyn Iterator<Item = &Arc<WorkerView>>| {
        let name = |view: &WorkerView| hash::of(view.worker.name.as_bytes());
        let partner = others.min_by_key(|other| (other.is_on_trial, name(own) ^ name(other)))?;
        Some((own.worker.id, partner.worker.id))
    };
    let mut trials = Vec::new();
    for slot in prefill {
        if slot.view.is_on_trial && slot.rank == 0 {
            let able = decode.iter().filter(|view| can_pair(slot, view));
            trials.extend(choose(&slot.view, &mut able.copied()));
        }
    }
    for view in decode.iter().filter(|view| view.is_on_trial) {
        let able = prefill.iter().filter(|slot| can_pair(slot, view));
        trials.extend(choose(view, &mut able.map(|slot| &slot.view)));
    }
    trials
}
