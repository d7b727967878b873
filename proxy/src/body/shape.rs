//! Reads what kind of answer a body asks for, and whether a KV transfer can serve it.
//!
//! vLLM coerces values, so `"n": "2"` asks for two choices. A request with a doubtful value is
//! therefore served without a transfer, which is always correct.

use super::{
    Api, JsonBody,
    json::{Key, Object, Summary},
    labelled::labelled,
};

/// No more of a response's id is read. Even if it is all escapes, such an id is too long to look up.
const MAX_RESPONSE_ID: usize = 8 << 10;
/// A longer chat template is not read.
const MAX_TEMPLATE: usize = 256 << 10;
/// Only completions have a default limit.
const DEFAULT_COMPLETION_TOKENS: u64 = 16;

labelled! {
    /// Why decode serves a request without a transfer.
    enum DecodeOnlyReason {
        SeveralChoices = "n",
        PromptList = "prompt_list",
        BeamSearch = "beam_search",
        PromptLogprobs = "prompt_logprobs",
        StoredState = "stored_state",
        ServerTools = "server_tools",
        PrefillKeptNothing = "no_params",
        ShortPrompt = "short_prompt",
        NoPrefill = "no_prefill",
        HiddenReasoning = "hidden_reasoning",
        ForcedTool = "forced_tool",
        Truncation = "truncation",
        UnpinnedRank = "unpinned_rank",
        HoldEnded = "hold_ended",
        CachedOnDecode = "cached_on_decode",
        RemoteMedia = "remote_media",
        UnlikePrompts = "unlike_prompts",
        UnlikeWorkers = "unlike_workers",
        RecurrentState = "recurrent_state",
        RoutedExperts = "routed_experts",
    }
}

impl DecodeOnlyReason {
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
            Self::ForcedTool => "a message that must call a named tool",
            Self::Truncation => "a request whose prompt may be truncated",
            Self::UnpinnedRank => "a request in an API whose prefill rank cannot be chosen",
            Self::HoldEnded => "a request that outlasted prefill's hold",
            Self::CachedOnDecode => "a prompt that decode has cached",
            Self::RemoteMedia => "a request with a media URL",
            Self::UnlikePrompts => "a chat that two workers may render differently",
            Self::UnlikeWorkers => "a request whose workers cannot exchange KV",
            Self::RecurrentState => "a long answer from a model with recurrent state",
            Self::RoutedExperts => "a request for the whole prompt's routed experts",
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

    /// Whether a worker that returns routed experts may leave out those of the prompt's start.
    pub fn skips_routed_experts(&self, api: Api) -> bool {
        self.is_on(api, Key::RoutedExpertsPromptStart)
    }

