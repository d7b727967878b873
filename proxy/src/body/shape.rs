//! What kind of answer a body asks for.
//!
//! vLLM coerces values (`"n": "2"` asks for two), so anything not plainly harmless is taken for
//! the case that is always right: no transfer.

use super::{Api, JsonBody, member::Key, scan};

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
        let text = self.value(Key::Stream).map(String::from_utf8_lossy);
        text.is_some_and(|text| {
            let word = text.trim_matches('"');
            let spellings = ["true", "1", "1.0", "t", "y", "yes", "on"];
            spellings.iter().any(|yes| word.eq_ignore_ascii_case(yes))
        })
    }

    /// Such a stream can be silent for as long as the model reasons.
    pub fn hides_reasoning(&self) -> bool {
        self.value(Key::IncludeReasoning) == Some(b"false")
    }

    pub fn previous_response(&self) -> Option<String> {
        serde_json::from_slice(self.value(Key::PreviousResponseId)?).ok()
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
        let is_list = |key| value(key).is_some_and(scan::lists_several);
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
        } else if api == Api::Responses && value(Key::Tools).is_some_and(has_server_tool) {
            Some(DecodeOnlyReason::ServerTools)
        } else {
            None
        }
    }
}

/// After running such a tool, vLLM starts another engine request with the same transfer params.
fn has_server_tool(tools: &[u8]) -> bool {
    #[derive(serde::Deserialize)]
    struct Tool {
        #[serde(default)]
        r#type: String,
    }
    let runs_on_worker = |tool: &Tool| {
        ["mcp", "web_search", "code_interpreter", "container"]
            .iter()
            .any(|kind| tool.r#type.starts_with(kind))
    };
    serde_json::from_slice::<Vec<Tool>>(tools)
        .map_or(true, |tools| tools.iter().any(runs_on_worker))
}
