//! An immutable view of the fleet, arranged for choosing slots. Shards read it without a lock.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::{
    config::Config,
    fleet::{
        EligibleSlots, HealthStatus, WorkerId, WorkerView,
        models::{PartialAdapters, SlotsByModel, adapters},
    },
};

/// For this long after a model's last worker has left, its clients get 503 rather than 404. The
/// workers may be restarting, and a 503 tells clients to try again.
const REMEMBER_MODELS_FOR: Duration = Duration::from_secs(30 * 60);
const MAX_DEPARTED_MODELS: usize = 1024;

pub(crate) struct Snapshot {
    /// All workers, whatever they serve.
    pub all_models: Arc<EligibleSlots>,
    pub by_model: SlotsByModel,
    partial_adapters: PartialAdapters,
    /// Models whose last worker has left, and until when they are remembered.
    departed_models: HashMap<String, Instant>,
    /// The workers whose models are unknown.
    unknown_models: Arc<EligibleSlots>,
    /// Whether the workers of some model are in several groups.
    pub has_groups: bool,
    /// The number of workers that this daemon probes itself.
    pub own_workers: usize,
    disaggregated: bool,
    decode_fallback: bool,
}

impl Snapshot {
    /// `describe` is told whether to leave out ejected workers.
    pub fn build(
        describe: impl Fn(bool) -> Vec<Arc<WorkerView>>,
        config: &Arc<Config>,
        previous: Option<&Self>,
    ) -> Self {
        let build_slots = |exclude_ejected| {
            let old = previous.map(|old| &*old.all_models);
            EligibleSlots::of(describe(exclude_ejected), &config.routing, old)
        };
        let mut all_models = build_slots(true);
        // The healthy workers may be unable to pair, and then the ejected ones are better than
        // none.
        let is_left_out =
            |view: &Arc<WorkerView>| view.health == HealthStatus::Ejected && !view.serving;
        if config.workers.disaggregated
            && all_models.prefill.slots.is_empty()
            && all_models.views.iter().any(is_left_out)
        {
            all_models = build_slots(false);
        }
        let all_models = Arc::new(all_models);
        let old_by_model = previous.map(|old| &old.by_model);
        let by_model = SlotsByModel::of(all_models.clone(), config, old_by_model);
        let views = all_models.views.iter();
        let unknown_models = views.clone().filter(|view| view.info.models.is_unknown());
        Self {
            has_groups: views.clone().any(|view| view.group.is_one_of_several),
            own_workers: views.filter(|view| !view.worker.is_remote()).count(),
            partial_adapters: PartialAdapters::of(&all_models.views, by_model.partial()),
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

    fn models_absent_from(&self, present: &SlotsByModel) -> HashMap<String, Instant> {
        let now = Instant::now();
        let views = self.views().iter();
        let served = views.flat_map(|view| view.info.models.aliases());
        let departed = self.departed_models.iter();
        served
            .map(|name| (name, now + REMEMBER_MODELS_FOR))
            .chain(departed.map(|(name, &until)| (name, until)))
            .filter(|&(name, until)| until > now && !present.contains(name))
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
        self.by_model.contains(model)
    }

    /// Call this for each request. Now and then, it has the workers that lack the request's adapter
    /// asked for it, so that its requests do not all stay on the first workers that listed it.
    pub fn note_demand(&self, model: &str) {
        if self.partial_adapters.take_turn(model) {
            self.check_workers_without(model);
        }
    }

    /// Call this for each request that a worker has served. If no worker lists its model, that was an
    /// adapter which is loaded on demand, and the others are asked for it before more requests come.
    pub fn note_served(&self, model: &str) {
        if !self.is_listed(model) && self.partial_adapters.take_turn_for_unlisted() {
            self.check_all_workers(model);
        }
    }

    /// Asks the workers that lack an adapter which others list. Each token is cancelled when one
    /// worker's answer is in the snapshot.
    pub fn check_workers_without(&self, adapter: &str) -> Vec<CancellationToken> {
        if self.partial_adapters.contains(adapter) {
            adapters::check_workers(self.views(), adapter, false)
        } else {
            Vec::new()
        }
    }

    /// The same for any name, and for every worker that lists it or could load it.
    pub fn check_all_workers(&self, model: &str) -> Vec<CancellationToken> {
        adapters::check_workers(self.views(), model, true)
    }

    pub fn views(&self) -> &[Arc<WorkerView>] {
        &self.all_models.views
    }

    pub fn view(&self, id: WorkerId) -> Option<&Arc<WorkerView>> {
        self.views().iter().find(|view| view.worker.id == id)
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
