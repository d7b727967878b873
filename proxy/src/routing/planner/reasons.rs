//! The one rule for why a request gets no KV transfer. The router and the sidecar both ask it.

use super::transfer::TransferRules;
use crate::{
    body::{Api, DecodeOnlyReason},
    connector::Delivery,
    fleet::{Difference, EligibleSlots, HealthStatus, Rendering, Slot, SlotSet},
    role::Role,
};

/// With several choices, a shorter prompt costs decode less to compute than a transfer would.
const WARM_FROM_TOKENS: u64 = 256;

/// The workers that a request could have. The router asks about the first three in turn.
pub(crate) enum Offer<'a> {
    /// The slots of the request's model, and the parts of those that are in its group.
    Fleet {
        eligible: &'a EligibleSlots,
        prefill: &'a SlotSet,
        standalone: &'a SlotSet,
    },
    /// A decode slot that has this many of the prompt's tokens.
    DecodeWith(u64),
    /// A prefill slot and one of its partners.
    Pair(&'a Slot, &'a Slot),
    /// The prefill and the decode slot that a gateway named. They may be unable to pair.
    NamedPair(&'a Slot, &'a Slot),
    /// A gateway named no prefill worker.
    NamedDecode,
}

impl TransferRules<'_> {
    /// The first reason against a transfer, which is the one that metrics and errors name.
    pub fn why_not(&self, offer: Offer<'_>) -> Option<DecodeOnlyReason> {
        let in_history = self.history.decode_only;
        match offer {
            Offer::Fleet {
                prefill,
                standalone,
                ..
            } if standalone.slots.is_empty() && prefill.needs_transfer => {
                self.text.rules_out_transfer()
            }
            Offer::NamedPair(prefill, decode) if prefill.view.capabilities.needs_transfer => self
                .text
                .rules_out_transfer()
                .or_else(|| self.in_formats(prefill, decode)),
            Offer::Fleet {
                eligible,
                prefill,
                standalone,
            } => self
                .in_body(|| self.can_warm_all(eligible, prefill, standalone))
                .or(in_history)
                .or_else(|| self.in_flags(prefill, standalone)),
            Offer::DecodeWith(cached) => self
                .lacks_little(cached)
                .then_some(DecodeOnlyReason::CachedOnDecode),
            Offer::Pair(prefill, decode) => self.in_pair(prefill, decode),
            Offer::NamedPair(prefill, decode) => in_history
                .or_else(|| self.in_body(|| self.can_warm(decode)))
                .or_else(|| self.in_formats(prefill, decode))
                .or_else(|| self.in_pair(prefill, decode)),
            Offer::NamedDecode => Some(DecodeOnlyReason::NoPrefill),
        }
    }

    /// Whether the request leaves a transfer open, before any worker is looked at.
    pub(super) fn may_transfer(&self) -> bool {
        self.in_body(|| true).is_none() && !self.lacks_little(0)
    }

    /// Several choices are no reason if they can share one transfer.
    fn in_body(&self, can_warm: impl FnOnce() -> bool) -> Option<DecodeOnlyReason> {
        match self.text.decode_only {
            Some(DecodeOnlyReason::SeveralChoices) if can_warm() => None,
            reason => reason,
        }
    }

    /// These are preferences, so they yield if no decode worker can serve alone.
    fn in_flags(&self, prefill: &SlotSet, standalone: &SlotSet) -> Option<DecodeOnlyReason> {
        if standalone.slots.is_empty() {
            None
        } else if self.lacks_little(0) {
            Some(DecodeOnlyReason::ShortPrompt)
        } else if self.planner.config.load().routing.decode_fallback && !self.has_healthy(prefill) {
            Some(DecodeOnlyReason::NoPrefill)
        } else {
            None
        }
    }

    /// A gateway offers no other pair, and NIXL can move KV between some block sizes.
    fn in_formats(&self, prefill: &Slot, decode: &Slot) -> Option<DecodeOnlyReason> {
        let (own, other) = (&prefill.view.format, &decode.view.format);
        let is_unlike = match own.difference_from(other) {
            None | Some(Difference::BlockSize { may_work: true, .. }) => {
                self.is_timed_read(prefill) && !own.suits_read_by(other)
            }
            Some(_) => true,
        };
        is_unlike.then_some(DecodeOnlyReason::UnlikeWorkers)
    }

    /// Why these two should not be given this request, although they can pair.
    fn in_pair(&self, prefill: &Slot, decode: &Slot) -> Option<DecodeOnlyReason> {
        let text = self.text;
        let [prefill_info, decode_info] = [prefill, decode].map(|slot| &slot.view.info);
        let has_template = matches!(text.api, Api::Chat | Api::Messages | Api::Responses);
        let renders_alike = match (prefill_info.rendering, decode_info.rendering) {
            (Some(Rendering::Timed), _) | (_, Some(Rendering::Timed)) => false,
            (Some(one), Some(other)) => one == other,
            _ => true,
        };
        let cuts_alike = prefill_info.max_model_len == decode_info.max_model_len
            && prefill.view.capabilities.truncates_legs_alike
            && decode.view.capabilities.truncates_legs_alike;
        if self.has_unpinned_rank(prefill) {
            Some(DecodeOnlyReason::UnpinnedRank)
        } else if !decode.view.capabilities.serves_without_params {
            None
        } else if has_template && !renders_alike {
            Some(DecodeOnlyReason::UnlikePrompts)
        } else if text.truncates && !cuts_alike {
            Some(DecodeOnlyReason::Truncation)
        } else if text.starts_silently && self.is_timed_read(prefill) {
            Some(DecodeOnlyReason::HiddenReasoning)
        } else if decode.view.has_recurrent_state() && self.may_outlast_hold(prefill) {
            Some(DecodeOnlyReason::RecurrentState)
        } else if decode_info.returns_routed_experts && !text.skips_routed_experts {
            Some(DecodeOnlyReason::RoutedExperts)
        } else {
            None
        }
    }

    /// Whether decode would be told of this rank while another might run the prompt.
    pub(super) fn has_unpinned_rank(&self, prefill: &Slot) -> bool {
        !prefill.view.capabilities.takes_rank(self.text.api)
            && prefill.view.has_several_ranks()
            && self.planner.connector(prefill).delivery(prefill) != Delivery::AfterAnswer
    }

    fn lacks_little(&self, cached: u64) -> bool {
        self.tokens - cached < self.planner.fixed.routing.min_prefill_tokens
    }

    /// A worker that has just failed this request may be dead before its probes say so.
    fn has_healthy(&self, set: &SlotSet) -> bool {
        let mut slots = set.slots.iter();
        slots.any(|slot| slot.view.health == HealthStatus::Healthy && self.history.is_untried(slot))
    }

    /// Whether several choices should share one transfer to this slot.
    fn can_warm(&self, decode: &Slot) -> bool {
        (WARM_FROM_TOKENS..=decode.load.cache.capacity()).contains(&self.tokens)
            && decode.view.capabilities.serves_without_params
            && decode.view.capabilities.takes_rank(self.text.api)
            && !decode.view.has_recurrent_state()
    }

    /// Any slot may yet be chosen. If in doubt, decode computes the prompt.
    fn can_warm_all(
        &self,
        eligible: &EligibleSlots,
        prefill: &SlotSet,
        standalone: &SlotSet,
    ) -> bool {
        let mut decode = eligible.with_role(Role::Decode).filter(|view| view.serving);
        self.has_healthy(prefill)
            && standalone.slots.iter().all(|slot| self.can_warm(slot))
            && decode.all(|view| view.capabilities.serves_without_params)
    }
}
