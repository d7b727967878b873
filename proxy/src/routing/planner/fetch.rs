//! Plans the transfers whose source is whichever slot has the KV: of a prefix, and of a stream that moves.

use std::time::Duration;

use super::{Offer, PlannedLeg, TransferPlan, transfer::TransferRules};
use crate::{
    fleet::{Cost, Slot, pairing::fetching},
    routing::{Placement, Reason, estimates::FetchSample},
};

/// The scheduler's verdict that a prefill slot should fetch a prefix.
pub(crate) struct FetchAdvice {
    pub source: Slot,
    /// The hash of the slot that is to fetch.
    pub to: u64,
    /// The prefix's length, as the proxy estimates it and as the engines count it.
    pub cached: u64,
    pub tokens: u64,
    /// The time that the source needs for its other work, and that computing the prefix would take.
    pub wait: Duration,
    pub saves: Duration,
    /// After this long the fetch is given up.
    pub limit: Duration,
}

pub(crate) struct PrefixFetch {
    /// The source has the prefill leg, and the slot that fetches has a decode leg of one token.
    pub legs: TransferPlan,
    pub advice: FetchAdvice,
    /// What is left for prefill once it has the prefix.
    pub rest: Cost,
    /// What it would teach if it took no time.
    pub sample: FetchSample,
}

impl TransferRules<'_> {
    pub(super) fn can_fetch(&self, source: &Slot, to: &Slot) -> bool {
        fetching::can_fetch(source, to)
            && self.history.is_untried(source)
            && self.why_not(Offer::Pair(source, to)).is_none()
    }

    /// A transfer whose source is expected to have all of the prompt.
    pub(super) fn transfer_from(&self, source: &Slot, to: PlannedLeg) -> TransferPlan {
        let mut source = Placement::new(source, Reason::Source);
        source.cached = self.tokens;
        TransferPlan {
            warms_decode: false,
            ..self.transfer(source, to)
        }
    }

    /// `None` if the request has not gone where the scheduler meant it to.
    pub(super) fn fetch(
        &self,
        mut advice: FetchAdvice,
        to: &Placement,
    ) -> Option<Box<PrefixFetch>> {
        let view = &to.slot.view;
        let block = view.info.cache.as_ref()?.block_size?.max(1);
        // The leg's one token must fit too.
        let most = view
            .info
            .max_model_len
            .map_or(u64::MAX, |most| most.saturating_sub(1).into());
        advice.tokens = advice.tokens.min(most) / u64::from(block) * u64::from(block);
        if advice.to != to.slot.load.hash
            || advice.tokens == 0
            || !self.can_fetch(&advice.source, &to.slot)
        {
            return None;
        }
        let leg = PlannedLeg {
            placement: Placement::new(&to.slot, Reason::Fetch),
            cost: Cost::default(),
        };
        Some(Box::new(PrefixFetch {
            legs: self.transfer_from(&advice.source, leg),
            rest: self.prefill_cost(advice.cached),
            sample: FetchSample {
                fetched: advice.cached.saturating_sub(to.cached),
                prompt: self.tokens,
                took: Duration::ZERO,
                computed_on_decode: None,
            },
            advice,
        }))
    }
}

impl FetchAdvice {
    /// What a fetch that `took` this long has cost.
    pub fn cost(&self, took: Duration, has_worked: bool) -> Duration {
        // The wait is an estimate too, so it cannot explain all of the time.
        let own = took.saturating_sub(self.wait).max(took / 4);
        if has_worked { own } else { own + self.saves }
    }
}
