//! The slots that can serve one model, arranged by what they can be asked to do.

use std::{collections::HashMap, sync::Arc};

use super::{
    Member, Slot, SlotSet, WorkerId,
    pairing::{self, Class},
};
use crate::role::Role;

pub(crate) struct EligibleSlots {
    /// Those that do not serve now are here too.
    pub members: Vec<Arc<Member>>,
    /// Prefill slots that have a partner.
    pub prefill: SlotSet,
    /// Slots that can serve a whole request with no transfer.
    pub standalone: SlotSet,
    /// Every serving slot.
    pub serving: SlotSet,
    partners: HashMap<(Option<Class>, u64), Arc<SlotSet>>,
    /// Why some prefill slot has no partner.
    pub pairing_problem: Option<String>,
}

/// Prefill slots with the same key have the same partners.
fn partner_key(slot: &Slot) -> (Option<Class>, u64) {
    (Class::of(&slot.member, slot.rank), slot.member.family)
}

impl EligibleSlots {
    pub(super) fn of(members: Vec<Arc<Member>>, previous: Option<&Self>) -> Self {
        let serving = || members.iter().filter(|member| member.serving);
        let serving_as = |role| serving().filter(move |member| member.worker.spec.role == role);

        let mut partners = HashMap::new();
        // Classes with the same partners share one set, so that they share its turns.
        let mut sets: HashMap<Vec<WorkerId>, Arc<SlotSet>> = HashMap::new();
        let mut pairing_problem = None;
        let mut prefill = SlotSet::of(serving_as(Role::Prefill), previous.map(|old| &old.prefill));
        prefill.slots.retain(|slot| {
            let set = partners.entry(partner_key(slot)).or_insert_with(|| {
                let (fit, unfit): (Vec<_>, Vec<_>) = serving_as(Role::Decode)
                    .partition(|decode| pairing::obstacle(slot, decode).is_none());
                if let ([], [decode, ..]) = (&fit[..], &unfit[..]) {
                    pairing_problem = pairing_problem.take().or(pairing::obstacle(slot, decode));
                }
                let ids = fit.iter().map(|member| member.worker.id).collect();
                // Where one set has become two, only one of them keeps its count.
                let is_free =
                    |old: &&SlotSet| sets.values().all(|set| !Arc::ptr_eq(&set.turn, &old.turn));
                let old = previous
                    .and_then(|old| old.partners_of(slot))
                    .filter(is_free);
                sets.entry(ids)
                    .or_insert_with(|| Arc::new(SlotSet::of(fit.into_iter(), old)))
                    .clone()
            });
            !set.slots.is_empty()
        });

        let serves_alone = |member: &&Arc<Member>| {
            member.worker.spec.role != Role::Prefill && member.capabilities.serves_without_params
        };
        Self {
            prefill,
            standalone: SlotSet::of(
                serving().filter(serves_alone),
                previous.map(|old| &old.standalone),
            ),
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

    /// Why there is no pair. It names no address.
    pub fn why_no_pair(&self) -> String {
        let missing = [Role::Prefill, Role::Decode]
            .into_iter()
            .filter_map(|role| {
                let defect = self.with_role(role).find_map(|member| member.defect());
                let detail = defect
                    .map(|defect| format!(" ({defect})"))
                    .unwrap_or_default();
                (self.serving_count(role) == 0)
                    .then(|| format!("no healthy {role} workers{detail}"))
            });
        self.pairing_problem
            .clone()
            .unwrap_or_else(|| missing.collect::<Vec<_>>().join(", "))
    }
}
