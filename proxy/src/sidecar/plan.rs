//! Plans a request whose workers a gateway has chosen. Only their ranks are left to choose, and
//! whether a transfer can carry the request at all.

use std::sync::Arc;

use crate::{
    body::DecodeOnlyReason,
    error::Error,
    fleet::{Difference, Slot, Snapshot, WorkerView},
    routing::{
        Placement, Reason,
        planner::{
            History, Need, NextStep, Plan, PlanRequest, PlannedLeg, Planner, TextRequest,
            decode_cost, too_old_for,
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
            placement: place(&choice.decode).ok_or_else(crate::routing::planner::no_workers)?,
            cost: decode_cost(tokens),
        };
        let (text, prefill) = match (request.need, &choice.prefill) {
            (Need::Generation(text), Some(prefill)) => (text, prefill),
            (Need::Generation(_), None) => {
                return Ok(alone(decode, Some(DecodeOnlyReason::NoPrefill)));
            }
            _ => return Ok(alone(decode, None)),
        };
        let slot = &decode.placement.slot;
        if let Some(prefilled) = &history.prefilled_on {
            let warms_decode = self.transfers().warms_decode(prefilled, slot, text);
            return Ok(NextStep::Attempt(Plan::Fetch {
                decode,
                warms_decode,
            }));
        }
        let no_engine =
            "has no Mooncake bootstrap server that names its engine (--mooncake-bootstrap-port)";
        let prefill = place(prefill).ok_or(Error::PrefillUnusable(no_engine))?;
        let reason = self.why_no_transfer(&prefill.slot, slot, text, tokens);
        match history.decode_only.or(reason) {
            None => Ok(self.transfers().plan(prefill, decode, text, tokens)),
            Some(reason) if slot.view.capabilities.serves_without_params => {
                Ok(alone(decode, Some(reason)))
            }
            Some(reason) => Err(too_old_for(reason.describe())),
        }
    }

    fn why_no_transfer(
        &self,
        prefill: &Slot,
        decode: &Slot,
        text: TextRequest<'_>,
        tokens: u64,
    ) -> Option<DecodeOnlyReason> {
        let can_warm = text.gains_from_warming(decode, tokens)
            && decode.view.capabilities.serves_without_params;
        let in_body = text.decode_only;
        // The gateway offers no other pair, and NIXL can move KV between some block sizes.
        let (own, other) = (&prefill.view.format, &decode.view.format);
        let is_unlike = match own.difference_from(other) {
            None | Some(Difference::BlockSize { may_work: true, .. }) => {
                self.transfers().is_timed_read(prefill) && !own.suits_read_by(other)
            }
            Some(_) => true,
        };
        in_body
            .filter(|&reason| reason != DecodeOnlyReason::SeveralChoices || !can_warm)
            .or(is_unlike.then_some(DecodeOnlyReason::UnlikeWorkers))
            .or_else(|| self.transfers().why_not(prefill, decode, text))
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

/// vLLM sees all of its ranks' loads, so it chooses the rank.
fn alone(leg: PlannedLeg, decode_only: Option<DecodeOnlyReason>) -> NextStep {
    NextStep::Attempt(Plan::Single {
        leg,
        pins_rank: false,
        decode_only,
    })
}
