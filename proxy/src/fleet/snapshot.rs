//! The fleet at one moment, arranged for choosing slots. Shards read it without a lock.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{EligibleSlots, HealthStatus, Member, Worker, WorkerId, member::describe_all};
use crate::config::Config;

/// While a model's workers restart, its clients should hear 503 and try again, rather than 404.
const MISS_A_MODEL_FOR: Duration = Duration::from_secs(30 * 60);
const MAX_MISSED_MODELS: usize = 1024;

pub(crate) struct Snapshot {
    /// All workers, whatever they serve.
    pub all_models: Arc<EligibleSlots>,
    by_model: HashMap<String, Arc<EligibleSlots>>,
    /// Models whose last worker has left, and until when they are expected back.
    missed: HashMap<String, Instant>,
    /// The workers whose models are unknown.
    unlisted: Arc<EligibleSlots>,
    disaggregated: bool,
    decode_fallback: bool,
}

impl Snapshot {
    pub(super) fn build(workers: &[Arc<Worker>], config: &Config, previous: Option<&Self>) -> Self {
        let line_up = |heed_ejections| {
            EligibleSlots::of(
                describe_all(workers, &config.workers, heed_ejections),
                previous.map(|old| &*old.all_models),
            )
        };
        let mut all_models = line_up(true);
        // The workers that stand in for an ejected one may be unable to pair.
        let is_left_out =
            |member: &Arc<Member>| member.health == HealthStatus::Ejected && !member.serving;
        if config.workers.disaggregated
            && all_models.prefill.slots.is_empty()
            && all_models.members.iter().any(is_left_out)
        {
            all_models = line_up(false);
        }
        let all_models = Arc::new(all_models);
        let by_model = lineups_by_model(&all_models, previous);
        let unlisted = all_models
            .members
            .iter()
            .filter(|member| member.info.models.is_unknown());
        Self {
            missed: previous
                .map(|old| old.missed_among(&by_model))
                .unwrap_or_default(),
            unlisted: Arc::new(EligibleSlots::of(
                unlisted.cloned().collect(),
                previous.map(|old| &*old.unlisted),
            )),
            by_model,
            all_models,
            disaggregated: config.workers.disaggregated,
            decode_fallback: config.routing.decode_fallback,
        }
    }

    fn missed_among(
        &self,
        present: &HashMap<String, Arc<EligibleSlots>>,
    ) -> HashMap<String, Instant> {
        let now = Instant::now();
        let served = self
            .members()
            .iter()
            .flat_map(|member| member.info.models.aliases());
        let still_missed = self.missed.iter().map(|(name, &until)| (name, until));
        served
            .map(|name| (name, now + MISS_A_MODEL_FOR))
            .chain(still_missed)
            .filter(|&(name, until)| until > now && !present.contains_key(name))
            .map(|(name, until)| (name.clone(), until))
            .take(MAX_MISSED_MODELS)
            .collect()
    }

    /// A name that no worker lists may be an adapter that was just loaded, or one that a worker
    /// loads on demand. So it goes to a worker all the same, which serves it or gives its own 404.
    pub fn eligible_for(&self, model: Option<&str>) -> &EligibleSlots {
        let Some(model) = model else {
            return &self.all_models;
        };
        let is_missed = || {
            self.missed
                .get(model)
                .is_some_and(|&until| until > Instant::now())
        };
        match self.by_model.get(model) {
            Some(eligible) => eligible,
            None if is_missed() || self.why_unready(&self.unlisted).is_none() => &self.unlisted,
            None => &self.all_models,
        }
    }

    pub fn members(&self) -> &[Arc<Member>] {
        &self.all_models.members
    }

    pub fn member(&self, id: WorkerId) -> Option<&Arc<Member>> {
        self.members().iter().find(|member| member.worker.id == id)
    }

    /// Why no request can be served, or `None` if one can. It names no address.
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

/// Models with the same workers share one lineup, and a fleet with one model needs no other.
fn lineups_by_model(
    all_models: &Arc<EligibleSlots>,
    previous: Option<&Snapshot>,
) -> HashMap<String, Arc<EligibleSlots>> {
    let (mut listing, mut unlisted) = (HashMap::<&String, Vec<usize>>::new(), Vec::new());
    for (index, member) in all_models.members.iter().enumerate() {
        let models = &member.info.models;
        unlisted.extend(models.is_unknown().then_some(index));
        models
            .names
            .iter()
            .for_each(|name| listing.entry(name).or_default().push(index));
    }

    let mut lineups = HashMap::from([(
        (0..all_models.members.len()).collect::<Vec<_>>(),
        all_models.clone(),
    )]);
    let mut lineup_of = |name: &String, mut indices: Vec<usize>| {
        indices.extend(&unlisted);
        indices.sort_unstable();
        indices.dedup();
        let eligible = lineups.entry(indices).or_insert_with_key(|indices| {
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
            // Two lineups that shared their turns could each see only every other one.
            let old = previous.and_then(|old| {
                old.by_model
                    .get(name)
                    .filter(|eligible| !Arc::ptr_eq(eligible, &old.all_models))
            });
            let old = old.filter(|old| ids(&old.members) == ids(&members));
            Arc::new(EligibleSlots::of(members, old.map(|old| &**old)))
        });
        eligible.clone()
    };
    listing
        .into_iter()
        .map(|(name, indices)| (name.clone(), lineup_of(name, indices)))
        .collect()
}
