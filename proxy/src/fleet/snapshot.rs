//! An immutable view of the fleet, arranged for choosing slots. Shards read it without a lock.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{
    EligibleSlots, HealthStatus, Member, Worker, WorkerId,
    adapters::{self, PartialAdapters},
    member::describe_all,
};
use crate::config::{Config, Routing};

/// For this long after a model's last worker has left, its clients get 503 rather than 404. The
/// workers may be restarting, and a 503 tells clients to try again.
const REMEMBER_MODELS_FOR: Duration = Duration::from_secs(30 * 60);
const MAX_DEPARTED_MODELS: usize = 1024;

pub(crate) struct Snapshot {
    /// All workers, whatever they serve.
    pub all_models: Arc<EligibleSlots>,
    by_model: HashMap<String, Arc<EligibleSlots>>,
    partial_adapters: PartialAdapters,
    /// Models whose last worker has left, and until when they are remembered.
    departed_models: HashMap<String, Instant>,
    /// The workers whose models are unknown.
    unknown_models: Arc<EligibleSlots>,
    disaggregated: bool,
    decode_fallback: bool,
}

impl Snapshot {
    pub(super) fn build(workers: &[Arc<Worker>], config: &Config, previous: Option<&Self>) -> Self {
        let build_slots = |exclude_ejected| {
            EligibleSlots::of(
                describe_all(workers, &config.workers, exclude_ejected),
                &config.routing,
                previous.map(|old| &*old.all_models),
            )
        };
        let mut all_models = build_slots(true);
        // The healthy workers may be unable to pair, and then the ejected ones are better than
        // none.
        let is_left_out =
            |member: &Arc<Member>| member.health == HealthStatus::Ejected && !member.serving;
        if config.workers.disaggregated
            && all_models.prefill.slots.is_empty()
            && all_models.members.iter().any(is_left_out)
        {
            all_models = build_slots(false);
        }
        let all_models = Arc::new(all_models);
        let by_model = slots_by_model(&all_models, &config.routing, previous);
        let unknown_models = all_models
            .members
            .iter()
            .filter(|member| member.info.models.is_unknown());
        let is_partial = |name: &str| {
            by_model
                .get(name)
                .is_some_and(|slots| !Arc::ptr_eq(slots, &all_models))
        };
        Self {
            partial_adapters: PartialAdapters::of(&all_models.members, is_partial),
            departed_models: previous
                .map(|old| old.models_absent_from(&by_model))
                .unwrap_or_default(),
            unknown_models: Arc::new(EligibleSlots::of(
                unknown_models.cloned().collect(),
                &config.routing,
                previous.map(|old| &*old.unknown_models),
            )),
            by_model,
            all_models,
            disaggregated: config.workers.disaggregated,
            decode_fallback: config.routing.decode_fallback,
        }
    }

    fn models_absent_from(
        &self,
        present: &HashMap<String, Arc<EligibleSlots>>,
    ) -> HashMap<String, Instant> {
        let now = Instant::now();
        let served = self
            .members()
            .iter()
            .flat_map(|member| member.info.models.aliases());
        let already_departed = self
            .departed_models
            .iter()
            .map(|(name, &until)| (name, until));
        served
            .map(|name| (name, now + REMEMBER_MODELS_FOR))
            .chain(already_departed)
            .filter(|&(name, until)| until > now && !present.contains_key(name))
            .map(|(name, until)| (name.clone(), until))
            .take(MAX_DEPARTED_MODELS)
            .collect()
    }

    /// Returns the slots that may serve a model. A name that no worker lists may be an adapter that
    /// was just loaded or is loaded on demand, so it still goes to a worker, which serves it or
    /// answers 404.
    pub fn eligible_for(&self, model: Option<&str>) -> &EligibleSlots {
        let Some(model) = model else {
            return &self.all_models;
        };
        let has_departed = || {
            self.departed_models
                .get(model)
                .is_some_and(|&until| until > Instant::now())
        };
        match self.by_model.get(model) {
            Some(eligible) => eligible,
            None if has_departed() || self.why_unready(&self.unknown_models).is_none() => {
                &self.unknown_models
            }
            None => &self.all_models,
        }
    }

