//! Lists the APIs that generate text, and makes the changes that each needs in the body of a leg.

use super::{Chunks, JsonBody, member::Key, splice::Edit};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Api {
    Completions,
    Chat,
    Responses,
    Messages,
    Generate,
}

impl Api {
    pub const fn path(self) -> &'static str {
        match self {
            Self::Completions => "/v1/completions",
            Self::Chat => "/v1/chat/completions",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
            Self::Generate => "/inference/v1/generate",
        }
    }
}

/// How much a leg asks for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Output {
    /// As much as the client asked for.
    AsAsked,
    /// One token, and no stream.
    OneToken,
}

/// What the proxy puts into a leg's body, as JSON.
#[derive(Clone, Copy)]
pub(crate) struct Additions<'a> {
    pub request_id: Option<&'a str>,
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
    pub fn leg(&self, api: Api, output: Output, additions: Additions<'_>) -> Chunks {
        let (mut members, mut sampling_params) = (Vec::new(), &[][..]);
        if output == Output::OneToken {
            members.extend([(Key::Stream, Some("false")), (Key::StreamOptions, None)]);
            match api {
                Api::Generate => sampling_params = ONE_TOKEN,
                Api::Responses => members.extend(ONE_RESPONSE_TOKEN),
                Api::Completions | Api::Chat | Api::Messages => {
                    members.extend(ONE_TOKEN);
                    members.extend(
                        self.root
                            .last(Key::MaxCompletionTokens)
                            .map(|member| (member.key, Some("1"))),
                    );
                }
            }
        }
        members.extend([
            (Key::RequestId, additions.request_id),
            (Key::KvTransferParams, additions.params),
        ]);
        self.splice(&Edit {
            members: &members,
            sampling_params,
        })
    }
}
