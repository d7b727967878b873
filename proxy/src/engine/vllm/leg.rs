//! Makes the changes that each API needs in the body of a leg.

use crate::body::{
    Api, Changes, Chunks, JsonBody, Output,
    json::{BodyEdit, Key, LongMember, MemberChange},
};

/// The most changes that one leg makes to the body's own members.
const MAX_CHANGES: usize = 16;

/// Prefill keeps its blocks only if it ends by length, so its token must not count as a stop.
const ONE_TOKEN: &[MemberChange<'_>] = &[(Key::MaxTokens, Some("1")), (Key::MinTokens, Some("1"))];
const ONE_CHOICE: &[MemberChange<'_>] = &[(Key::N, None), (Key::BestOf, None)];
/// Only some releases have `min_tokens` in Responses, so `ignore_eos` does its job.
const ONE_RESPONSE_TOKEN: &[MemberChange<'_>] = &[
    (Key::MaxOutputTokens, Some("1")),
    (Key::MinTokens, None),
    (Key::IgnoreEos, Some("true")),
    (Key::Stop, None),
    (Key::StopTokenIds, None),
];

/// Messages refuses a thinking budget that is not below `max_tokens`, except on a prefill leg. This
/// value gives the same prompt, and has no budget.
const THINKING_WITHOUT_BUDGET: MemberChange<'_> = (Key::Thinking, Some(r#"{"type":"adaptive"}"#));

pub(crate) fn body(body: &JsonBody, api: Api, output: Output, changes: Changes<'_>) -> Chunks {
    let (mut members, mut sampling_params) = (Vec::with_capacity(MAX_CHANGES), Vec::new());
    if output != Output::AsAsked {
        members.extend([(Key::Stream, Some("false")), (Key::StreamOptions, None)]);
        let sampling = match api {
            Api::Generate => &mut sampling_params,
            _ => &mut members,
        };
        sampling.extend(match api {
            Api::Responses => ONE_RESPONSE_TOKEN,
            _ if changes.may_stop => &ONE_TOKEN[..1],
            _ => ONE_TOKEN,
        });
        if matches!(api, Api::Completions | Api::Chat | Api::Messages)
            && body.has(Key::MaxCompletionTokens)
        {
            sampling.push((Key::MaxCompletionTokens, Some("1")));
        }
        if body.has_several_choices(api) {
            sampling.extend(ONE_CHOICE);
        }
    }
    let is_shortened = output == Output::AsAsked && changes.kept_tokens > 0;
    let limits = is_shortened.then(|| body.limits_after(api, changes.kept_tokens));
    if let Some([most, least]) = &limits {
        members.extend([
            (Key::MaxTokens, most.as_deref()),
            (Key::MaxCompletionTokens, None),
            (Key::MinTokens, least.as_deref()),
        ]);
    }
    members.extend(changes.seed.map(|seed| (Key::Seed, Some(seed))));
    if changes.returns_ids {
        members.push((Key::ReturnTokenIds, Some("true")));
    }
    // Ids are of the prompt as it was cut.
    let is_cut = changes.prompt_ids.is_none() || api != Api::Completions;
    let length = changes
        .cut_to
        .filter(|_| is_cut)
        .map(|tokens| tokens.to_string());
    if let Some(length) = &length {
        members.extend([
            (Key::TruncatePromptTokens, Some(&**length)),
            (Key::TruncationSide, Some(r#""right""#)),
        ]);
    }
    let mut params = changes.params;
    // A chat keeps its truncation, which applies only if the worker ignores the ids.
    let opening = changes
        .prompt_ids
        .filter(|_| api != Api::Completions)
        .map(|_| open_for_ids(params.take()));
    let long = changes.prompt_ids.map(|ids| {
        let (key, before, after) = match &opening {
            Some(opening) => (Key::KvTransferParams, &**opening, "}"),
            None => {
                members.extend([(Key::Prompt, None), (Key::TruncatePromptTokens, None)]);
                (Key::Prompt, "", "")
            }
        };
        LongMember {
            key,
            before,
            value: ids,
            after,
        }
    });
    if (api, output) == (Api::Messages, Output::OneToken) && body.has_type(Key::Thinking, "enabled")
    {
        members.push(THINKING_WITHOUT_BUDGET);
    }
    if changes.refuses_truncation {
        members.extend(body.truncating_member(api).map(|key| (key, None)));
    }
    if changes.is_tagged {
        members.push((Key::SessionId, None));
    }
    let salt = body.salt_in(changes.cache_epoch);
    members.extend(salt.as_deref().map(|salt| (Key::CacheSalt, Some(salt))));

    members.push((Key::RequestId, changes.request_id));
    members.push((Key::KvTransferParams, params));

    let is_nested = api == Api::Generate && changes.nests_params;
    let nested = changes.params.filter(|_| is_nested);
    let new_extra_args = nested
        .filter(|_| !has_extra_args(body))
        .map(|params| format!(r#"{{"kv_transfer_params":{params}}}"#));
    if let Some(extra_args) = new_extra_args.as_deref() {
        sampling_params.push((Key::ExtraArgs, Some(extra_args)));
    }
    let extra_args = BodyEdit {
        members: &[(Key::KvTransferParams, nested)],
        ..BodyEdit::default()
    };
    let sampling_params = BodyEdit {
        members: &sampling_params,
        inner: Some((Key::ExtraArgs, &extra_args)),
        ..BodyEdit::default()
    };
    let edit = BodyEdit {
        members: &members,
        inner: Some((Key::SamplingParams, &sampling_params)),
        merged: None,
        long,
    };
    // That member would have hits reported as stores, which no removal ever follows.
    body.splice(&edit, changes.is_tagged.then_some(Key::KvCacheReportMode))
}

/// The leg of a request that uses an engine, but generates text in none of the five APIs.
pub(super) fn other_body(body: &JsonBody, cache_epoch: Option<u64>) -> Chunks {
    let Some(salt) = body.salt_in(cache_epoch) else {
        return body.sanitized();
    };
    let edit = BodyEdit {
        members: &[(Key::CacheSalt, Some(&salt))],
        ..BodyEdit::default()
    };
    body.splice(&edit, None)
}

fn has_extra_args(body: &JsonBody) -> bool {
    let sampling = body.sampling(Api::Generate);
    let extra_args = sampling.and_then(|sampling| sampling.last(Key::ExtraArgs));
    extra_args.is_some_and(|member| member.inner.is_some())
}

/// Chat takes its prompt's ids among the transfer's params, where a client cannot put them.
fn open_for_ids(params: Option<&str>) -> String {
    let members = params.and_then(|params| params.trim_end().strip_suffix('}'));
    match members.filter(|members| members.trim() != "{") {
        Some(members) => format!(r#"{members},"prompt_token_ids":"#),
        None => r#"{"prompt_token_ids":"#.to_owned(),
    }
}
