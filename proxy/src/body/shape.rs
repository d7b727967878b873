//! Reads what kind of answer a body asks for, and whether a KV transfer can serve it.
//!
//! vLLM coerces values, so `"n": "2"` asks for two choices. A request with a doubtful value is
//! therefore served without a transfer, which is always correct.

use super::{
    Api, JsonBody,
    member::{Key, Summary},
};

/// No more of a response's id is read. Even if it is all escapes, such an id is too long to look up.
const MAX_RESPONSE_ID: usize = 8 << 10;

/// Why decode serves a request without a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DecodeOnlyReason {
    SeveralChoices,
    PromptList,
    BeamSearch,
    PromptLogprobs,
    StoredState,
    ServerTools,
    PrefillKeptNothing,
    ShortPrompt,
    NoPrefill,
    HiddenReasoning,
}

impl DecodeOnlyReason {
    pub const ALL: [Self; 10] = [
        Self::SeveralChoices,
        Self::PromptList,
        Self::BeamSearch,
        Self::PromptLogprobs,
        Self::StoredState,
        Self::ServerTools,
        Self::PrefillKeptNothing,
        Self::ShortPrompt,
        Self::NoPrefill,
        Self::HiddenReasoning,
    ];

    pub fn label(self) -> &'static str {
        match self {
            Self::SeveralChoices => "n",
            Self::PromptList => "prompt_list",
            Self::BeamSearch => "beam_search",
            Self::PromptLogprobs => "prompt_logprobs",
            Self::StoredState => "stored_state",
            Self::ServerTools => "server_tools",
            Self::PrefillKeptNothing => "no_params",
            Self::ShortPrompt => "short_prompt",
            Self::NoPrefill => "no_prefill",
            Self::HiddenReasoning => "hidden_reasoning",
        }
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::SeveralChoices => "a request with n > 1",
            Self::PromptList => "a request with several prompts",
            Self::BeamSearch => "beam search",
            Self::PromptLogprobs => "a request for prompt logprobs",
            Self::StoredState => "a background or follow-up response",
            Self::ServerTools => "a response with tools that the worker runs",
            Self::PrefillKeptNothing => "a request whose prefill returned no transfer params",
            Self::ShortPrompt => "a short prompt",
            Self::NoPrefill => "a request with no prefill worker",
            Self::HiddenReasoning => "a response that hides its reasoning",
        }
    }
}

impl JsonBody {
    pub fn streams(&self) -> bool {
        self.value(Key::Stream).is_some_and(|value| {
            let ([b'"', word @ .., b'"'] | word) = value;
            let spellings = ["true", "1", "1.0", "t", "y", "yes", "on"];
            spellings
                .iter()
                .any(|yes| word.eq_ignore_ascii_case(yes.as_bytes()))
        })
    }

    /// Such a stream can be silent for as long as the model reasons.
    pub fn hides_reasoning(&self) -> bool {
        self.value(Key::IncludeReasoning) == Some(b"false")
    }

    /// An id that is too long to be valid is cut short, and is still too long.
    pub fn previous_response(&self) -> Option<String> {
        match self.value(Key::PreviousResponseId)? {
            [b'"', id @ ..] if id.len() > MAX_RESPONSE_ID => {
                Some(String::from_utf8_lossy(&id[..MAX_RESPONSE_ID]).into_owned())
            }
            value @ [b'"', ..] => serde_json::from_slice(value).ok(),
            _ => None,
        }
    }

    /// One transfer carries one sequence, and decode ignores it when it must score the prompt.
    pub fn decode_only_reason(&self, api: Api) -> Option<DecodeOnlyReason> {
        let sampling = match api {
            Api::Generate => self.root.last(Key::SamplingParams)?.inner.as_ref()?,
            _ => &self.root,
        };
        let value = |key| sampling.value(&self.bytes, key);
        let is_on = |key| value(key).is_some_and(|value| !matches!(value, b"false" | b"0"));
        let above_one = |key| value(key).is_some_and(|value| !matches!(value, b"1" | b"1.0"));
        let is_list = |key| self.summary(key) == Some(&Summary::SeveralPrompts);
        // After it runs a tool, vLLM starts another engine request with the same transfer params.
        let may_run_tools = value(Key::Tools).is_some()
            && self.summary(Key::Tools) != Some(&Summary::OnlyClientTools);
        // Chat's `top_logprobs` defaults to 0, so `echo` alone makes it score the prompt.
        let echoes_logprobs =
            is_on(Key::Echo) && (api == Api::Chat || value(Key::Logprobs).is_some());

        if is_on(Key::UseBeamSearch) {
            Some(DecodeOnlyReason::BeamSearch)
        } else if above_one(Key::N) || above_one(Key::BestOf) {
            Some(DecodeOnlyReason::SeveralChoices)
        } else if api == Api::Completions
            && (is_list(Key::Prompt)
                || is_list(Key::PromptEmbeds)
                || value(Key::Prompt).and(value(Key::PromptEmbeds)).is_some())
        {
            Some(DecodeOnlyReason::PromptList)
        } else if value(Key::PromptLogprobs).is_some() || echoes_logprobs {
            Some(DecodeOnlyReason::PromptLogprobs)
        } else if api == Api::Responses
            && (is_on(Key::Background) || value(Key::PreviousResponseId).is_some())
        {
            Some(DecodeOnlyReason::StoredState)
        } else if api == Api::Responses && may_run_tools {
            Some(DecodeOnlyReason::ServerTools)
        } else {
            None
        }
    }
}
