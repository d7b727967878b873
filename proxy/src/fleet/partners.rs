//! Gives each prefill slot its decode partners, and says why any worker has none.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::{
    Member, Slot, SlotSet, WorkerId,
    groups::GroupKey,
    member::StaleMark,
    pairing::{self, Addressing, Obstacle},
};
use crate::{config::Routing, hash};

/// Prefill slots with the same key have the same partners.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    addressing: Option<Addressing>,
    family: u64,
    format: u64,
    group: GroupKey,
    stale_mark: Option<StaleMark>,
    /// Set for a worker that is on trial, or is the partner of one.
    trial: Option<WorkerId>,
}

#[derive(Default)]
pub(super) struct Partners {
    sets: HashMap<Key, Arc<SlotSet>>,
    /// The one partner of each worker that is on trial.
    trials: Vec<(WorkerId, WorkerId)>,
    /// The serving workers of which some slot has no partner, in the order of the fleet.
    pub unpaired: Vec<(Arc<Member>, Obstacle)>,
}

impl Partners {
    pub fn find(
        prefill: &[Slot],
        decode: &[&Arc<Member>],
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
                .any(|decode| pairing::obstacle(&slot.member, slot.rank, decode).is_none())
        });
        let obstacle = |slot: &Slot, decode: &Member| {
            let obstacle = pairing::obstacle(&slot.member, slot.rank, decode);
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
            let is_usable = |decode: &&Arc<Member>| {
                obstacle(slot, decode).is_none() && partners.may_meet(&slot.member, decode)
            };
            let usable: Vec<_> = decode.iter().copied().filter(is_usable).collect();
            // If a set has split in two, only one of them may keep its counter.
            let is_free =
                |old: &&SlotSet| sets.values().all(|set| !Arc::ptr_eq(&set.turn, &old.turn));
            let old = previous.and_then(|old| old.of(slot)).filter(is_free);
            let ids = usable.iter().map(|member| member.worker.id).collect();
            let new = || Arc::new(SlotSet::of(usable.into_iter(), old).prepared(flags, old));
            let set = sets.entry(ids).or_insert_with(new);
            partners.sets.insert(key, set.clone());
        }

        let paired: HashSet<_> = sets.keys().flatten().collect();
        let lone_prefill = prefill.iter().filter(|slot| !partners.has_any(slot));
        let lone_prefill = lone_prefill.map(|slot| {
            (
                &slot.member,
                closest(decode.iter().map(|decode| obstacle(slot, decode))),
            )
        });
        let lone_decode = decode
            .iter()
            .filter(|member| !paired.contains(&member.worker.id));
        let lone_decode = lone_decode.map(|&member| {
            (
                member,
                closest(prefill.iter().map(|slot| obstacle(slot, member))),
            )
        });
        let lone = lone_prefill.chain(lone_decode);
        let mut unpaired: Vec<_> = lone
            .filter_map(|(member, obstacle)| Some((member.clone(), obstacle?)))
            .collect();
        unpaired.dedup_by_key(|(member, _)| member.worker.id);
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

    fn key(&self, slot: &Slot) -> Key {
        let (member, id) = (&slot.member, slot.worker().id);
        let is_in_trial =
            member.is_on_trial || self.trials.iter().any(|&(_, partner)| partner == id);
        Key {
            addressing: Addressing::of(member, slot.rank),
            family: member.family,
            format: member.format_hash,
            group: member.group.key,
            stale_mark: member.stale_mark,
            trial: is_in_trial.then_some(id),
        }
    }

    fn may_meet(&self, prefill: &Member, decode: &Member) -> bool {
        let allows = |own: &Member, other: &Member| {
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
    decode: &[&Arc<Member>],
    can_pair: impl Fn(&Slot, &Member) -> bool,
) -> Vec<(WorkerId, WorkerId)> {
    let choose = |own: &Member, others: &mut dyn Iterator<Item = &Arc<Member>>| {
        let name = |member: &Member| hash::of(member.worker.name.as_bytes());
        let partner = others.min_by_key(|other| (other.is_on_trial, name(own) ^ name(other)))?;
        Some((own.worker.id, partner.worker.id))
    };
    let new_prefill = prefill
        .iter()
        .filter(|slot| slot.member.is_on_trial && slot.rank == 0);
    let new_prefill = new_prefill.filter_map(|slot| {
        choose(
            &slot.member,
            &mut decode
                .iter()
                .copied()
                .filter(|decode| can_pair(slot, decode)),
        )
    });
    let new_decode = decode
        .iter()
        .filter(|member| member.is_on_trial)
        .filter_map(|member| {
            let able = prefill.iter().filter(|slot| can_pair(slot, member));
            choose(member, &mut able.map(|slot| &slot.member))
        });
    new_prefill.chain(new_decode).collect()
}
