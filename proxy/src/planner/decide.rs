//! The planner's rules. They decide what kind of plan a request gets, and leave the choice among
//! equal slots to the routing policies.

use std::sync::Arc;

use super::plan::{
    Generation, History, Need, NextStep, Plan, PlanRequest, PlannedLeg, TransferPlan,
};
use crate::{
    body::DecodeOnlyReason,
    config::Config,
    connector::{self, Connector, Delivery, WorkerMark},
    error::Error,
    fleet::{Cost, EligibleSlots, HealthStatus, NEEDS_BASELINE, Slot, SlotSet, Snapshot},
    policy::{self, Placement, PlacementRequest, Reason, Router},
    role::Role,
};

/// Longer than any id of ours or of vLLM's.
const MAX_RESPONSE_ID: usize = 1024;

/// All shards share one planner, and so one memory of prefixes and sessions.
pub(crate) struct Planner {
    config: Arc<Config>,
    pub connector: &'static dyn Connector,
    pub router: Router,
}

impl Planner {
    pub fn new(config: Arc<Config>) -> Self {
        Self {
            connector: connector::named(config.workers.kv_connector),
            router: Router::new(&config.routing),
            config,
        }
    }

    pub fn plan(
        &self,
        request: &PlanRequest<'_>,
        snapshot: &Snapshot,
        history: &History,
    ) -> Result<NextStep, Error> {
        let decision = Decision {
            planner: self,
            request: &request.placement,
            snapshot,
            eligible: snapshot.eligible_for(request.placement.model.as_deref()),
            history,
        };
        match request.need {
            Need::Generation(generation) => decision.generation(generation),
            Need::OneEngine { tokens } => {
                let placement = decision.one_engine("this route")?;
                Ok(single(placement, decode_cost(tokens), None))
            }
            Need::AnyWorker => {
                let placement = policy::in_turn(&decision.eligible.serving, &history.failed);
                Ok(single(
                    placement.ok_or_else(no_workers)?,
                    Cost::default(),
                    None,
                ))
            }
            Need::StoredResponse(id) => Ok(match decision.storing_worker(id) {
                Some(placement) => single(placement, Cost::default(), None),
                None => decision.find_stored(id)?,
            }),
        }
    }
}

/// The inputs of one call to [`Planner::plan`].
struct Decision<'a> {
    planner: &'a Planner,
    request: &'a PlacementRequest<'a>,
    snapshot: &'a Snapshot,
    /// The slots that serve the request's model.
    eligible: &'a EligibleSlots,
    history: &'a History,
}

