//! The fleet at one moment, arranged for choosing slots. Shards read it without a lock.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, atomic::AtomicUsize},
};

use super::{
    Abilities, Condition, Duty, Identity, Worker, WorkerId,
    pairing::{self, Class},
    ports::{self, PortReport},
};
use crate::{
    config::{ConnectorName, Workers},
    role::Role,
};

pub(crate) struct Member {
    pub worker: Arc<Worker>,
    pub condition: Condition,
    pub duty: Duty,
    pub identity: Identity,
    pub abilities: Abilities,
    /// It gets traffic.
    pub serving: bool,
    /// It takes notify messages, and they can reach no other worker.
    pub notifiable: bool,
    /// Decode must be told which engine runs its prefill, so a rank serves only once that is known.
    pub needs_engines: bool,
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

    pub fn engine(&self) -> Option<&str> {
        self.member
            .identity
            .engines
            .get(usize::from(self.rank))?
            .as_deref()
    }
}

/// Slots to choose among, with neighbours on different workers where possible.
pub(crate) struct SlotSet {
    pub slots: Vec<Slot>,
    /// Choices made so far, by all shards. The next snapshot goes on with the same count.
    pub turn: Arc<AtomicUsize>,
}

impl SlotSet {
    fn of<'a>(members: impl Iterator<Item = &'a Arc<Member>>, previous: Option<&Self>) -> Self {
        let mut slots = Vec::new();
        for member in members {
            let ranks = (0..member.worker.spec.dp_size).map(|rank| Slot {
                member: member.clone(),
                rank,
            });
            slots.extend(ranks.filter(|slot| !member.needs_engines || slot.engine().is_some()));
        }
        slots.sort_by_key(|slot| slot.rank);
        Self {
            slots,
            turn: previous.map(|set| set.turn.clone()).unwrap_or_default(),
        }
    }
}

pub(crate) struct Snapshot {
    pub members: Vec<Arc<Member>>,
    /// Prefill slots that have a partner.
    pub prefill: SlotSet,
    /// Slots that can serve a whole request with no transfer.
    pub alone: SlotSet,
    /// Every serving slot.
    pub any: SlotSet,
    partners: HashMap<Option<Class>, Arc<SlotSet>>,
    /// Why some prefill slot has no partner.
    obstacle: Option<String>,
    disaggregated: bool,
}

impl Snapshot {
    pub(super) fn build(workers: &[Arc<Worker>], flags: &Workers, previous: Option<&Self>) -> Self {
        let snapshot = Self::arrange(describe_all(workers, flags, true), flags, previous);
        // The workers that stand in for an ejected one may be unable to pair.
        let is_left_out =
            |member: &Arc<Member>| member.condition == Condition::Ejected && !member.serving;
        match snapshot.unready_reason().is_some() && snapshot.members.iter().any(is_left_out) {
            true => Self::arrange(describe_all(workers, flags, false), flags, previous),
            false => snapshot,
        }
    }

