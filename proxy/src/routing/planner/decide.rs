//! The planner's rules. They decide what kind of plan a request gets, and leave the choice among
//! equal slots to the routing policies.

use std::{collections::HashSet, sync::Arc};

use arc_swap::ArcSwap;

use super::{
    Advice, Chosen, History, Need, NextStep, Offer, Plan, PlanRequest, PlannedLeg, TextRequest,
    TransferPlan, groups, transfer::TransferRules,
};
use crate::{
    body::{Api, DecodeOnlyReason},
    config::{Config, EngineName},
    connector::{Connector, Pair, WorkerMark},
    engine,
    engine::capabilities::NEEDS_BASELINE,
    error::Error,
    fleet::{Cost, Demand, EligibleSlots, Slot, SlotSet, Snapshot, WorkerId, WorkerView},
    role::Role,
    routing::{self, Placement, PlacementRequest, Reason, Router},
};

/// Longer than any id of ours or of vLLM's.
const MAX_RESPONSE_ID: usize = 1024;

/// All shards share one planner, and so one memory of prefixes and sessions.
pub(crate) struct Planner {
    pub(super) config: ArcSwap<Config>,
    /// For the flags that no reload changes, as this is quicker to read.
    pub(super) fixed: Arc<Config>,
    /// By engine.
    connectors: [&'static dyn Connector; EngineName::ALL.len()],
    pub router: Router,
}

impl Planner {
    pub fn new(config: Arc<Config>) -> Self {
        Self {
            connectors: EngineName::ALL.map(|name| engine::named(name).connector(&config)),
            router: Router::new(&config.routing),
            fixed: config.clone(),
            config: config.into(),
        }
    }

    pub fn connector(&self, prefill: &Slot) -> &'static dyn Connector {
        self.connectors[prefill.worker().spec.engine as usize]
    }

    pub fn reconfigure(&self, config: &Arc<Config>) {
        self.config.store(config.clone());
        self.router.flags.store(config.routing.clone().into());
    }

    /// `tokens` is the prompt's length.
    pub fn rules_for<'a>(
        &'a self,
        text: TextRequest<'a>,
        tokens: u64,
        history: &'a History,
    ) -> TransferRules<'a> {
        TransferRules {
            planner: self,
            text,
            tokens,
            history,
            attention: 0.0,
        }
    }

    /// Another decode slot for a prompt that prefill has just computed, if the planned one has filled up meanwhile.
    pub fn replace_decode(
        &self,
        request: &PlanRequest<'_>,
        snapshot: &Snapshot,
        history: &History,
        pair: &Pair,
    ) -> Option<PlannedLeg> {
        let (Need::Generation(text), Some(demand)) = (request.need, request.advice.demand) else {
            return None;
        };
        let rules = self.rules_for(text, demand.context, history);
        let broken = pair
            .prefill
            .worker()
            .failed_pairs
            .to_avoid(&self.config.load().breaker);
        let suits = |slot: &Slot| {
            slot.load.hash != pair.decode.load.hash
                && !rules.warms_decode(&pair.prefill, slot)
                && history.is_untried(slot)
                && !broken.contains(&slot.worker().id)
                && rules.why_not(Offer::Pair(&pair.prefill, slot)).is_none()
        };
        let partners = snapshot
            .eligible_for(request.placement.model.as_deref())
            .partners_of(&pair.prefill)?;
        // The move gains only if the other slot can run the request at once, so it gets no spare sequences.
        let demand = Demand {
            higher_priorities: demand.higher_priorities.max(1),
            ..demand
        };
        Some(PlannedLeg {
            placement: idlest_with_room(partners, &demand, suits)?,
            cost: decode_cost(demand.context),
        })
    }

    pub fn plan(
        &self,
        request: &PlanRequest<'_>,
        snapshot: &Snapshot,
        history: &History,
    ) -> Result<NextStep, Error> {
        let (placement, router) = (&request.placement, &self.router);
        let eligible = snapshot.eligible_for(placement.model.as_deref());
        let uses_engine = matches!(request.need, Need::Generation(_) | Need::OneEngine { .. });
        let needs_pair =
            self.fixed.workers.disaggregated && matches!(request.need, Need::Generation(_));
        let group = uses_engine
            .then(|| groups::choose(router, eligible, request, history, needs_pair))
            .flatten();
        if group.is_none() && uses_engine && !groups::are_all_as_asked(eligible, placement) {
            return Err(Error::Unavailable(
                "the group that X-Pdproxy-Group names cannot serve this request".into(),
            ));
        }
        if group.is_none() && !groups::may_use_any(eligible, history) {
            return Err(Error::Unavailable(
                "no worker with the same weights is left".into(),
            ));
        }
        if !groups::serves_api(group, eligible, request.need) {
            return Err(Error::NotFound);
        }
        // Workers that pair across roots have their prefill and their decode slots in two groups.
        let standalone = group
            .filter(|group| !group.standalone.slots.is_empty() || group.prefill.needs_transfer)
            .map(|group| &group.standalone);
        let decision = Decision {
            planner: self,
            request: placement,
            snapshot,
            eligible,
            prefill: group.map_or(&eligible.prefill, |group| &group.prefill),
            standalone: standalone.unwrap_or(&eligible.standalone),
            history,
            advice: &request.advice,
            chosen: request.advice.chosen.take(),
        };
        let step = decision.serve(request.need)?;
        if let NextStep::Attempt(plan) = &step
            && uses_engine
            && is_for_other_model(plan.first_slot(), placement, snapshot)
        {
            plan.placements()
                .for_each(|placement| router.retract(placement));
            return Err(Error::NoSuchModel);
        }
        // A retry may use another group, but one failure does not move the session.
        if let NextStep::Attempt(plan) = &step
            && uses_engine
            && !eligible.groups.is_empty()
            && history.failed.is_empty()
            && history.group.is_none()
            && placement.group.is_none()
        {
            let group = plan.first_slot().view.group.key.hash;
            router
                .sessions
                .keep_in_group(placement, group, &router.changes);
        }
        Ok(step)
    }
}

