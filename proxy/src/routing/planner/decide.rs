//! The planner's rules. They decide what kind of plan a request gets, and leave the choice among
//! equal slots to the routing policies.

use std::{collections::HashSet, sync::Arc};

use super::{
    groups,
    plan::{History, Need, NextStep, Plan, PlanRequest, PlannedLeg, TextRequest},
    transfer::TransferRules,
};
use crate::{
    body::{Api, DecodeOnlyReason},
    config::Config,
    connector::{self, Connector, WorkerMark},
    error::Error,
    fleet::{Cost, EligibleSlots, HealthStatus, NEEDS_BASELINE, Slot, SlotSet, Snapshot, WorkerId},
    role::Role,
    routing::{
        self,
        placement::{Placement, Reason},
        request::PlacementRequest,
        router::Router,
    },
};

/// Longer than any id of ours or of vLLM's.
const MAX_RESPONSE_ID: usize = 1024;

/// All shards share one planner, and so one memory of prefixes and sessions.
pub(crate) struct Planner {
    pub(super) config: Arc<Config>,
    pub connector: &'static dyn Connector,
    pub router: Router,
}

impl Planner {
    pub fn new(config: Arc<Config>) -> Self {
        Self {
            connector: connector::of(&config),
            router: Router::new(&config.routing),
            config,
        }
    }

    pub fn transfers(&self) -> TransferRules<'_> {
        TransferRules {
            config: &self.config,
            connector: self.connector,
        }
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
            self.config.workers.disaggregated && matches!(request.need, Need::Generation(_));
        let group = uses_engine
            .then(|| groups::choose(router, eligible, placement, history, needs_pair))
            .flatten();
        if group.is_none() && !groups::may_use_any(eligible, history) {
            return Err(Error::Unavailable(
                "no worker with the same weights is left".into(),
            ));
        }
        // Workers that pair across roots have their prefill and their decode slots in two groups.
        let standalone = group
            .map(|group| &group.standalone)
            .filter(|set| !set.slots.is_empty());
        let decision = Decision {
            planner: self,
            request: placement,
            snapshot,
            eligible,
            prefill: group.map_or(&eligible.prefill, |group| &group.prefill),
            standalone: standalone.unwrap_or(&eligible.standalone),
            history,
        };
        let step = decision.serve(request.need)?;
        // A retry may use another group, but one failure does not move the session.
        if let NextStep::Attempt(plan) = &step
            && uses_engine
            && !eligible.groups.is_empty()
            && history.failed.is_empty()
            && history.group.is_none()
        {
            router.note_group_of_session(placement, plan.first_slot());
        }
        Ok(step)
    }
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
}

