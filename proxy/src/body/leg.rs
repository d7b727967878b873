//! Says what the proxy changes in the body of a leg. Each engine makes those changes in its own way.

use bytes::Bytes;

/// How much a leg asks for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Output {
    /// As much as the client asked for.
    AsAsked,
    /// One token and no stream, from a prefill worker that is to keep the prompt's blocks.
    Prefill,
    /// One token and no stream, from a decode worker that is only to fetch those blocks.
    OneToken,
}

/// What the proxy changes in a leg's body, besides how much it asks for.
#[derive(Clone, Copy, Default)]
pub(crate) struct Changes<'a> {
    /// As JSON.
    pub request_id: Option<&'a str>,
    /// As JSON.
    pub params: Option<&'a str>,
    /// Repeats the params in token generate's `extra_args`, where older releases read them.
    pub nests_params: bool,
    /// Has a prompt that is too long refused, rather than cut to fit.
    pub refuses_truncation: bool,
    /// The leg has a tag in its header, which the body must neither hide nor distort.
    pub is_tagged: bool,
    /// Asks for the ids of the prompt and of the output.
    pub returns_ids: bool,
    /// They stand for the prompt, in a completion or a chat.
    pub prompt_ids: Option<&'a Bytes>,
    /// How many of those ids are output that the client already has.
    pub kept_tokens: u64,
    /// Goes into the salt, so that the worker finds nothing that it cached before.
    pub cache_epoch: Option<u64>,
    /// Keeps only this many tokens at the prompt's start.
    pub cut_to: Option<u64>,
    /// Prefill's token is the answer's first, so it must be free to end the answer.
    pub may_stop: bool,
    /// As JSON.
    pub seed: Option<&'a str>,
}