/// Whether a worker that answers to any name would get a request that may be meant for another model.
fn is_for_other_model(slot: &Slot, request: &PlacementRequest<'_>, snapshot: &Snapshot) -> bool {
    let is_other =
        |view: &Arc<WorkerView>| !view.info.models.shares_weights_with(&slot.view.info.models);
    !slot.view.capabilities.checks_model
        && request
            .model
            .as_deref()
            .is_some_and(|name| !snapshot.is_listed(name))
        && snapshot.views().iter().any(is_other)
}

/// The inputs of one call to [`Planner::plan`].
struct Decision<'a> {
    planner: &'a Planner,
    request: &'a PlacementRequest<'a>,
    snapshot: &'a Snapshot,
    /// The slots that serve the request's model.
    eligible: &'a EligibleSlots,
    /// The parts of those that are in the request's group.
    prefill: &'a SlotSet,
    standalone: &'a SlotSet,
    history: &'a History,
    advice: &'a Advice,
    chosen: Option<Chosen>,
}

impl Decision<'_> {
    fn serve(&self, need: Need<'_>) -> Result<NextStep, Error> {
        match need {
            Need::Generation(text) => self.generation(text),
            Need::OneEngine { tokens } => {
                let placement = self.one_engine("this route")?;
                Ok(single(placement, decode_cost(tokens), None))
            }
            Need::AnyWorker => {
                let placement = routing::in_turn(&self.eligible.serving, &self.history.failed);
                let placement = placement.ok_or_else(no_workers)?;
                Ok(single(placement, Cost::default(), None))
            }
            Need::StoredResponse(id) => Ok(match self.storing_worker(id) {
                Some(placement) => single(placement, Cost::default(), None),
                None => self.find_stored(id)?,
            }),
        }
    }

    fn generation(&self, text: TextRequest<'_>) -> Result<NextStep, Error> {
        if !self.planner.fixed.workers.disaggregated {
            return self.without_transfer(text, None);
        }
        let tokens = self.request.prompt.tokens;
        let rules = &TransferRules {
            attention: self.advice.attention,
            ..self.planner.rules_for(text, tokens, self.history)
        };
        if let Some(step) = self.redirect(rules).or_else(|| self.move_with_kv(rules)) {
            return Ok(step);
        }
        if let Some(reason) = rules.why_not(Offer::Fleet {
            eligible: self.eligible,
            prefill: self.prefill,
            standalone: self.standalone,
        }) {
            return self.without_transfer(text, Some(reason));
        }
        if let Some(Chosen::Alone(chosen)) = &self.chosen
            && let Some(placement) = still_in(self.standalone, chosen)
        {
            return Ok(self.alone_on(placement, text, Some(DecodeOnlyReason::CachedOnDecode)));
        }
        if let Some(alone) = self.decode_that_lacks_little(rules) {
            return Ok(alone);
        }
        let no_pair = || {
            let why = self.eligible.why_no_pair();
            Error::Unavailable(format!("no usable prefill/decode pair: {why}"))
        };
        let prefill = self.place_prefill(rules, &[]).ok_or_else(no_pair)?;
        let decode = self.partner_of(&prefill.slot, &[]).ok_or_else(no_pair)?;
        let Some(reason) = self.retract_if_unsuited(rules, &prefill, &decode.placement) else {
            let prefix = self
                .advice
                .fetch
                .take()
                .and_then(|advice| rules.fetch(*advice, &prefill));
            let plan = TransferPlan {
                prefix,
                ..rules.transfer(prefill, decode)
            };
            return Ok(NextStep::Attempt(Plan::Transfer(plan)));
        };
        match self.other_pair(rules, &prefill.slot, &decode.placement.slot) {
            Some(transfer) => Ok(transfer),
            None => self.without_transfer(text, Some(reason)),
        }
    }

    fn retract_if_unsuited(
        &self,
        rules: &TransferRules<'_>,
        prefill: &Placement,
        decode: &Placement,
    ) -> Option<DecodeOnlyReason> {
        let reason = rules.why_not(Offer::Pair(&prefill.slot, &decode.slot))?;
        self.planner.router.retract(prefill);
        self.planner.router.retract(decode);
        Some(reason)
    }

    /// One worker with an odd template or length limit must not cost the others their transfers.
    fn other_pair(
        &self,
        rules: &TransferRules<'_>,
        first_prefill: &Slot,
        first_decode: &Slot,
    ) -> Option<NextStep> {
        let suit = |from: &Slot, to: &Slot| rules.why_not(Offer::Pair(from, to)).is_none();
        let mut partners = self.eligible.partners_of(first_prefill)?.slots.iter();
        let model = partners.find(|decode| suit(first_prefill, decode));
        let model = model.unwrap_or(first_decode);
        let avoid = unsuited_in(self.prefill, |prefill| suit(prefill, model))?;
        let prefill = self.place_prefill(rules, &avoid)?;
        let partners = self.eligible.partners_of(&prefill.slot);
        let avoid = partners.and_then(|set| unsuited_in(set, |decode| suit(&prefill.slot, decode)));
        let Some(decode) = avoid.and_then(|avoid| self.partner_of(&prefill.slot, &avoid)) else {
            self.planner.router.retract(&prefill);
            return None;
        };
        let reason = self.retract_if_unsuited(rules, &prefill, &decode.placement);
        reason.is_none().then(|| rules.plan(prefill, decode))
    }

    /// The policy's choice of a decode slot serves alone, if it lacks less than `--min-prefill-tokens`.
    fn decode_that_lacks_little(&self, rules: &TransferRules<'_>) -> Option<NextStep> {
        if self.planner.fixed.routing.min_prefill_tokens == 0 {
            return None;
        }
        let (router, set) = (&self.planner.router, self.standalone);
        // The policy is asked only if some slot has enough.
        rules.why_not(Offer::DecodeWith(router.most_cached(set, self.request)))?;
        let placement = self.place(set)?;
        let Some(reason) = rules.why_not(Offer::DecodeWith(placement.cached)) else {
            router.retract(&placement);
            return None;
        };
        Some(self.alone_on(placement, rules.text, Some(reason)))
    }

    /// Chooses a slot with an unpinned rank only if no other is left.
    fn place_prefill(&self, rules: &TransferRules<'_>, unsuited: &[WorkerId]) -> Option<Placement> {
        let slots = &self.prefill.slots;
        let mut avoid = [&self.history.failed, unsuited].concat();
        if matches!(rules.text.api, Api::Responses | Api::Generate) {
            let unpinned = slots.iter().filter(|slot| rules.has_unpinned_rank(slot));
            avoid.extend(unpinned.map(|slot| slot.worker().id));
        }
        if let Some(Chosen::Prefill(chosen)) = &self.chosen
            && !avoid.contains(&chosen.slot.worker().id)
            && let Some(mut placement) = still_in(self.prefill, chosen)
        {
            self.planner.router.record(&mut placement, self.request);
            return Some(placement);
        }
        let mut doubted = self.history.suspected.clone();
        if !self.history.failed.is_empty() {
            let stranded = slots.iter().filter(|slot| !self.has_untried_partner(slot));
            let stranded: HashSet<_> = stranded.map(|slot| slot.worker().id).collect();
            doubted.extend(stranded);
        }
        self.place_avoiding(self.prefill, &avoid, &doubted)
    }

    fn has_untried_partner(&self, prefill: &Slot) -> bool {
        self.history.has_untried_partner(prefill, self.eligible)
    }

    /// Saves a second prefill when the first one's decode worker could not be reached.
    fn redirect(&self, rules: &TransferRules<'_>) -> Option<NextStep> {
        let prefill = self.history.prefilled_on.as_ref()?;
        // Another group may have a decode worker that has not failed, though this one has none.
        let mut others = self.eligible.prefill.slots.iter();
        if !self.has_untried_partner(prefill) && others.any(|slot| self.has_untried_partner(slot)) {
            return None;
        }
        let decode = self.partner_of(prefill, &[])?;
        let pair = Offer::Pair(prefill, &decode.placement.slot);
        if rules.why_not(pair).is_some() {
            self.planner.router.retract(&decode.placement);
            return None;
        }
        Some(rules.redirect(prefill, decode))
    }

    /// Has another decode slot fetch a running sequence, so that nobody computes it again.
    fn move_with_kv(&self, rules: &TransferRules<'_>) -> Option<NextStep> {
        let source = self.history.moves_from.as_ref()?;
        let suits = |to: &Slot| {
            self.history.decode_only.is_none()
                && self.history.is_untried(to)
                && rules.can_fetch(source, to)
        };
        let placement =
            self.place_avoiding(self.standalone, &unsuited_in(self.standalone, suits)?, &[])?;
        if !suits(&placement.slot) {
            self.planner.router.retract(&placement);
            return None;
        }
        let to = PlannedLeg {
            placement,
            cost: decode_cost(rules.tokens),
        };
        Some(NextStep::Attempt(Plan::Transfer(
            rules.transfer_from(source, to),
        )))
    }

    fn partner_of(&self, prefill: &Slot, unsuited: &[WorkerId]) -> Option<PlannedLeg> {
        let avoid = [&self.history.failed, unsuited].concat();
        let partners = self.eligible.partners_of(prefill)?;
        let breaker = &self.planner.config.load().breaker;
        let broken_pairs = prefill.worker().failed_pairs.to_avoid(breaker);
        let placement = self.place_avoiding(partners, &avoid, &broken_pairs)?;
        Some(PlannedLeg {
            placement: self.unless_full(placement, partners, &[&avoid, &broken_pairs]),
            cost: decode_cost(self.request.prompt.tokens),
        })
    }

    /// The scheduler has found room on some decode slot, but the policy may have chosen another.
    fn unless_full(&self, placement: Placement, set: &SlotSet, avoid: &[&[WorkerId]]) -> Placement {
        let is_full = |demand: &Demand| placement.slot.load.room_for(demand) == 0;
        let suits = |slot: &Slot| {
            !avoid
                .iter()
                .any(|workers| workers.contains(&slot.worker().id))
        };
        let demand = self.advice.demand.filter(is_full);
        let Some(other) = demand.and_then(|demand| idlest_with_room(set, &demand, suits)) else {
            return placement;
        };
        self.planner.router.retract(&placement);
        other
    }

    /// `reason` is `None` in a fleet that is not disaggregated.
    fn without_transfer(
        &self,
        text: TextRequest<'_>,
        reason: Option<DecodeOnlyReason>,
    ) -> Result<NextStep, Error> {
        let what = reason.map_or("a request", DecodeOnlyReason::describe);
        if self.prefill.needs_transfer && self.standalone.slots.is_empty() {
            let placement = text
                .suits_prefill_alone()
                .then(|| self.place(self.prefill))
                .flatten();
            return Ok(self.alone_on(placement.ok_or_else(|| needs_transfer(what))?, text, reason));
        }
        let placement = match text.previous_response {
            None => self.one_engine(what)?,
            Some(id) => match self.storing_worker(id) {
                None => return self.find_stored(id),
                Some(found) if found.slot.view.capabilities.serves_without_params => found,
                Some(_) => return Err(too_old_for(what)),
            },
        };
        Ok(self.alone_on(placement, text, reason))
    }

    fn alone_on(
        &self,
        placement: Placement,
        text: TextRequest<'_>,
        reason: Option<DecodeOnlyReason>,
    ) -> NextStep {
        let tokens = self.request.prompt.tokens;
        let mut cost = decode_cost(tokens);
        // Only a stream shows when its prompt is done. Counting any other request's prompt to its
        // end would overstate the load, as most of that time is spent decoding.
        if text.streams {
            cost.uncached = tokens.saturating_sub(placement.cached);
        }
        single(placement, cost, reason)
    }

    /// Chooses a slot that can serve a whole request. `what` names the request in the error.
    fn one_engine(&self, what: &str) -> Result<Placement, Error> {
        let eligible = self.eligible;
        let placement = self.place(self.standalone);
        let placement = placement
            .map(|placement| self.unless_full(placement, self.standalone, &[&self.history.failed]));
        placement.ok_or_else(|| {
            let mut decode = eligible.with_role(Role::Decode);
            if eligible.serving_count(Role::Decode) == 0 {
                Error::Unavailable(self.snapshot.why_unready(eligible).unwrap_or_default())
            } else if decode.any(|view| view.capabilities.serves_without_params) {
                Error::Unavailable(format!("no decode worker that can serve {what} is healthy"))
            } else if self.prefill.needs_transfer {
                needs_transfer(what)
            } else {
                too_old_for(what)
            }
        })
    }

    /// A response lives in one API server's memory. That worker is therefore chosen even while it
    /// is drained or failing. An id that the proxy made names the worker.
    fn storing_worker(&self, id: &str) -> Option<Placement> {
        let view = self.history.stored_on.as_ref().or_else(|| {
            let mark = WorkerMark::in_response_id(id)?;
            self.snapshot.views().iter().find(|view| {
                view.worker.spec.role != Role::Prefill && WorkerMark::of(&view.worker) == mark
            })
        })?;
        Some(Placement::new(&Slot::new(view, 0), Reason::StoredState))
    }

    fn find_stored(&self, id: &str) -> Result<NextStep, Error> {
        if id.len() > MAX_RESPONSE_ID {
            return Err(Error::BadRequest("the response's id is too long".into()));
        }
        let views = self.snapshot.views().iter();
        let workers: Vec<_> = views
            .filter(|view| view.worker.spec.role != Role::Prefill && view.health.passes_probes())
            .cloned()
            .collect();
        if workers.is_empty() {
            Err(no_workers())
        } else {
            Ok(NextStep::FindStored(workers))
        }
    }

    fn place(&self, slots: &SlotSet) -> Option<Placement> {
        let router = &self.planner.router;
        router.place(slots, self.request, &self.history.failed)
    }

    /// Workers in `doubted` are passed over too, unless that leaves none but those in `avoid`.
    fn place_avoiding(
        &self,
        set: &SlotSet,
        avoid: &[WorkerId],
        doubted: &[WorkerId],
    ) -> Option<Placement> {
        if !doubted.is_empty() {
            let both = [avoid, doubted].concat();
            let is_left = |slot: &Slot| !both.contains(&slot.worker().id);
            if set.slots.iter().any(is_left) {
                return self.planner.router.place(set, self.request, &both);
            }
        }
        self.planner.router.place(set, self.request, avoid)
    }
}

