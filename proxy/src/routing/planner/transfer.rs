//! Decides how a transfer between two given slots is run.

use super::{History, NextStep, Plan, PlannedLeg, Planner, TextRequest, TransferPlan};
use crate::{
    body::DecodeOnlyReason,
    connector::Order,
    fleet::{Cost, Slot},
    routing::{Placement, estimates::PromptSize},
};

/// A slow pace for decode. It is used to guess whether an answer will be whole within the hold.
const TOKENS_PER_SECOND: f64 = 10.0;
/// More ids would hold the shard up for too long, and could make prefill's answer too large.
const PASS_IDS_BELOW_TOKENS: u64 = 1 << 20;

/// The rules as they apply to one request. Those against a transfer are in `reasons.rs`.
pub(crate) struct TransferRules<'a> {
    pub planner: &'a Planner,
    pub text: TextRequest<'a>,
    /// The prompt's length.
    pub tokens: u64,
    pub history: &'a History,
    /// See `Timing::attention`.
    pub attention: f64,
}

impl TransferRules<'_> {
    pub fn plan(&self, placement: Placement, decode: PlannedLeg) -> NextStep {
        NextStep::Attempt(Plan::Transfer(self.transfer(placement, decode)))
    }

    pub(super) fn transfer(&self, placement: Placement, decode: PlannedLeg) -> TransferPlan {
        let config = &self.planner.config.load();
        let (from, to) = (&placement.slot, &decode.placement.slot);
        let delivery = self.planner.connector(from).delivery(from);
        let warms_decode = self.warms_decode(from, to);
        // Prefill's answer would otherwise lie unread for as long as the request runs.
        let order = if warms_decode {
            Order::Serial
        } else {
            delivery.order(from, to, config.workers.write_order)
        };
        let passes_ids = self.text.gains_from_ids
            && order == Order::Serial
            && (config.routing.pass_prompt_ids_from..PASS_IDS_BELOW_TOKENS).contains(&self.tokens)
            && from.view.capabilities.takes_prompt_ids
            && to.view.capabilities.takes_prompt_ids;
        let cost = self.prefill_cost(placement.cached);
        TransferPlan {
            order,
            delivery,
            warms_decode,
            passes_ids,
            prefix: None,
            prefill: PlannedLeg { placement, cost },
            decode,
        }
    }

    pub(super) fn prefill_cost(&self, cached: u64) -> Cost {
        let size = PromptSize {
            tokens: self.tokens,
            cached,
        };
        Cost {
            uncached: size.uncached(),
            context: 0,
            attention: (self.attention * size.attended_pairs()) as u64,
        }
    }

    /// Has decode fetch the blocks that `prefill` still holds.
    pub fn redirect(&self, prefill: &Slot, decode: PlannedLeg) -> NextStep {
        NextStep::Attempt(Plan::Redirect {
            warms_decode: self.warms_decode(prefill, &decode.placement.slot),
            decode,
        })
    }

    /// A long answer is asked for after a leg that only fetches the KV.
    pub(super) fn warms_decode(&self, prefill: &Slot, decode: &Slot) -> bool {
        // A transfer carries one sequence, and the others then find the prompt in the cache.
        (self.text.decode_only == Some(DecodeOnlyReason::SeveralChoices)
            && !decode.view.capabilities.needs_transfer)
            || (self.may_outlast_hold(prefill)
                && decode.view.capabilities.serves_without_params
                && decode.load.cache.capacity() > 0)
    }

    /// A READ must show within the hold that it has begun, and only the whole answer shows that if
    /// there is no stream.
    pub(super) fn may_outlast_hold(&self, prefill: &Slot) -> bool {
        let text = self.text;
        let is_short =
            |tokens| tokens as f64 <= prefill.view.hold.as_secs_f64() * TOKENS_PER_SECOND;
        !text.streams && self.is_timed_read(prefill) && !text.max_tokens.is_some_and(is_short)
    }

    /// Such a READ is safe only if decode shows that it began before prefill's hold ended.
    pub(super) fn is_timed_read(&self, prefill: &Slot) -> bool {
        let delivery = self.planner.connector(prefill).delivery(prefill);
        delivery.must_begin_within_hold(prefill)
    }
}
