//! Says which slots a queued request waits for.

use std::borrow::Cow;

use super::{History, Need, Offer, PlanRequest, Planner, groups};
use crate::{
    fleet::{Slot, SlotSet, Snapshot},
    util::hash,
};

/// Longer than any name that a worker can list.
const MAX_MODEL: usize = 4096;

/// The slots that could compute a request's prompt. They are looked up anew in each snapshot.
pub(crate) struct Suited<'a> {
    model: Option<Cow<'a, str>>,
    /// Otherwise they are the slots that serve a whole request.
    pub are_prefill: bool,
    pub group: Option<u64>,
}

/// Names a set of slots alike at every daemon. A model and its adapters share one name.
pub(crate) fn pool_name(family: Option<u64>, group: Option<u64>, are_prefill: bool) -> u64 {
    let parts = [family, group, Some(are_prefill.into())];
    parts.into_iter().flatten().fold(0, hash::join)
}

impl<'a> Suited<'a> {
    /// Returns `None` for a request that has no prompt to compute.
    pub fn of(
        planner: &Planner,
        request: &'a PlanRequest<'_>,
        snapshot: &Snapshot,
    ) -> Option<Self> {
        let placement = &request.placement;
        let model = placement.model.as_deref();
        let eligible = snapshot.eligible_for(model);
        let history = History::default();
        let are_prefill = match request.need {
            Need::Generation(text) => {
                let rules = planner.rules_for(text, placement.prompt.tokens, &history);
                let lacks_little = planner.fixed.routing.min_prefill_tokens > 0 && {
                    let cached = planner.router.most_cached(&eligible.standalone, placement);
                    rules.why_not(Offer::DecodeWith(cached)).is_some()
                };
                (rules.may_transfer() && !lacks_little && !eligible.prefill.slots.is_empty())
                    || eligible.prefill.needs_transfer
            }
            Need::OneEngine { .. } => false,
            Need::AnyWorker | Need::StoredResponse(_) => return None,
        };
        let group = groups::choose(&planner.router, eligible, request, &history, are_prefill);
        Some(Self {
            model: model.map(Cow::Borrowed),
            are_prefill,
            group: group.map(|group| group.hash),
        })
    }

    pub fn to_owned(&self) -> Suited<'static> {
        let copy = |name: &str| {
            name[..name.floor_char_boundary(MAX_MODEL)]
                .to_owned()
                .into()
        };
        Suited {
            model: self.model.as_deref().map(copy),
            are_prefill: self.are_prefill,
            group: self.group,
        }
    }

    pub fn slots<'s>(&self, snapshot: &'s Snapshot) -> &'s SlotSet {
        self.of_kind(self.are_prefill, snapshot)
    }

    pub fn standalone<'s>(&self, snapshot: &'s Snapshot) -> &'s SlotSet {
        self.of_kind(false, snapshot)
    }

    fn of_kind<'s>(&self, are_prefill: bool, snapshot: &'s Snapshot) -> &'s SlotSet {
        let eligible = snapshot.eligible_for(self.model.as_deref());
        let group = (eligible.groups.iter()).find(|group| Some(group.hash) == self.group);
        match (group, are_prefill) {
            (Some(group), true) => &group.prefill,
            (Some(group), false) => &group.standalone,
            (None, true) => &eligible.prefill,
            (None, false) => &eligible.standalone,
        }
    }

    /// The slots that could generate the answer, if `first` computes the prompt.
    pub fn decode_for<'s>(&self, first: &Slot, snapshot: &'s Snapshot) -> Option<&'s SlotSet> {
        if self.are_prefill {
            snapshot
                .eligible_for(self.model.as_deref())
                .partners_of(first)
        } else {
            Some(self.standalone(snapshot))
        }
    }

    pub fn pool(&self, family: u64) -> u64 {
        pool_name(Some(family), self.group, self.are_prefill)
    }
}