/// The scheduler's choice as the snapshot has it now, unless its slot has left the set.
fn still_in(set: &SlotSet, chosen: &Placement) -> Option<Placement> {
    let slot = set.slot(chosen.slot.load.hash)?;
    Some(Placement {
        slot: slot.clone(),
        ..chosen.clone()
    })
}

fn idlest_with_room(
    set: &SlotSet,
    demand: &Demand,
    suits: impl Fn(&Slot) -> bool,
) -> Option<Placement> {
    let open = set
        .slots
        .iter()
        .filter(|slot| slot.load.room_for(demand) > 0 && suits(slot));
    let idlest = open.min_by_key(|slot| slot.weigh(slot.load.wait()))?;
    Some(Placement::new(idlest, Reason::Backlog))
}

/// The workers that do not suit, or `None` if none does.
fn unsuited_in(set: &SlotSet, suits: impl Fn(&Slot) -> bool) -> Option<Vec<WorkerId>> {
    set.slots.iter().any(&suits).then(|| {
        let unsuited = set.slots.iter().filter(|slot| !suits(slot));
        let mut workers: Vec<_> = unsuited.map(|slot| slot.worker().id).collect();
        workers.dedup();
        workers
    })
}

pub(crate) fn decode_cost(tokens: u64) -> Cost {
    Cost {
        context: tokens,
        ..Cost::default()
    }
}

pub(crate) fn single(
    placement: Placement,
    cost: Cost,
    decode_only: Option<DecodeOnlyReason>,
) -> NextStep {
    NextStep::Attempt(Plan::Single {
        // Behind a gateway, vLLM chooses the rank because it sees all of its ranks' loads.
        pins_rank: !matches!(placement.reason, Reason::StoredState | Reason::Gateway),
        leg: PlannedLeg { placement, cost },
        decode_only,
    })
}

pub(crate) fn no_workers() -> Error {
    Error::Unavailable("no healthy workers".into())
}

pub(crate) fn needs_transfer(what: &str) -> Error {
    Error::BadRequest(format!(
        "{what} cannot be served: a KV transfer cannot carry it, and these decode workers compute no prompts"
    ))
}

pub(crate) fn too_old_for(what: &str) -> Error {
    Error::BadRequest(format!(
        "{what} must run on a decode worker without a KV transfer, which needs {NEEDS_BASELINE}"
    ))
}
