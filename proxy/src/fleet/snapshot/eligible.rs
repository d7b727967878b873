//! Sorts the slots that can serve one model into sets, by the kind of leg that they can take.

use std::sync::Arc;

use foldhash::HashMap;

use crate::{
    config::Routing,
    fleet::{
        Slot, SlotSet, WorkerView,
        pairing::{Obstacle, Partners},
    },
    role::Role,
};

pub(crate) struct EligibleSlots {
    /// The model's workers, including those that get no traffic now.
    pub views: Vec<Arc<WorkerView>>,
    /// Prefill slots that have a partner.
    pub prefill: SlotSet,
    /// Slots that can serve a whole request with no transfer.
    pub standalone: SlotSet,
    /// Every serving slot.
    pub serving: SlotSet,
    /// This is empty unless the workers are in several groups.
    pub groups: Vec<GroupSlots>,
    pub has_several_engines: bool,
    partners: Partners,
}

/// The parts of `prefill` and `standalone` that are in one group.
pub(crate) struct GroupSlots {
    pub hash: u64,
    pub weight: f32,
    pub prefill: SlotSet,
    pub standalone: SlotSet,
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
            let group = &slot.view.group;
            let (_, slots) = groups
                .entry(group.key.hash)
                .or_insert_with(|| (group.weight, Default::default()));
            slots[index].push(slot.clone());
        }
    }
    let mut split = Vec::new();
    for (hash, (weight, [prefill, standalone])) in groups {
        let old = previous.iter().find(|old| old.hash == hash);
        let set = |slots, old| SlotSet::new(slots, old).prepared(flags, old);
        split.push(GroupSlots {
            hash,
            weight,
            prefill: set(prefill, old.map(|old| &old.prefill)),
            standalone: set(standalone, old.map(|old| &old.standalone)),
        });
    }
    split
}

impl EligibleSlots {
    pub fn of(views: Vec<Arc<WorkerView>>, flags: &Routing, previous: Option<&Self>) -> Self {
        let serving = || views.iter().filter(|view| view.serving);
        let serving_as = |role| serving().filter(move |view| view.role() == role);

        let old_prefill = previous.map(|old| &old.prefill);
        let mut prefill = SlotSet::of(serving_as(Role::Prefill), old_prefill);
        let decode: Vec<_> = serving_as(Role::Decode).collect();
        let old_partners = previous.map(|old| &old.partners);
        let partners = Partners::find(&prefill.slots, &decode, flags, old_partners);
        prefill.slots.retain(|slot| partners.has_any(slot));

        let serves_alone = |view: &&Arc<WorkerView>| {
            view.role() != Role::Prefill && view.capabilities.serves_without_params
        };
        let old_standalone = previous.map(|old| &old.standalone);
        let standalone = SlotSet::of(serving().filter(serves_alone), old_standalone);
        let engine = serving().next().map(|view| view.worker.spec.engine);
        let has_several_engines = serving().any(|view| Some(view.worker.spec.engine) != engine);
        let groups = if has_several_engines || serving().any(|view| view.group.is_one_of_several) {
            let old_groups = previous.map_or(&[][..], |old| &old.groups);
            split_by_group(&prefill, &standalone, flags, old_groups)
        } else {
            Vec::new()
        };
        Self {
            groups,
            has_several_engines,
            prefill: prefill.prepared(flags, old_prefill),
            standalone: standalone.prepared(flags, old_standalone),
            serving: SlotSet::of(serving(), previous.map(|old| &old.serving)),
            views,
            partners,
        }
    }

    /// The decode slots that can take a transfer from a prefill slot.
    pub fn partners_of(&self, prefill: &Slot) -> Option<&SlotSet> {
        self.partners.of(prefill)
    }

    /// The serving workers that have no partner although the other role has workers, with the cause.
    pub fn unpaired(&self) -> &[(Arc<WorkerView>, Obstacle)] {
        &self.partners.unpaired
    }

    /// Why some prefill slot has no partner.
    pub fn pairing_problem(&self) -> Option<&Obstacle> {
        let (view, obstacle) = self.unpaired().first()?;
        (view.role() == Role::Prefill).then_some(obstacle)
    }

    pub fn with_role(&self, role: Role) -> impl Iterator<Item = &Arc<WorkerView>> {
        self.views.iter().filter(move |view| view.role() == role)
    }

    pub fn serving_count(&self, role: Role) -> usize {
        self.with_role(role).filter(|view| view.serving).count()
    }

    /// Explains why no prefill slot has a partner. Clients see the text, so it names no address.
    pub fn why_no_pair(&self) -> String {
        if let Some(obstacle) = self.pairing_problem() {
            return obstacle.to_string();
        }
        let mut missing = Vec::new();
        for role in [Role::Prefill, Role::Decode] {
            if self.serving_count(role) == 0 {
                let reason = self.with_role(role).find_map(|view| view.unusable_reason());
                let detail = reason.map_or_else(String::new, |reason| format!(" ({reason})"));
                missing.push(format!("no healthy {role} workers{detail}"));
            }
        }
        missing.join(", ")
    }
}
