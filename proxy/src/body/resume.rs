//! Reads whether a request's stream could go on from the middle on another worker, and what that
//! must respect. A doubtful value counts against it.

use serde::Deserialize;

use super::{Api, JsonBody, json::Key, labelled::labelled, overrides::StreamOptions};

/// No longer `stop` or `stream_options` is parsed.
const MAX_SETTING: usize = 4 << 10;

labelled! {
    /// Why a stream is not resumed. The first few follow from the request alone.
    enum Unresumable {
        Api = "api",
        SeveralSequences = "several_sequences",
        Penalty = "penalty",
        Grammar = "grammar",
        Media = "media",
        OtherSetting = "other_setting",
        NoIds = "no_ids",
        ToolCall = "tool_call",
        Memory = "memory",
        Limit = "limit",
        NoTokenizer = "no_tokenizer",
        NoSafeCut = "no_safe_cut",
        NoAnswer = "no_answer",
        IdsIgnored = "ids_ignored",
        Parser = "parser",
    }
}

/// What the request says about its stream.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct StreamSettings {
    pub is_chat: bool,
    pub stop: Vec<String>,
    /// How many characters vLLM holds back, in case they begin a stop string.
    pub lag: usize,
    pub wants_ids: bool,
    pub wants_logprobs: bool,
    pub wants_usage: bool,
    pub has_tools: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Stop {
    One(String),
    Several(Vec<String>),
}

/// With any of these, the worker makes more of the prompt than its ids.
const NEEDS_PROMPT: [Key; 6] = [
    Key::Echo,
    Key::MmPayload,
    Key::PromptEmbeds,
    Key::ReturnPromptText,
    Key::ReturnTokenOffsets,
    Key::Suffix,
];

/// These go by the output so far, which a new worker would take for part of the prompt.
const NEEDS_OUTPUT: [Key; 6] = [
    Key::BadWords,
    Key::RepetitionDetection,
    Key::ReturnWeightVersions,
    Key::RoutedExpertsPromptStart,
    Key::ThinkingTokenBudget,
    Key::VllmXargs,
];

impl JsonBody {
    pub fn stream_settings(&self, api: Api) -> Result<StreamSettings, Unresumable> {
        if let Some(obstacle) = self.obstacle_to_resuming(api) {
            return Err(obstacle);
        }
        let stop = match self.setting(Key::Stop)? {
            Some(Stop::One(text)) => vec![text],
            Some(Stop::Several(texts)) => texts,
            None => Vec::new(),
        };
        // Only plain numbers can be lowered by the tokens that were kept.
        for key in [Key::MaxTokens, Key::MaxCompletionTokens, Key::MinTokens] {
            self.setting::<u64>(key)?;
        }
        let is_true = |key| Ok(self.setting(key)? == Some(true));
        let longest = stop.iter().map(|text| text.chars().count()).max();
        let options = self.setting::<StreamOptions>(Key::StreamOptions)?;
        Ok(StreamSettings {
            is_chat: api == Api::Chat,
            lag: if is_true(Key::IncludeStopStrInOutput)? {
                0
            } else {
                longest.unwrap_or(0).saturating_sub(1)
            },
            stop,
            wants_ids: is_true(Key::ReturnTokenIds)?,
            // A completion's logprobs are a number, and so are refused. Their offsets would restart.
            wants_logprobs: is_true(Key::Logprobs)?,
            wants_usage: options.is_some_and(StreamOptions::asks_for_usage),
            has_tools: self.is_set(Key::Tools),
        })
    }

    fn obstacle_to_resuming(&self, api: Api) -> Option<Unresumable> {
        let is_set = |key| self.is_set(key);
        let forces_tool = (self.value(Key::ToolChoice))
            .is_some_and(|choice| !matches!(choice, br#""auto""# | br#""none""#));
        let has_format = is_set(Key::ResponseFormat) && !self.has_type(Key::ResponseFormat, "text");
        if !matches!(api, Api::Completions | Api::Chat) {
            Some(Unresumable::Api)
        } else if self.has_several_sequences(api) {
            Some(Unresumable::SeveralSequences)
        } else if is_set(Key::FrequencyPenalty) || is_set(Key::PresencePenalty) {
            Some(Unresumable::Penalty)
        } else if forces_tool || has_format || is_set(Key::StructuredOutputs) {
            Some(Unresumable::Grammar)
        } else if self.contents.has_media {
            Some(Unresumable::Media)
        } else if NEEDS_PROMPT.into_iter().chain(NEEDS_OUTPUT).any(is_set)
            || self.value(Key::PromptLogprobs).is_some()
        {
            Some(Unresumable::OtherSetting)
        } else {
            None
        }
    }

    /// Whether a worker that is given the prompt's ids is spared tokenizing it, and answers the same.
    pub fn gains_from_ids(&self, api: Api) -> bool {
        let has_text = match api {
            Api::Completions => (self.value(Key::Prompt)).is_some_and(|value| value[0] == b'"'),
            // A chat ignores the ids if any part of it is not text.
            Api::Chat => !self.contents.has_media,
            Api::Responses | Api::Messages | Api::Generate | Api::NativeGenerate => false,
        };
        has_text && !NEEDS_PROMPT.into_iter().any(|key| self.is_set(key))
    }

    /// The leg's `max_tokens` and `min_tokens`, when its prompt already holds some of the output.
    pub fn limits_after(&self, api: Api, kept: u64) -> [Option<String>; 2] {
        let least = self.setting::<u64>(Key::MinTokens).ok().flatten();
        [self.max_tokens(api), least].map(|limit| Some(limit?.saturating_sub(kept).to_string()))
    }

    /// False for the values that clients send when they mean nothing by a member.
    pub fn is_set(&self, key: Key) -> bool {
        let is_off =
            |value: &[u8]| matches!(value, b"false" | b"0" | b"0.0" | b"[]" | b"{}" | b"\"\"");
        // For these, 0 is a setting.
        let takes_zero = matches!(
            key,
            Key::ThinkingTokenBudget | Key::RoutedExpertsPromptStart
        );
        self.value(key)
            .is_some_and(|value| takes_zero || !is_off(value))
    }

    pub(super) fn setting<'a, T: Deserialize<'a>>(
        &'a self,
        key: Key,
    ) -> Result<Option<T>, Unresumable> {
        match self.value(key) {
            None => Ok(None),
            Some(value) if value.len() > MAX_SETTING => Err(Unresumable::OtherSetting),
            Some(value) => serde_json::from_slice(value)
                .map(Some)
                .or(Err(Unresumable::OtherSetting)),
        }
    }
}
