//! Decides how a transfer between two given slots is run.

use super::plan::{NextStep, Plan, PlannedLeg, TextRequest, TransferPlan};
use crate::{
    body::{Api, DecodeOnlyReason},
    config::Config,
    connector::{Connector, Delivery, Order},
    fleet::{Cost, Rendering, Slot},
    routing::placement::Placement,
};

/// A slow pace for decode. It is used to guess whether an answer will be whole within the hold.
const TOKENS_PER_SECOND: f64 = 10.0;
/// With several choices, a shorter prompt costs decode less to compute than a transfer would.
const WARM_FROM_TOKENS: u64 = 256;
/// More ids would hold the shard up for too long, and could make prefill's answer too large.
const PASS_IDS_BELOW_TOKENS: u64 = 1 << 20;

pub(crate) struct TransferRules<'a> {
    pub config: &'a Config,
    pub connector: &'a dyn Connector,
}

impl TransferRules<'_> {
    /// `tokens` is the prompt's length.
    pub fn plan(
        &self,
        placement: Placement,
        decode: PlannedLeg,
        text: TextRequest<'_>,
        tokens: u64,
    ) -> NextStep {
        let delivery = self.connector.delivery(&placement.slot);
        let both = [&placement.slot, &decode.placement.slot];
        let warms_decode = self.warms_decode(both[0], both[1], text);
        // Prefill's answer would otherwise lie unread for as long as the request runs.
        let order = if warms_decode {
            Order::Serial
        } else {
            delivery.order(both[0], both[1], self.config.workers.write_order)
        };
        let sizes = self.config.routing.pass_prompt_ids_from..PASS_IDS_BELOW_TOKENS;
        let passes_ids = text.gains_from_ids
            && order == Order::Serial
            && sizes.contains(&tokens)
            && both
                .iter()
                .all(|slot| slot.view.capabilities.takes_prompt_ids);
        let cost = Cost {
            uncached: tokens - placement.cached,
            context: 0,
        };
        NextStep::Attempt(Plan::Transfer(TransferPlan {
            order,
            delivery,
            warms_decode,
            passes_ids,
            prefill: PlannedLeg { placement, cost },
            decode,
        }))
    }

    /// Why these two should not be given this request, although they can pair.
    pub fn why_not(
        &self,
        prefill: &Slot,
        decode: &Slot,
        text: TextRequest<'_>,
    ) -> Option<DecodeOnlyReason> {
        let [prefill_info, decode_info] = [prefill, decode].map(|slot| &slot.view.info);
        let has_template = matches!(text.api, Api::Chat | Api::Messages | Api::Responses);
        let renders_alike = match (prefill_info.rendering, decode_info.rendering) {
            (Some(Rendering::Timed), _) | (_, Some(Rendering::Timed)) => false,
            (Some(one), Some(other)) => one == other,
            _ => true,
        };
        let cuts_alike = prefill_info.max_model_len == decode_info.max_model_len
            && [prefill, decode]
                .iter()
                .all(|slot| slot.view.capabilities.truncates_legs_alike);
        if self.has_unpinned_rank(prefill, text.api) {
            Some(DecodeOnlyReason::UnpinnedRank)
        } else if !decode.view.capabilities.serves_without_params {
            None
        } else if has_template && !renders_alike {
            Some(DecodeOnlyReason::UnlikePrompts)
        } else if text.truncates && !cuts_alike {
            Some(DecodeOnlyReason::Truncation)
        } else if text.starts_silently && self.is_timed_read(prefill) {
            Some(DecodeOnlyReason::HiddenReasoning)
        } else if decode.view.has_recurrent_state() && self.may_outlast_hold(prefill, text) {
            Some(DecodeOnlyReason::RecurrentState)
        } else if decode_info.returns_routed_experts && !text.skips_routed_experts {
            Some(DecodeOnlyReason::RoutedExperts)
        } else {
            None
        }
    }

    /// A long answer is asked for after a leg that only fetches the KV.
    pub fn warms_decode(&self, prefill: &Slot, decode: &Slot, text: TextRequest<'_>) -> bool {
        // A transfer carries one sequence, and the others then find the prompt in the cache.
        text.decode_only == Some(DecodeOnlyReason::SeveralChoices)
            || (self.may_outlast_hold(prefill, text)
                && decode.view.capabilities.serves_without_params
                && decode.load.cache.capacity() > 0)
    }

    /// A READ must show within the hold that it has begun, and only the whole answer shows that if
    /// there is no stream.
    fn may_outlast_hold(&self, prefill: &Slot, text: TextRequest<'_>) -> bool {
        let is_short =
            |tokens| tokens as f64 <= prefill.view.hold.as_secs_f64() * TOKENS_PER_SECOND;
        !text.streams && self.is_timed_read(prefill) && !text.max_tokens.is_some_and(is_short)
    }

    /// Such a READ is safe only if decode shows that it began before prefill's hold ended.
    pub fn is_timed_read(&self, prefill: &Slot) -> bool {
        self.connector
            .delivery(prefill)
            .must_begin_within_hold(prefill)
    }

    /// Whether decode would be told of this rank while another might run the prompt.
    pub fn has_unpinned_rank(&self, prefill: &Slot, api: Api) -> bool {
        !prefill.view.capabilities.takes_rank(api)
            && prefill.view.has_several_ranks()
            && self.connector.delivery(prefill) != Delivery::AfterAnswer
    }
}

impl TextRequest<'_> {
    /// Whether several choices should share one transfer to this slot.
    pub fn gains_from_warming(self, decode: &Slot, tokens: u64) -> bool {
        (WARM_FROM_TOKENS..=decode.load.cache.capacity()).contains(&tokens)
            && decode.view.capabilities.takes_rank(self.api)
            && !decode.view.has_recurrent_state()
    }
}
