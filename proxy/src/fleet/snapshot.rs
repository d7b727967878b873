//! The fleet at one moment, arranged for choosing slots. Shards read it without a lock.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, atomic::AtomicUsize},
};

use super::{
    Abilities, Condition, Worker, WorkerId,
    pairing::{self, PrefillClass},
    ports,
};
use crate::{config::VllmVersion, role::Role};

pub(crate) struct Member {
    pub worker: Arc<Worker>,
    pub condition: Condition,
    pub abilities: Abilities,
    /// It gets traffic.
    pub serving: bool,
    /// It takes notify messages, and they can reach no other worker.
    pub notifiable: bool,
    pub warnings: Vec<String>,
}

/// One DP rank of one worker.
#[derive(Clone)]
pub(crate) struct Slot {
    pub member: Arc<Member>,
    pub rank: u16,
}

impl Slot {
    pub fn worker(&self) -> &Arc<Worker> {
        &self.member.worker
    }
}

/// Slots to choose among, with neighbours on different workers where possible.
#[derive(Default)]
pub(crate) struct SlotSet {
    pub slots: Vec<Slot>,
    /// Choices made so far, by all shards.
    pub turn: AtomicUsize,
}

impl SlotSet {
    fn of<'a>(members: impl Iterator<Item = &'a Arc<Member>>) -> Self {
        let mut slots = Vec::new();
        for member in members {
            let ranks = 0..member.worker.spec.dp_size;
            slots.extend(ranks.map(|rank| Slot {
                member: member.clone(),
                rank,
            }));
        }
        slots.sort_by_key(|slot| slot.rank);
        Self {
            slots,
            turn: AtomicUsize::new(0),
        }
    }
}

#[derive(Default)]
pub(crate) struct Snapshot {
    pub members: Vec<Arc<Member>>,
    /// Prefill slots that have a partner.
    pub prefill: SlotSet,
    /// Decode slots that can serve a request without a transfer.
    pub alone: SlotSet,
    /// Every serving slot.
    pub any: SlotSet,
    partners: HashMap<PrefillClass, Arc<SlotSet>>,
    /// Why some prefill slot has no partner.
    obstacle: Option<String>,
}

impl Snapshot {
    pub(super) fn build(workers: &[Arc<Worker>], assumed: Option<VllmVersion>) -> Self {
        let members = describe(workers, assumed);
        let serving = |role| {
            members
                .iter()
                .filter(move |m| m.serving && m.worker.spec.role == role)
        };

        let mut partners = HashMap::new();
        // Classes with the same partners share one set, so that they share its turns.
        let mut sets: HashMap<Vec<WorkerId>, Arc<SlotSet>> = HashMap::new();
        let mut obstacle = None;
        let mut prefill = SlotSet::of(serving(Role::Prefill));
        prefill.slots.retain(|slot| {
            let class = PrefillClass::of(&slot.member, slot.rank);
            let set = partners.entry(class).or_insert_with(|| {
                let (fit, unfit): (Vec<_>, Vec<_>) =
                    serving(Role::Decode).partition(|decode| class.obstacle(decode).is_none());
                if let ([], [decode, ..]) = (&fit[..], &unfit[..]) {
                    obstacle = obstacle.take().or(class.obstacle(decode));
                }
                let ids = fit.iter().map(|member| member.worker.id).collect();
                let set = sets
                    .entry(ids)
                    .or_insert_with(|| Arc::new(SlotSet::of(fit.into_iter())));
                set.clone()
            });
            !set.slots.is_empty()
        });

        Self {
            prefill,
            alone: SlotSet::of(serving(Role::Decode).filter(|m| m.abilities.serves_without_params)),
            any: SlotSet::of(members.iter().filter(|member| member.serving)),
            members,
            partners,
            obstacle,
        }
    }

    /// The decode slots that can take a transfer from a prefill slot.
    pub fn partners_of(&self, prefill: &Slot) -> Option<&SlotSet> {
        let class = PrefillClass::of(&prefill.member, prefill.rank);
        self.partners.get(&class).map(|set| &**set)
    }

    pub fn member(&self, id: WorkerId) -> Option<&Arc<Member>> {
        self.members.iter().find(|member| member.worker.id == id)
    }

    pub fn with_role(&self, role: Role) -> impl Iterator<Item = &Arc<Member>> {
        self.members
            .iter()
            .filter(move |member| member.worker.spec.role == role)
    }

    pub fn serving_count(&self, role: Role) -> usize {
        self.with_role(role).filter(|member| member.serving).count()
    }

    pub fn obstacle(&self) -> Option<&str> {
        self.obstacle.as_deref()
    }

    /// Why there is no usable pair, or `None` if there is one. It names no address.
    pub fn unready_reason(&self) -> Option<String> {
        if !self.prefill.slots.is_empty() {
            return None;
        }
        let missing = [Role::Prefill, Role::Decode]
            .into_iter()
            .filter_map(|role| {
                let defect = self
                    .with_role(role)
                    .find_map(|member| pairing::defect(member));
                let detail = defect
                    .map(|defect| format!(" ({defect})"))
                    .unwrap_or_default();
                (self.serving_count(role) == 0)
                    .then(|| format!("no healthy {role} workers{detail}"))
            });
        Some(
            self.obstacle
                .clone()
                .unwrap_or_else(|| missing.collect::<Vec<_>>().join(", ")),
        )
    }
}

fn describe(workers: &[Arc<Worker>], assumed: Option<VllmVersion>) -> Vec<Arc<Member>> {
    let specs: Vec<_> = workers.iter().map(|worker| &worker.spec).collect();
    let mut members = Vec::with_capacity(workers.len());
    for (worker, ports) in workers.iter().zip(ports::survey(&specs)) {
        let state = worker.state();
        let abilities = Abilities::of(
            assumed.or(state.identity.version),
            worker.spec.moriio.old_form,
        );
        let mut member = Member {
            worker: worker.clone(),
            condition: state.health.condition,
            abilities,
            serving: state.health.condition.answers(),
            notifiable: abilities.takes_notify_messages && !ports.notify_may_be_shared,
            warnings: ports.warnings,
        };
        // Its version is not known until it has answered.
        if let Some(defect) = pairing::defect(&member).filter(|_| member.serving) {
            member.serving = false;
            member.warnings.push(defect);
        }
        members.push(member);
    }

    // An ejected worker is left out only while another can do its job.
    let job = |member: &Member| (member.worker.spec.role, member.worker.spec.moriio.mode);
    let healthy = members
        .iter()
        .filter(|m| m.serving && m.condition == Condition::Healthy);
    let covered: HashSet<_> = healthy.map(job).collect();
    for member in &mut members {
        member.serving &= member.condition == Condition::Healthy || !covered.contains(&job(member));
    }
    members.into_iter().map(Arc::new).collect()
}
