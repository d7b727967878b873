//! Says which slots a queued request waits for.

use super::{History, Need, PlanRequest, Planner, groups};
use crate::{
    fleet::{SlotSet, Snapshot},
    util::hash,
};

/// The slots that could compute a request's prompt. They are looked up anew in each snapshot.
pub(crate) struct Suited<'a> {
    model: Option<&'a str>,
    /// Otherwise they are the slots that serve a whole request.
    are_prefill: bool,
    pub group: Option<u64>,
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
                rules.may_transfer() && !eligible.prefill.slots.is_empty()
            }
            Need::OneEngine { .. } => false,
            Need::AnyWorker | Need::StoredResponse(_) => return None,
        };
        let group = groups::choose(&planner.router, eligible, placement, &history, are_prefill);
        Some(Self {
            model,
            are_prefill,
            group: group.map(|group| group.hash),
        })
    }

    pub fn slots<'s>(&self, snapshot: &'s Snapshot) -> &'s SlotSet {
        let eligible = snapshot.eligible_for(self.model);
        let group = (eligible.groups.iter()).find(|group| Some(group.hash) == self.group);
        match (group, self.are_prefill) {
            (Some(group), true) => &group.prefill,
            (Some(group), false) => &group.standalone,
            (None, true) => &eligible.prefill,
            (None, false) => &eligible.standalone,
        }
    }

    /// Names these slots alike at every daemon. A model and its adapters share one name.
    pub fn pool(&self, snapshot: &Snapshot) -> u64 {
        let first = self.slots(snapshot).slots.first();
        let family = first.map(|slot| slot.view.family);
        let parts = [family, self.group, Some(self.are_prefill.into())];
        parts.into_iter().flatten().fold(0, hash::join)
    }

    /// How many have less than `limit` to compute. If none is left, waiting is pointless, and the
    /// planner says why.
    pub fn with_room(&self, snapshot: &Snapshot, limit: u64) -> usize {
        match &self.slots(snapshot).slots[..] {
            [] => usize::MAX,
            slots => slots
                .iter()
                .filter(|slot| slot.load.backlog() < limit)
                .count(),
        }
    }
}
