//! Makes the body and the headers of a leg.

use std::borrow::Cow;

use hyper::{HeaderMap, header::HeaderName};

use crate::{
    body::{
        Api, Chunks, JsonBody, Output, Unresumable,
        json::{BodyEdit, Key, LongMember, MemberChange},
    },
    engine::Leg,
    fleet::PriorityOrder,
};

/// With these, a client could have a worker dial any address, or take another request's KV.
const STEERING: [MemberChange<'_>; 8] = [
    (Key::BootstrapHost, None),
    (Key::BootstrapPort, None),
    (Key::BootstrapRoom, None),
    (Key::BootstrapPair, None),
    (Key::DecodeTpSize, None),
    (Key::DisaggPrefillDpRank, None),
    (Key::RoutedDpRank, None),
    (Key::DataParallelRank, None),
];

/// These go by the output so far, which a new worker would take for part of the prompt.
const NEEDS_OUTPUT: [Key; 11] = [
    Key::CustomLogitProcessor,
    Key::Ebnf,
    Key::JsonSchema,
    Key::NoStopTrim,
    Key::Regex,
    Key::RepetitionPenalty,
    Key::ReturnHiddenStates,
    Key::ReturnRoutedExperts,
    Key::SessionParams,
    Key::StopRegex,
    Key::Watermark,
];

/// Prefill makes one token whatever it is asked for. Its limit is left alone, so that it refuses what decode does.
pub(super) fn body(body: &JsonBody, leg: &Leg<'_>) -> Chunks {
    let (view, changes) = (&leg.to.view, &leg.changes);
    let mut members = Vec::with_capacity(2 * STEERING.len());
    members.extend(STEERING);

    // A client's own would be refused on a retry, as a duplicate.
    let id = format!("\"{}\"", leg.id);
    members.extend([(Key::Rid, Some(&*id)), (Key::RequestId, changes.request_id)]);

    // The other APIs read the rank header.
    let needs_rank =
        matches!(leg.api, Api::Messages | Api::NativeGenerate) && view.has_several_ranks();
    let rank = needs_rank.then(|| leg.to.rank.to_string());
    members.push((Key::RoutedDpRank, rank.as_deref()));

    if leg.output == Output::Prefill {
        members.extend([(Key::Stream, Some("false")), (Key::StreamOptions, None)]);
    }

    // A request without a priority would come after all that have one.
    let order = view
        .info
        .launch
        .as_ref()
        .and_then(|launch| launch.priority_order);
    let priority = body
        .priority
        .zip(order)
        .map(|(priority, order)| match order {
            PriorityOrder::LowestFirst => priority.to_string(),
            PriorityOrder::HighestFirst => (-priority).to_string(),
        });
    members.extend(body.priority.map(|_| (Key::Priority, priority.as_deref())));

    let salt = body.salt_in(changes.cache_epoch);
    members.extend(salt.as_deref().map(|salt| (Key::CacheSalt, Some(salt))));

    if changes.returns_ids && obstacle_to_resuming(leg.api, body).is_none() {
        members.push((Key::ReturnTokenIds, Some("true")));
    }
    let ids = changes.prompt_ids.filter(|_| leg.api == Api::Completions);
    let limits = ids.map(|_| body.limits_after(leg.api, changes.kept_tokens));
    if let Some([most, least]) = &limits {
        members.extend([
            (Key::Prompt, None),
            (Key::MaxTokens, most.as_deref()),
            (Key::MinTokens, least.as_deref()),
        ]);
    }

    let edit = BodyEdit {
        members: &members,
        merged: changes.params,
        long: ids.map(|ids| LongMember {
            key: Key::Prompt,
            before: "",
            value: ids,
            after: "",
        }),
        inner: None,
    };
    body.splice(&edit, None)
}

pub(super) fn other_body(body: &JsonBody, cache_epoch: Option<u64>) -> Chunks {
    let salt = body.salt_in(cache_epoch);
    let mut members = STEERING.to_vec();
    members.extend(salt.as_deref().map(|salt| (Key::CacheSalt, Some(salt))));
    body.splice(
        &BodyEdit {
            members: &members,
            ..BodyEdit::default()
        },
        None,
    )
}

/// Some headers override those members, and one has the worker unpack a body that we could not read.
pub(super) fn headers(headers: &HeaderMap) -> Cow<'_, HeaderMap> {
    let steers = |name: &&HeaderName| {
        name.as_str().starts_with("x-override-") || *name == "x-body-compressed"
    };
    let mut kept = Cow::Borrowed(headers);
    for name in headers.keys().filter(steers) {
        kept.to_mut().remove(name);
    }
    kept
}

pub(super) fn obstacle_to_resuming(api: Api, body: &JsonBody) -> Option<Unresumable> {
    if api != Api::Completions {
        // A streamed chat refuses to return ids.
        Some(Unresumable::NoIds)
    } else {
        NEEDS_OUTPUT
            .into_iter()
            .any(|key| body.is_set(key))
            .then_some(Unresumable::OtherSetting)
    }
}