    fn arrange(members: Vec<Arc<Member>>, flags: &Workers, previous: Option<&Self>) -> Self {
        let serving = || members.iter().filter(|member| member.serving);
        let serving_as = |role| serving().filter(move |member| member.worker.spec.role == role);

        let mut partners = HashMap::new();
        // Classes with the same partners share one set, so that they share its turns.
        let mut sets: HashMap<Vec<WorkerId>, Arc<SlotSet>> = HashMap::new();
        let mut obstacle = None;
        let mut prefill = SlotSet::of(serving_as(Role::Prefill), previous.map(|old| &old.prefill));
        prefill.slots.retain(|slot| {
            let class = Class::of(&slot.member, slot.rank);
            let set = partners.entry(class).or_insert_with(|| {
                let (fit, unfit): (Vec<_>, Vec<_>) = serving_as(Role::Decode)
                    .partition(|decode| pairing::obstacle(class, decode).is_none());
                if let ([], [decode, ..]) = (&fit[..], &unfit[..]) {
                    obstacle = obstacle.take().or(pairing::obstacle(class, decode));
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
            member.worker.spec.role != Role::Prefill && member.abilities.serves_without_params
        };
        Self {
            prefill,
            alone: SlotSet::of(
                serving().filter(serves_alone),
                previous.map(|old| &old.alone),
            ),
            any: SlotSet::of(serving(), previous.map(|old| &old.any)),
            members,
            partners,
            obstacle,
            disaggregated: flags.disaggregated,
        }
    }

    /// The decode slots that can take a transfer from a prefill slot.
    pub fn partners_of(&self, prefill: &Slot) -> Option<&SlotSet> {
        self.partners
            .get(&Class::of(&prefill.member, prefill.rank))
            .map(|set| &**set)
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

    /// Why no request can be served, or `None` if one can. It names no address.
    pub fn unready_reason(&self) -> Option<String> {
        if !self.disaggregated {
            return self
                .alone
                .slots
                .is_empty()
                .then(|| "no healthy workers".to_owned());
        }
        if !self.prefill.slots.is_empty() {
            return None;
        }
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
        Some(
            self.obstacle
                .clone()
                .unwrap_or_else(|| missing.collect::<Vec<_>>().join(", ")),
        )
    }
}

fn describe_all(
    workers: &[Arc<Worker>],
    flags: &Workers,
    heed_ejections: bool,
) -> Vec<Arc<Member>> {
    let specs: Vec<_> = workers.iter().map(|worker| &worker.spec).collect();
    let reports = workers.iter().zip(ports::survey(&specs));
    let mut members: Vec<_> = reports
        .map(|(worker, ports)| Member::describe(worker, ports, flags))
        .collect();

    // An ejected worker is left out only while another can do its job.
    let job = |member: &Member| (member.worker.spec.role, member.worker.spec.mode());
    let healthy = members
        .iter()
        .filter(|member| member.serving && member.condition == Condition::Healthy);
    let covered: HashSet<_> = healthy.map(job).collect();
    for member in members.iter_mut().filter(|_| heed_ejections) {
        member.serving &= member.condition == Condition::Healthy || !covered.contains(&job(member));
    }
    members.into_iter().map(Arc::new).collect()
}

impl Member {
    fn describe(worker: &Arc<Worker>, ports: PortReport, flags: &Workers) -> Self {
        let (spec, state) = (&worker.spec, worker.state());
        let abilities = Abilities::of(
            flags.assume_vllm_version.or(state.identity.version),
            spec.moriio.as_ref(),
        );
        let mut member = Self {
            worker: worker.clone(),
            condition: state.health.condition,
            duty: state.duty,
            identity: state.identity.clone(),
            abilities,
            serving: false,
            notifiable: abilities.takes_notify_messages && !ports.notify_is_unsafe,
            needs_engines: flags.kv_connector == ConnectorName::Mooncake
                && spec.role == Role::Prefill,
            warnings: ports.warnings,
        };
        let defect = member.defect();
        member.serving =
            member.condition.answers() && member.duty == Duty::Active && defect.is_none();
        member
            .warnings
            .extend(defect.into_iter().chain(member.doubts(flags)));
        member
    }

    /// Why it can serve nothing although it answers.
    fn defect(&self) -> Option<String> {
        if !self.condition.answers() {
            return None;
        }
        let mut engines = self
            .identity
            .engines
            .iter()
            .take(self.worker.spec.dp_size.into());
        match self.needs_engines && !engines.any(Option::is_some) {
            true => Some(
                "its Mooncake bootstrap server names no engine: check the port after its URL"
                    .to_owned(),
            ),
            false => pairing::defect(self),
        }
    }

    /// Flags that seem not to fit it.
    fn doubts(&self, flags: &Workers) -> impl Iterator<Item = String> + use<> {
        let (spec, engines) = (&self.worker.spec, self.identity.engines.len());
        let unused_ranks = (engines > spec.dp_size.into()).then(|| {
            format!(
                "it has {engines} DP ranks, of which {} get traffic: set --prefill-dp-size",
                spec.dp_size
            )
        });
        let moriio = spec.moriio.as_ref();
        let unnamed_nodes = moriio.and_then(|moriio| moriio.span.as_ref()).filter(|span| span.hosts.is_empty()).map(|_| {
            "its ranks span nodes that no --moriio-nodes names, so its peers' own remote_hosts setting must".to_owned()
        });
        let other_size = moriio
            .zip(flags.moriio_dp_size)
            .filter(|(moriio, expected)| moriio.dp_size != *expected)
            .map(|(moriio, expected)| {
                format!(
                    "it registered DP {}, which is used although --moriio-dp-size says {expected}",
                    moriio.dp_size
                )
            });
        [unused_ranks, unnamed_nodes, other_size]
            .into_iter()
            .flatten()
    }
}