    /// Whether the client's own template asks for the date or the time.
    fn has_timed_template(&self) -> bool {
        self.value(Key::ChatTemplate).is_some_and(|template| {
            template.len() > MAX_TEMPLATE
                || memchr::memmem::find(template, b"strftime_now").is_some()
        })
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

    /// The object that holds the sampling settings.
    pub fn sampling(&self, api: Api) -> Option<&Object> {
        match api {
            Api::Generate | Api::NativeGenerate => {
                self.root.last(Key::SamplingParams)?.inner.as_ref()
            }
            _ => Some(&self.root),
        }
    }

    /// The most tokens that the answer may have, if the body gives a plain number.
    pub fn max_tokens(&self, api: Api) -> Option<u64> {
        let value = |key| self.sampling_value(api, key);
        let limit = match api {
            Api::Completions if value(Key::MaxTokens).is_none() => {
                return Some(DEFAULT_COMPLETION_TOKENS);
            }
            Api::Responses => value(Key::MaxOutputTokens),
            Api::NativeGenerate => value(Key::MaxNewTokens),
            Api::Chat => value(Key::MaxCompletionTokens).or(value(Key::MaxTokens)),
            Api::Completions | Api::Messages | Api::Generate => value(Key::MaxTokens),
        };
        let digits = limit.filter(|digits| digits.len() < 20)?;
        str::from_utf8(digits).ok()?.parse().ok()
    }

    /// Whether a long prompt is to be cut to whatever fits beside the answer.
    pub fn truncates_to_fit(&self, api: Api) -> bool {
        self.truncating_member(api).is_some()
    }

    /// Whether a leg can ask for just the prompt's start. A cut could fall inside a picture.
    pub fn can_be_cut(&self, api: Api) -> bool {
        let has = |key| self.value(key).is_some();
        matches!(api, Api::Completions | Api::Chat)
            && !self.contents.has_media
            && ![Key::TruncatePromptTokens, Key::PromptEmbeds, Key::MmPayload]
                .into_iter()
                .any(has)
    }

    pub fn truncating_member(&self, api: Api) -> Option<Key> {
        match api {
            // vLLM takes a null for "auto".
            Api::Responses => {
                let value = &self.bytes[self.root.last(Key::Truncation)?.value.clone()];
                (value != br#""disabled""#).then_some(Key::Truncation)
            }
            Api::Completions | Api::Chat => {
                let length = self.value(Key::TruncatePromptTokens)?;
                let is_fixed = length.first().is_some_and(u8::is_ascii_digit);
                (!is_fixed).then_some(Key::TruncatePromptTokens)
            }
            Api::Messages | Api::Generate | Api::NativeGenerate => None,
        }
    }

    /// One transfer carries one sequence, and decode ignores it when it must score the prompt.
    pub fn decode_only_reason(&self, api: Api) -> Option<DecodeOnlyReason> {
        let value = |key| self.sampling_value(api, key);
        // After it runs a tool, vLLM starts another engine request with the same transfer params.
        let may_run_tools = value(Key::Tools).is_some()
            && self.summary(Key::Tools) != Some(&Summary::OnlyClientTools);

        if self.uses_beam_search(api) {
            Some(DecodeOnlyReason::BeamSearch)
        } else if self.has_prompt_list(api) {
            Some(DecodeOnlyReason::PromptList)
        } else if self.scores_prompt(api) {
            Some(DecodeOnlyReason::PromptLogprobs)
        } else if self.runs_in_background(api)
            || (api == Api::Responses && value(Key::PreviousResponseId).is_some())
        {
            Some(DecodeOnlyReason::StoredState)
        } else if self.contents.has_remote_media {
            // Each worker would fetch it, and they might get different pictures.
            Some(DecodeOnlyReason::RemoteMedia)
        } else if self.has_timed_template() {
            Some(DecodeOnlyReason::UnlikePrompts)
        } else if api == Api::Responses && may_run_tools {
            Some(DecodeOnlyReason::ServerTools)
        } else if api == Api::Messages && self.has_type(Key::ToolChoice, "tool") {
            // vLLM would parse prefill's one token as the tool's input, and answer 400.
            Some(DecodeOnlyReason::ForcedTool)
        } else if self.has_several_choices(api) {
            // This comes last, because the planner can overcome it if it is the only reason.
            Some(DecodeOnlyReason::SeveralChoices)
        } else {
            None
        }
    }

    pub fn has_several_sequences(&self, api: Api) -> bool {
        self.uses_beam_search(api) || self.has_several_choices(api) || self.has_prompt_list(api)
    }

    pub(super) fn uses_beam_search(&self, api: Api) -> bool {
        self.is_on(api, Key::UseBeamSearch)
    }

    pub fn has_several_choices(&self, api: Api) -> bool {
        let value = |key| self.sampling_value(api, key);
        let above_one = |key| value(key).is_some_and(|value| !matches!(value, b"1" | b"1.0"));
        above_one(Key::N) || above_one(Key::BestOf)
    }

    pub(super) fn has_prompt_list(&self, api: Api) -> bool {
        let is_list = |key| self.summary(key) == Some(&Summary::SeveralPrompts);
        match api {
            Api::Completions => {
                let has_both = self.value(Key::Prompt).and(self.value(Key::PromptEmbeds));
                is_list(Key::Prompt) || is_list(Key::PromptEmbeds) || has_both.is_some()
            }
            Api::NativeGenerate => is_list(Key::Text) || is_list(Key::InputIds),
            _ => false,
        }
    }

    pub fn scores_prompt(&self, api: Api) -> bool {
        if api == Api::NativeGenerate {
            return self.is_set(Key::ReturnLogprob)
                && self
                    .value(Key::LogprobStartLen)
                    .is_some_and(|start| start != b"-1");
        }
        let has = |key| self.sampling_value(api, key).is_some();
        // Chat's `top_logprobs` defaults to 0, so `echo` alone makes it score the prompt.
        has(Key::PromptLogprobs)
            || self.is_on(api, Key::Echo) && (api == Api::Chat || has(Key::Logprobs))
    }

    pub fn sets_stream_interval(&self, api: Api) -> bool {
        self.sampling_value(api, Key::StreamInterval)
            .is_some_and(|value| value != b"1")
    }

    pub fn runs_in_background(&self, api: Api) -> bool {
        api == Api::Responses && self.is_on(api, Key::Background)
    }

    fn is_on(&self, api: Api, key: Key) -> bool {
        let value = self.sampling_value(api, key);
        value.is_some_and(|value| !matches!(value, b"false" | b"0"))
    }

    fn sampling_value(&self, api: Api, key: Key) -> Option<&[u8]> {
        self.sampling(api)?.value(&self.bytes, key)
    }
}
