//! The APIs that generate text, and what each needs changed on a leg.

use super::{JsonBody, Pieces, member::Key, splice::Edit};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Api {
    Completions,
    Chat,
    Responses,
    Messages,
    Generate,
}

/// What the proxy puts into a leg's body.
#[derive(Clone, Copy)]
pub(crate) struct Transfer<'a> {
    /// The leg's `X-Request-Id`, which needs no escaping.
    pub request_id: &'a str,
    /// `kv_transfer_params`, as JSON.
    pub params: Option<&'a str>,
}

type Change<'a> = (Key, Option<&'a str>);

/// Prefill keeps its blocks only if it ends by length, so its token must not count as a stop.
const ONE_TOKEN: &[Change<'_>] = &[(Key::MaxTokens, Some("1")), (Key::MinTokens, Some("1"))];
/// Responses has no `min_tokens`.
const ONE_RESPONSE_TOKEN: &[Change<'_>] = &[
    (Key::MaxOutputTokens, Some("1")),
    (Key::IgnoreEos, Some("true")),
    (Key::Stop, None),
    (Key::StopTokenIds, None),
];

impl JsonBody {
    /// The client's request as it is, with our id and params.
    pub fn full_leg(&self, api: Api, transfer: Transfer<'_>) -> Pieces {
        self.leg(api, transfer, Vec::new(), &[])
    }

    /// The same prompt, asking for one token and no stream.
    pub fn one_token_leg(&self, api: Api, transfer: Transfer<'_>) -> Pieces {
        let mut members = vec![(Key::Stream, Some("false")), (Key::StreamOptions, None)];
        match api {
            Api::Generate => return self.leg(api, transfer, members, ONE_TOKEN),
            Api::Responses => members.extend(ONE_RESPONSE_TOKEN),
            Api::Completions | Api::Chat | Api::Messages => members.extend(ONE_TOKEN),
        }
        if api != Api::Responses && self.root.last(Key::MaxCompletionTokens).is_some() {
            members.push((Key::MaxCompletionTokens, Some("1")));
        }
        self.leg(api, transfer, members, &[])
    }

    fn leg(
        &self,
        api: Api,
        transfer: Transfer<'_>,
        members: Vec<Change<'_>>,
        sampling_params: &[Change<'_>],
    ) -> Pieces {
        // Responses ignores the header, and adds `_0` to this id. The connector finds the peer's
        // address only if a dash comes between.
        let id = (api == Api::Responses).then(|| format!("\"{}-\"", transfer.request_id));
        let mut members: Vec<Change<'_>> = members;
        members.push((Key::RequestId, id.as_deref()));
        members.push((Key::KvTransferParams, transfer.params));
        let members = &members;
        self.splice(&Edit {
            members,
            sampling_params,
        })
    }
}
