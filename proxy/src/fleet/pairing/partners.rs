//! Gives each prefill slot its decode partners, and says why any worker has none.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::{
    groups::GroupKey,
    rule::{self, Addressing, Obstacle},
};
use crate::{
    config::Routing,
    fleet::{
        snapshot::{Slot, SlotSet, StaleMark, WorkerView},
        worker::WorkerId,
    },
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
        let first_of_kind = prefill
            .iter()
            .filter(|slot| kinds.insert(partners.key(slot)));
        let has_sure_pair = first_of_kind.into_iter().any(|slot| {
            decode
                .iter()
                .any(|decode| rule::obstacle(&slot.view, slot.rank, decode).is_none())
        });
        let obstacle = |slot: &Slot, decode: &WorkerView| {
            let obstacle = rule::obstacle(&slot.view, slot.rank, decode);
            obstacle.filter(|obstacle| has_sure_pair || !obstacle.is_only_a_doubt())
        };
        partners.trials = trials(prefill, decode, |slot, decode| {
            obstacle(slot, decode).is_none()
        });

        // Prefill slots with the same partners share one set, and so one round-robin counter.
        let mut sets: HashMap<Vec<WorkerId>, Arc<SlotSet>> = HashMap::default();
        for slot in prefill {
            let key = partners.key(slot);
            if partners.sets.contains_key(&key) {
                continue;
            }
            let is_usable = |decode: &&Arc<WorkerView>| {
                obstacle(slot, decode).is_none() && partners.may_meet(&slot.view, decode)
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
        let lone_prefill = prefill.iter().filter(|slot| !partners.has_any(slot));
        let lone_prefill = lone_prefill.map(|slot| {
            (
                &slot.view,
                closest(decode.iter().map(|decode| obstacle(slot, decode))),
            )
        });
        let lone_decode = decode
            .iter()
            .filter(|view| !paired.contains(&view.worker.id));
        let lone_decode = lone_decode.map(|&view| {
            (
                view,
                closest(prefill.iter().map(|slot| obstacle(slot, view))),
            )
        });
        let lone = lone_prefill.chain(lone_decode);
        let mut unpaired: Vec<_> = lone
            .filter_map(|(view, obstacle)| Some((view.clone(), obstacle?)))
            .collect();
        unpaired.dedup_by_key(|(view, _)| view.worker.id);
        Self {
            unpaired,
            ..partners
        }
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
    let new_prefill = prefill
        .iter()
        .filter(|slot| slot.view.is_on_trial && slot.rank == 0);
    let new_prefill = new_prefill.filter_map(|slot| {
        choose(
            &slot.view,
            &mut decode
                .iter()
                .copied()
                .filter(|decode| can_pair(slot, decode)),
        )
    });
    let new_decode = decode
        .iter()
        .filter(|view| view.is_on_trial)
        .filter_map(|view| {
            let able = prefill.iter().filter(|slot| can_pair(slot, view));
            choose(view, &mut able.map(|slot| &slot.view))
        });
    new_prefill.chain(new_decode).collect()
}