impl Decision<'_> {
    fn generation(&self, generation: Generation<'_>) -> Result<NextStep, Error> {
        if !self.planner.config.workers.disaggregated {
            return self.without_transfer(generation, None);
        }
        if let Some(fetch) = self.fetch() {
            return Ok(fetch);
        }
        match self.decode_only_reason(generation) {
            Some(reason) => self.without_transfer(generation, Some(reason)),
            None => self.transfer().ok_or_else(|| {
                let why = self.eligible.why_no_pair();
                Error::Unavailable(format!("no usable prefill/decode pair: {why}"))
            }),
        }
    }

    fn transfer(&self) -> Option<NextStep> {
        let placement = self.place(&self.eligible.prefill)?;
        let decode = self.partner_of(&placement.slot)?;
        let delivery = self.planner.connector.delivery(&placement.slot);
        let wanted = self.planner.config.workers.write_order;
        let cost = Cost {
            uncached: self.request.prompt.tokens - placement.cached,
            context: 0,
        };
        Some(NextStep::Attempt(Plan::Transfer(TransferPlan {
            order: delivery.order(&placement.slot, &decode.placement.slot, wanted),
            delivery,
            prefill: PlannedLeg { placement, cost },
            decode,
        })))
    }

    /// Saves a second prefill when the first one's decode worker could not be reached.
    fn fetch(&self) -> Option<NextStep> {
        let decode = self.partner_of(self.history.prefilled_on.as_ref()?)?;
        Some(NextStep::Attempt(Plan::Fetch { decode }))
    }

    fn partner_of(&self, prefill: &Slot) -> Option<PlannedLeg> {
        Some(PlannedLeg {
            placement: self.place(self.eligible.partners_of(prefill)?)?,
            cost: decode_cost(self.request.prompt.tokens),
        })
    }

    fn decode_only_reason(&self, generation: Generation<'_>) -> Option<DecodeOnlyReason> {
        if generation.decode_only.is_some() {
            return generation.decode_only;
        }
        if self.history.prefill_kept_nothing {
            return Some(DecodeOnlyReason::PrefillKeptNothing);
        }
        // The reasons below are preferences, so they yield if no decode worker can serve alone.
        if self.eligible.standalone.slots.is_empty() {
            return None;
        }
        let flags = &self.planner.config.routing;
        let mut prefill = self.eligible.prefill.slots.iter();
        // A worker that has just failed this request may be dead before its probes say so.
        let is_healthy = |slot: &Slot| {
            slot.member.health == HealthStatus::Healthy
                && !self.history.failed.contains(&slot.worker().id)
        };
        // A READ is safe only if decode shows that it began before prefill's hold ended.
        let is_read = |slot| self.planner.connector.delivery(slot) == Delivery::MoriioRead;
        if self.request.prompt.tokens < flags.min_prefill_tokens {
            Some(DecodeOnlyReason::ShortPrompt)
        } else if flags.decode_fallback && !prefill.clone().any(is_healthy) {
            Some(DecodeOnlyReason::NoPrefill)
        } else if generation.starts_silently && prefill.any(is_read) {
            Some(DecodeOnlyReason::HiddenReasoning)
        } else {
            None
        }
    }

    /// `reason` is `None` in a fleet that is not disaggregated.
    fn without_transfer(
        &self,
        generation: Generation<'_>,
        reason: Option<DecodeOnlyReason>,
    ) -> Result<NextStep, Error> {
        let what = reason.map_or("a request", DecodeOnlyReason::describe);
        let placement = match generation.previous_response {
            None => self.one_engine(what)?,
            Some(id) => match self.storing_worker(id) {
                None => return self.find_stored(id),
                Some(found) if found.slot.member.capabilities.serves_without_params => found,
                Some(_) => return Err(too_old_for(what)),
            },
        };
        let tokens = self.request.prompt.tokens;
        let mut cost = decode_cost(tokens);
        // Only a stream shows when its prompt is done. Counting any other request's prompt to its
        // end would overstate the load, as most of that time is spent decoding.
        if generation.streams {
            cost.uncached = tokens.saturating_sub(placement.cached);
        }
        Ok(single(placement, cost, reason))
    }

    /// Chooses a slot that can serve a whole request. `what` names the request in the error.
    fn one_engine(&self, what: &str) -> Result<Placement, Error> {
        let eligible = self.eligible;
        self.place(&eligible.standalone).ok_or_else(|| {
            let mut decode = eligible.with_role(Role::Decode);
            if eligible.serving_count(Role::Decode) == 0 {
                Error::Unavailable(self.snapshot.why_unready(eligible).unwrap_or_default())
            } else if decode.any(|member| member.capabilities.serves_without_params) {
                Error::Unavailable(format!("no decode worker that can serve {what} is healthy"))
            } else {
                too_old_for(what)
            }
        })
    }

    /// A response lives in one API server's memory. That worker is therefore chosen even while it
    /// is drained or failing. An id that the proxy made names the worker.
    fn storing_worker(&self, id: &str) -> Option<Placement> {
        let member = self.history.stored_on.as_ref().or_else(|| {
            let mark = WorkerMark::in_response_id(id)?;
            self.snapshot.members().iter().find(|member| {
                member.worker.spec.role != Role::Prefill && WorkerMark::of(&member.worker) == mark
            })
        })?;
        Some(Placement::new(&Slot::new(member, 0), Reason::StoredState))
    }

    fn find_stored(&self, id: &str) -> Result<NextStep, Error> {
        if id.len() > MAX_RESPONSE_ID {
            return Err(Error::BadRequest("the response's id is too long".into()));
        }
        let members = self.snapshot.members().iter();
        let workers: Vec<_> = members
            .filter(|member| {
                member.worker.spec.role != Role::Prefill && member.health.passes_probes()
            })
            .cloned()
            .collect();
        match workers.is_empty() {
            true => Err(no_workers()),
            false => Ok(NextStep::FindStored(workers)),
        }
    }

    fn place(&self, slots: &SlotSet) -> Option<Placement> {
        let router = &self.planner.router;
        router.place(slots, self.request, &self.history.failed)
    }
}

fn decode_cost(tokens: u64) -> Cost {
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

fn too_old_for(what: &str) -> Error {
    Error::BadRequest(format!(
        "{what} must run on a decode worker without a KV transfer, which needs {NEEDS_BASELINE}"
    ))
}
