//! Chooses the group that serves a request, where a model's workers are in several.

use super::{History, Need, PlanRequest};
use crate::{
    body::Api,
    fleet::{EligibleSlots, GroupSlots, Slot},
    routing::{PlacementRequest, Router, policies::weighted_score},
    util::hash,
};

/// With `None`, the policies choose among the slots of all groups.
pub(super) fn choose<'a>(
    router: &Router,
    eligible: &'a EligibleSlots,
    wanted: &PlanRequest<'_>,
    history: &History,
    needs_pair: bool,
) -> Option<&'a GroupSlots> {
    if eligible.groups.is_empty() {
        return None;
    }
    let (request, is_choosy) = (
        &wanted.placement,
        eligible.has_several_engines && own_api(wanted.need).is_some(),
    );
    let is_untried = |slot| history.is_untried(slot);
    let has_pair = |slot| is_untried(slot) && history.has_untried_partner(slot, eligible);
    let has_weights = eligible.groups.iter().any(|group| group.weight > 0.0);
    let mut able = eligible.groups.iter().filter(|group| {
        if is_choosy && !serves_api(Some(group), eligible, wanted.need) {
            false
        } else if needs_pair {
            group.prefill.slots.iter().any(has_pair)
        } else {
            group.standalone.slots.iter().any(is_untried)
        }
    });
    if let Some(hash) = history
        .group
        .map(|began_in| began_in.hash)
        .or(request.group)
    {
        return able.find(|group| group.hash == hash);
    }
    let open = able.filter(|group| group.weight > 0.0 || !has_weights);
    let of_session = router.sessions.group_of(request);
    if let Some(known) = of_session.or(history.queued_for_group)
        && let Some(group) = open.clone().find(|group| group.hash == known)
    {
        return Some(group);
    }
    // Going by the session's hash, all daemons give a new session the same group.
    let key = request.session.unwrap_or_else(|| fastrand::u64(..));
    let score = |group: &&GroupSlots| weighted_score(hash::join(key, group.hash), group.weight);
    open.filter(|_| has_weights || is_choosy).min_by_key(score)
}

/// Whether the policies may choose among all groups. Other weights must not finish an answer.
pub(super) fn may_use_any(eligible: &EligibleSlots, history: &History) -> bool {
    let mut slots = eligible.serving.slots.iter();
    (history.group).is_none_or(|group| slots.all(|slot| group.pairs_with(slot.view.group.key)))
}

/// Whether every slot is in the group that an administrator has asked for, if any.
pub(super) fn are_all_as_asked(eligible: &EligibleSlots, request: &PlacementRequest<'_>) -> bool {
    let mut slots = eligible.serving.slots.iter();
    (request.group).is_none_or(|hash| slots.all(|slot| slot.view.group.key.hash == hash))
}

fn own_api(need: Need<'_>) -> Option<Api> {
    match need {
        Need::Generation(text) if text.api.is_engines_own() => Some(text.api),
        _ => None,
    }
}

/// Whether all slots of the group, or with `None` of all groups, have the request's API.
pub(super) fn serves_api(
    group: Option<&GroupSlots>,
    eligible: &EligibleSlots,
    need: Need<'_>,
) -> bool {
    let Some(api) = own_api(need) else {
        return true;
    };
    let serves = |slot: &Slot| slot.view.capabilities.serves(api);
    match (eligible.has_several_engines, group) {
        (false, _) => eligible.serving.slots.first().is_none_or(serves),
        (true, None) => false,
        (true, Some(group)) => group
            .prefill
            .slots
            .iter()
            .chain(&group.standalone.slots)
            .all(serves),
    }
}