    pub fn is_listed(&self, model: &str) -> bool {
        self.by_model.contains_key(model)
    }

    /// Call this for each request. Now and then, it has the workers that lack the request's adapter
    /// asked for it, so that its requests do not all stay on the first workers that listed it.
    pub fn note_demand(&self, model: &str) {
        if self.partial_adapters.take_turn(model) {
            self.check_workers_without(model);
        }
    }

    /// Asks the workers that lack an adapter which others list. Each token is cancelled when one
    /// worker's answer is in the snapshot.
    pub fn check_workers_without(&self, adapter: &str) -> Vec<CancellationToken> {
        match self.partial_adapters.contains(adapter) {
            true => adapters::check_workers(self.members(), adapter, false),
            false => Vec::new(),
        }
    }

    /// The same for any name, and for every worker that lists it or could load it.
    pub fn check_all_workers(&self, model: &str) -> Vec<CancellationToken> {
        adapters::check_workers(self.members(), model, true)
    }

    pub fn members(&self) -> &[Arc<Member>] {
        &self.all_models.members
    }

    pub fn member(&self, id: WorkerId) -> Option<&Arc<Member>> {
        self.members().iter().find(|member| member.worker.id == id)
    }

    /// Why no request can be served, or `None` if one can. Clients see the text, so it names no
    /// address.
    pub fn unready_reason(&self) -> Option<String> {
        self.why_unready(&self.all_models)
    }

    pub fn why_unready(&self, eligible: &EligibleSlots) -> Option<String> {
        let can_serve_alone = !eligible.standalone.slots.is_empty();
        if !self.disaggregated {
            return (!can_serve_alone).then(|| "no healthy workers".to_owned());
        }
        let is_ready =
            !eligible.prefill.slots.is_empty() || (self.decode_fallback && can_serve_alone);
        (!is_ready).then(|| eligible.why_no_pair())
    }
}

/// Models with the same workers share one `EligibleSlots`, so a fleet with one model builds no
/// second one.
fn slots_by_model(
    all_models: &Arc<EligibleSlots>,
    flags: &Routing,
    previous: Option<&Snapshot>,
) -> HashMap<String, Arc<EligibleSlots>> {
    let (mut workers_by_model, mut unknown_models) =
        (HashMap::<&String, Vec<usize>>::new(), Vec::new());
    for (index, member) in all_models.members.iter().enumerate() {
        let models = &member.info.models;
        unknown_models.extend(models.is_unknown().then_some(index));
        models
            .names
            .iter()
            .for_each(|name| workers_by_model.entry(name).or_default().push(index));
    }

    let mut by_workers = HashMap::from([(
        (0..all_models.members.len()).collect::<Vec<_>>(),
        all_models.clone(),
    )]);
    let mut slots_for = |name: &String, mut indices: Vec<usize>| {
        indices.extend(&unknown_models);
        indices.sort_unstable();
        indices.dedup();
        let eligible = by_workers.entry(indices).or_insert_with_key(|indices| {
            let members: Vec<_> = indices
                .iter()
                .map(|&index| all_models.members[index].clone())
                .collect();
            let ids = |members: &[Arc<Member>]| {
                members
                    .iter()
                    .map(|member| member.worker.id)
                    .collect::<Vec<_>>()
            };
            // Reuse counters only from the same set of workers. Two sets that shared a round-robin
            // counter could each skip half of their slots.
            let old = previous.and_then(|old| {
                old.by_model
                    .get(name)
                    .filter(|eligible| !Arc::ptr_eq(eligible, &old.all_models))
            });
            let old = old.filter(|old| ids(&old.members) == ids(&members));
            Arc::new(EligibleSlots::of(members, flags, old.map(|old| &**old)))
        });
        eligible.clone()
    };
    workers_by_model
        .into_iter()
        .map(|(name, indices)| (name.clone(), slots_for(name, indices)))
        .collect()
}