/// Two slots that can pair, and why they should not for this request.
struct Unsuited {
    prefill: Slot,
    decode: Slot,
    reason: DecodeOnlyReason,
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
                Ok(single(
                    placement.ok_or_else(no_workers)?,
                    Cost::default(),
                    None,
                ))
            }
            Need::StoredResponse(id) => Ok(match self.storing_worker(id) {
                Some(placement) => single(placement, Cost::default(), None),
                None => self.find_stored(id)?,
            }),
        }
    }

    fn generation(&self, text: TextRequest<'_>) -> Result<NextStep, Error> {
        if !self.planner.config.workers.disaggregated {
            return self.without_transfer(text, None);
        }
        if let Some(fetch) = self.fetch(text) {
            return Ok(fetch);
        }
        if let Some(reason) = self.decode_only_reason(text) {
            return self.without_transfer(text, Some(reason));
        }
        if let Some(placement) = self.decode_that_lacks_little() {
            let reason = DecodeOnlyReason::CachedOnDecode;
            return Ok(self.alone_on(placement, text, Some(reason)));
        }
        let no_pair = || {
            let why = self.eligible.why_no_pair();
            Error::Unavailable(format!("no usable prefill/decode pair: {why}"))
        };
        let prefill = self.place_prefill(text.api, &[]).ok_or_else(no_pair)?;
        let decode = self.partner_of(&prefill.slot, &[]).ok_or_else(no_pair)?;
        let pair = self
            .keep_if_suited(prefill, decode, text)
            .or_else(|unsuited| self.other_pair(unsuited, text));
        let (transfers, tokens) = (self.planner.transfers(), self.request.prompt.tokens);
        match pair {
            Ok((prefill, decode)) => Ok(transfers.plan(prefill, decode, text, tokens)),
            Err(unsuited) => self.without_transfer(text, Some(unsuited.reason)),
        }
    }

    fn keep_if_suited(
        &self,
        prefill: Placement,
        decode: PlannedLeg,
        text: TextRequest<'_>,
    ) -> Result<(Placement, PlannedLeg), Unsuited> {
        let transfers = self.planner.transfers();
        let Some(reason) = transfers.why_not(&prefill.slot, &decode.placement.slot, text) else {
            return Ok((prefill, decode));
        };
        self.planner.router.retract(&prefill);
        self.planner.router.retract(&decode.placement);
        Err(Unsuited {
            decode: decode.placement.slot,
            prefill: prefill.slot,
            reason,
        })
    }

    /// One worker with an odd template or length limit must not cost the others their transfers.
    fn other_pair(
        &self,
        first: Unsuited,
        text: TextRequest<'_>,
    ) -> Result<(Placement, PlannedLeg), Unsuited> {
        let find = || {
            let transfers = self.planner.transfers();
            let suit =
                |prefill: &Slot, decode: &Slot| transfers.why_not(prefill, decode, text).is_none();
            let partners = self.eligible.partners_of(&first.prefill)?;
            let model = partners
                .slots
                .iter()
                .find(|decode| suit(&first.prefill, decode));
            let model = model.unwrap_or(&first.decode);
            let avoid = unsuited_in(self.prefill, |prefill| suit(prefill, model))?;
            let prefill = self.place_prefill(text.api, &avoid)?;
            let partners = self.eligible.partners_of(&prefill.slot);
            let avoid =
                partners.and_then(|set| unsuited_in(set, |decode| suit(&prefill.slot, decode)));
            let Some(decode) = avoid.and_then(|avoid| self.partner_of(&prefill.slot, &avoid))
            else {
                self.planner.router.retract(&prefill);
                return None;
            };
            self.keep_if_suited(prefill, decode, text).ok()
        };
        find().ok_or(first)
    }

    /// The policy's choice of a decode slot, if that lacks less than `--min-prefill-tokens`.
    fn decode_that_lacks_little(&self) -> Option<Placement> {
        let (router, set) = (&self.planner.router, self.standalone);
        let limit = self.planner.config.routing.min_prefill_tokens;
        let is_enough = |cached| self.request.prompt.tokens - cached < limit;
        if limit == 0 || !is_enough(router.most_cached(set, self.request)) {
            return None;
        }
        let placement = self.place(set)?;
        if !is_enough(placement.cached) {
            router.retract(&placement);
            return None;
        }
        Some(placement)
    }

    /// Chooses a slot with an unpinned rank only if no other is left.
    fn place_prefill(&self, api: Api, unsuited: &[WorkerId]) -> Option<Placement> {
        let mut avoid = [&self.history.failed, unsuited].concat();
        if matches!(api, Api::Responses | Api::Generate) {
            let unpinned = self
                .prefill
                .slots
                .iter()
                .filter(|slot| self.planner.transfers().has_unpinned_rank(slot, api));
            avoid.extend(unpinned.map(|slot| slot.worker().id));
        }
        let mut doubted = self.history.suspected.clone();
        if !self.history.failed.is_empty() {
            let stranded = self
                .prefill
                .slots
                .iter()
                .filter(|slot| !self.has_untried_partner(slot));
            doubted.extend(
                stranded
                    .map(|slot| slot.worker().id)
                    .collect::<HashSet<_>>(),
            );
        }
        self.place_avoiding(self.prefill, &avoid, &doubted)
    }

    fn has_untried_partner(&self, prefill: &Slot) -> bool {
        self.history.has_untried_partner(prefill, self.eligible)
    }

    /// Saves a second prefill when the first one's decode worker could not be reached.
    fn fetch(&self, text: TextRequest<'_>) -> Option<NextStep> {
        let prefill = self.history.prefilled_on.as_ref()?;
        // Another group may have a decode worker that has not failed, though this one has none.
        let mut others = self.eligible.prefill.slots.iter();
        if !self.has_untried_partner(prefill) && others.any(|slot| self.has_untried_partner(slot)) {
            return None;
        }
        let (decode, transfers) = (self.partner_of(prefill, &[])?, self.planner.transfers());
        if transfers
            .why_not(prefill, &decode.placement.slot, text)
            .is_some()
        {
            self.planner.router.retract(&decode.placement);
            return None;
        }
        let warms_decode = transfers.warms_decode(prefill, &decode.placement.slot, text);
        Some(NextStep::Attempt(Plan::Fetch {
            decode,
            warms_decode,
        }))
    }

    fn partner_of(&self, prefill: &Slot, unsuited: &[WorkerId]) -> Option<PlannedLeg> {
        let avoid = [&self.history.failed, unsuited].concat();
        let partners = self.eligible.partners_of(prefill)?;
        let broken_pairs = prefill
            .worker()
            .failed_pairs
            .to_avoid(&self.planner.config.breaker);
        Some(PlannedLeg {
            placement: self.place_avoiding(partners, &avoid, &broken_pairs)?,
            cost: decode_cost(self.request.prompt.tokens),
        })
    }

    /// Whether several choices can share one transfer. If in doubt, decode computes the prompt.
    fn gains_from_warming(&self, text: TextRequest<'_>) -> bool {
        let gains = |slot| text.gains_from_warming(slot, self.request.prompt.tokens);
        let can_hand_off = |prefill: &Slot| {
            self.history.is_untried(prefill) && prefill.view.health == HealthStatus::Healthy
        };
        let mut decode = self
            .eligible
            .with_role(Role::Decode)
            .filter(|view| view.serving);
        self.prefill.slots.iter().any(can_hand_off)
            && self.standalone.slots.iter().all(gains)
            && decode.all(|view| view.capabilities.serves_without_params)
    }

    fn decode_only_reason(&self, text: TextRequest<'_>) -> Option<DecodeOnlyReason> {
        let in_body = text.decode_only.filter(|&reason| {
            reason != DecodeOnlyReason::SeveralChoices || !self.gains_from_warming(text)
        });
        if let Some(reason) = in_body.or(self.history.decode_only) {
            return Some(reason);
        }
        // The reasons below are preferences, so they yield if no decode worker can serve alone.
        if self.standalone.slots.is_empty() {
            return None;
        }
        let flags = &self.planner.config.routing;
        let mut prefill = self.prefill.slots.iter();
        // A worker that has just failed this request may be dead before its probes say so.
        let is_healthy = |slot: &Slot| {
            slot.view.health == HealthStatus::Healthy
                && !self.history.failed.contains(&slot.worker().id)
        };
        if self.request.prompt.tokens < flags.min_prefill_tokens {
            Some(DecodeOnlyReason::ShortPrompt)
        } else if flags.decode_fallback && !prefill.any(is_healthy) {
            Some(DecodeOnlyReason::NoPrefill)
        } else {
            None
        }
    }

    /// `reason` is `None` in a fleet that is not disaggregated.
    fn without_transfer(
        &self,
        text: TextRequest<'_>,
        reason: Option<DecodeOnlyReason>,
    ) -> Result<NextStep, Error> {
        let what = reason.map_or("a request", DecodeOnlyReason::describe);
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
        self.place(self.standalone).ok_or_else(|| {
            let mut decode = eligible.with_role(Role::Decode);
            if eligible.serving_count(Role::Decode) == 0 {
                Error::Unavailable(self.snapshot.why_unready(eligible).unwrap_or_default())
            } else if decode.any(|view| view.capabilities.serves_without_params) {
                Error::Unavailable(format!("no decode worker that can serve {what} is healthy"))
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
            if set
                .slots
                .iter()
                .any(|slot| !both.contains(&slot.worker().id))
            {
                return self.planner.router.place(set, self.request, &both);
            }
        }
        self.planner.router.place(set, self.request, avoid)
    }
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
        uncached: 0,
        context: tokens,
    }
}

fn single(placement: Placement, cost: Cost, decode_only: Option<DecodeOnlyReason>) -> NextStep {
    NextStep::Attempt(Plan::Single {
        pins_rank: placement.reason != Reason::StoredState,
        leg: PlannedLeg { placement, cost },
        decode_only,
    })
}

pub(crate) fn no_workers() -> Error {
    Error::Unavailable("no healthy workers".into())
}

pub(crate) fn too_old_for(what: &str) -> Error {
    Error::BadRequest(format!(
        "{what} must run on a decode worker without a KV transfer, which needs {NEEDS_BASELINE}"
    ))
}
