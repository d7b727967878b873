//! Sorts the slots that can serve one model into sets, by the kind of leg that they can take.

use std::sync::Arc;

use foldhash::HashMap;

use super::{
    Member, Slot, SlotSet, WorkerId,
    groups::GroupKey,
    member::StaleMark,
    pairing::{self, TransferSettings},
    stale_pairs,
};
use crate::{config::Routing, role::Role};

pub(crate) struct EligibleSlots {
    /// The model's workers, including those that get no traffic now.
    pub members: Vec<Arc<Member>>,
    /// Prefill slots that have a partner.
    pub prefill: SlotSet,
    /// Slots that can serve a whole request with no transfer.
    pub standalone: SlotSet,
    /// Every serving slot.
    pub serving: SlotSet,
    /// This is empty unless the workers are in several groups.
    pub groups: Vec<GroupSlots>,
    partners: HashMap<PartnerKey, Arc<SlotSet>>,
    /// Why some prefill slot has no partner.
    pub pairing_problem: Option<String>,
}

/// The parts of `prefill` and `standalone` that are in one group.
pub(crate) struct GroupSlots {
    pub hash: u64,
    pub weight: f32,
    pub prefill: SlotSet,
    pub standalone: SlotSet,
}

/// Prefill slots with the same key have the same partners.
type PartnerKey = (Option<TransferSettings>, u64, GroupKey, Option<StaleMark>);

fn partner_key(slot: &Slot) -> PartnerKey {
    let member = &slot.member;
    (
        TransferSettings::of(member, slot.rank),
        member.family,
        member.group.key,
        member.stale_mark,
    )
}

fn split_by_group(
    prefill: &SlotSet,
    standalone: &SlotSet,
    flags: &Routing,
    previous: &[GroupSlots],
) -> Vec<GroupSlots> {
    let mut groups = HashMap::<_, (f32, [Vec<Slot>; 2])>::default();
    for (index, set) in [prefill, standalone].into_iter().enumerate() {
        for slot in &set.slots {
            let group = &slot.member.group;
            let (_, slots) = groups
                .entry(group.key.hash)
                .or_insert_with(|| (group.weight, Default::default()));
            slots[index].push(slot.clone());
        }
    }
    let groups = groups
        .into_iter()
        .map(|(hash, (weight, [prefill, standalone]))| {
            let old = previous.iter().find(|old| old.hash == hash);
            let set = |slots, old| SlotSet::new(slots, old).prepared(flags, old);
            GroupSlots {
                hash,
                weight,
                prefill: set(prefill, old.map(|old| &old.prefill)),
                standalone: set(standalone, old.map(|old| &old.standalone)),
            }
        });
    groups.collect()
}

impl EligibleSlots {
    pub(super) fn of(members: Vec<Arc<Member>>, flags: &Routing, previous: Option<&Self>) -> Self {
        let serving = || members.iter().filter(|member| member.serving);
        let serving_as = |role| serving().filter(move |member| member.worker.spec.role == role);

        let mut partners = HashMap::default();
        // Prefill slots with the same partners share one set, and so one round-robin counter.
        let mut sets: HashMap<Vec<WorkerId>, Arc<SlotSet>> = HashMap::default();
        let mut pairing_problem = None;
        let mut prefill = SlotSet::of(serving_as(Role::Prefill), previous.map(|old| &old.prefill));
        prefill.slots.retain(|slot| {
            let set = partners.entry(partner_key(slot)).or_insert_with(|| {
                let (compatible, incompatible): (Vec<_>, Vec<_>) = serving_as(Role::Decode)
                    .partition(|decode| pairing::problem(slot, decode).is_none());
                // A restart is the problem that the operator can least guess.
                let is_stale =
                    |decode: &&&Arc<Member>| stale_pairs::are_apart(&slot.member, decode);
                let closest = incompatible.iter().find(is_stale).or(incompatible.first());
                if let ([], Some(decode)) = (&compatible[..], closest) {
                    pairing_problem = pairing_problem.take().or(pairing::problem(slot, decode));
                }
                let ids = compatible.iter().map(|member| member.worker.id).collect();
                // If a set has split in two, only one of them may keep its counter.
                let is_free =
                    |old: &&SlotSet| sets.values().all(|set| !Arc::ptr_eq(&set.turn, &old.turn));
                let old = previous
                    .and_then(|old| old.partners_of(slot))
                    .filter(is_free);
                sets.entry(ids)
                    .or_insert_with(|| {
                        Arc::new(SlotSet::of(compatible.into_iter(), old).prepared(flags, old))
                    })
                    .clone()
            });
            !set.slots.is_empty()
        });

        let serves_alone = |member: &&Arc<Member>| {
            member.worker.spec.role != Role::Prefill && member.capabilities.serves_without_params
        };
        let old_standalone = previous.map(|old| &old.standalone);
        let standalone = SlotSet::of(serving().filter(serves_alone), old_standalone);
        let groups = match serving().any(|member| member.group.is_one_of_several) {
            true => split_by_group(
                &prefill,
                &standalone,
                flags,
                previous.map_or(&[], |old| &old.groups),
            ),
            false => Vec::new(),
        };
        Self {
            groups,
            prefill: prefill.prepared(flags, previous.map(|old| &old.prefill)),
            standalone: standalone.prepared(flags, old_standalone),
            serving: SlotSet::of(serving(), previous.map(|old| &old.serving)),
            members,
            partners,
            pairing_problem,
        }
    }

    /// The decode slots that can take a transfer from a prefill slot.
    pub fn partners_of(&self, prefill: &Slot) -> Option<&SlotSet> {
        self.partners.get(&partner_key(prefill)).map(|set| &**set)
    }

    pub fn with_role(&self, role: Role) -> impl Iterator<Item = &Arc<Member>> {
        self.members
            .iter()
            .filter(move |member| member.worker.spec.role == role)
    }

    pub fn serving_count(&self, role: Role) -> usize {
        self.with_role(role).filter(|member| member.serving).count()
    }

    /// Explains why no prefill slot has a partner. Clients see the text, so it names no address.
    pub fn why_no_pair(&self) -> String {
        let missing = [Role::Prefill, Role::Decode]
            .into_iter()
            .filter_map(|role| {
                let reason = self
                    .with_role(role)
                    .find_map(|member| member.unusable_reason());
                let detail = reason
                    .map(|reason| format!(" ({reason})"))
                    .unwrap_or_default();
                (self.serving_count(role) == 0)
                    .then(|| format!("no healthy {role} workers{detail}"))
            });
        self.pairing_problem
            .clone()
            .unwrap_or_else(|| missing.collect::<Vec<_>>().join(", "))
    }
}
