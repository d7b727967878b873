//! Plans a request whose workers a gateway has chosen. Only their ranks are left to choose, and
//! whether a transfer can carry the request at all.

use std::sync::Arc;

use crate::{
    error::Error,
    fleet::{Slot, Snapshot, WorkerView},
    routing::{
        Placement, Reason,
        planner::{
            History, Need, NextStep, Offer, PlanRequest, PlannedLeg, Planner, decode_cost,
            needs_transfer, no_workers, single, too_old_for,
        },
    },
};

/// The workers are used whatever their health, as the gateway has no second choice here.
pub(crate) struct GatewayChoice {
    pub prefill: Option<Arc<WorkerView>>,
    pub decode: Arc<WorkerView>,
}

impl Planner {
    pub fn plan_for_gateway(
        &self,
        choice: &GatewayChoice,
        request: &PlanRequest<'_>,
        snapshot: &Snapshot,
        history: &History,
    ) -> Result<NextStep, Error> {
        let place =
            |view: &Arc<WorkerView>| least_busy_rank(snapshot.view(view.worker.id).unwrap_or(view));
        let tokens = request.prompt_tokens();
        let decode = PlannedLeg {
            placement: place(&choice.decode).ok_or_else(no_workers)?,
            cost: decode_cost(tokens),
        };
        let alone = |leg: PlannedLeg, reason| single(leg.placement, leg.cost, reason);
        let Need::Generation(text) = request.need else {
            return Ok(alone(decode, None));
        };
        let rules = self.rules_for(text, tokens, history);
        let Some(prefill) = &choice.prefill else {
            return Ok(alone(decode, rules.why_not(Offer::NamedDecode)));
        };
        if let Some(prefilled) = &history.prefilled_on {
            return Ok(rules.redirect(prefilled, decode));
        }
        let no_engine =
            "has no Mooncake bootstrap server that names its engine (--mooncake-bootstrap-port)";
        let prefill = place(prefill).ok_or(Error::PrefillUnusable(no_engine))?;
        let slot = &decode.placement.slot;
        match rules.why_not(Offer::NamedPair(&prefill.slot, slot)) {
            None => Ok(rules.plan(prefill, decode)),
            Some(reason) if slot.view.capabilities.serves_without_params => {
                Ok(alone(decode, Some(reason)))
            }
            Some(reason) if slot.view.capabilities.needs_transfer => {
                match text.suits_prefill_alone() {
                    true => Ok(single(prefill, decode.cost, Some(reason))),
                    false => Err(needs_transfer(reason.describe())),
                }
            }
            Some(reason) => Err(too_old_for(reason.describe())),
        }
    }
}

/// Other sidecars see other loads, so ties are broken at random.
fn least_busy_rank(view: &Arc<WorkerView>) -> Option<Placement> {
    let count = view.rank_count();
    let first = fastrand::u16(..count);
    let slots = (0..count).map(|step| Slot::new(view, (first + step) % count));
    let slot = slots
        .filter(|slot| !view.needs_engines || slot.engine().is_some())
        .min_by_key(|slot| slot.load.legs())?;
    Some(Placement::new(&slot, Reason::Gateway))
}
