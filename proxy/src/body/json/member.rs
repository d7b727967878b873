//! Lists the JSON members that the proxy reads or changes, and records where they lie in a body.

use std::{borrow::Cow, ops::Range};

/// Returns the text of a JSON string, or `None` for any other value and for one of more than `limit`
/// bytes. The limit keeps a client from having a huge string copied.
#[inline]
pub(crate) fn unquote(value: &[u8], limit: usize) -> Option<Cow<'_, [u8]>> {
    match value {
        _ if value.len() > limit => None,
        [b'"', plain @ .., b'"'] if !plain.contains(&b'\\') => Some(plain.into()),
        _ => {
            let text: String = serde_json::from_slice(value).ok()?;
            Some(text.into_bytes().into())
        }
    }
}

macro_rules! keys {
    ($($variant:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Key {
            $($variant,)*
        }

        impl Key {
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            fn named(name: &[u8]) -> Option<Self> {
                $(if name == $name.as_bytes() {
                    return Some(Self::$variant);
                })*
                None
            }
        }
    };
}

keys! {
    Background = "background",
    BadWords = "bad_words",
    BestOf = "best_of",
    BootstrapHost = "bootstrap_host",
    BootstrapPair = "bootstrap_pair_key",
    BootstrapPort = "bootstrap_port",
    BootstrapRoom = "bootstrap_room",
    CacheSalt = "cache_salt",
    ChatTemplate = "chat_template",
    CustomLogitProcessor = "custom_logit_processor",
    DataParallelRank = "data_parallel_rank",
    DecodeTpSize = "decode_tp_size",
    DisaggPrefillDpRank = "disagg_prefill_dp_rank",
    Ebnf = "ebnf",
    EcTransferParams = "ec_transfer_params",
    Echo = "echo",
    ExtraArgs = "extra_args",
    FrequencyPenalty = "frequency_penalty",
    IgnoreEos = "ignore_eos",
    IncludeReasoning = "include_reasoning",
    IncludeStopStrInOutput = "include_stop_str_in_output",
    Input = "input",
    InputIds = "input_ids",
    Instructions = "instructions",
    JsonSchema = "json_schema",
    KvCacheReportMode = "kv_cache_report_mode",
    KvTransferParams = "kv_transfer_params",
    LogprobStartLen = "logprob_start_len",
    Logprobs = "logprobs",
    LoraPath = "lora_path",
    MaxCompletionTokens = "max_completion_tokens",
    MaxNewTokens = "max_new_tokens",
    MaxOutputTokens = "max_output_tokens",
    MaxTokens = "max_tokens",
    Messages = "messages",
    MinTokens = "min_tokens",
    MmPayload = "mm_payload",
    Model = "model",
    N = "n",
    NoStopTrim = "no_stop_trim",
    PresencePenalty = "presence_penalty",
    PreviousResponseId = "previous_response_id",
    Priority = "priority",
    Prompt = "prompt",
    PromptCache = "prompt_cache_key",
    PromptEmbeds = "prompt_embeds",
    PromptLogprobs = "prompt_logprobs",
    Regex = "regex",
    RepetitionDetection = "repetition_detection",
    RepetitionPenalty = "repetition_penalty",
    RequestId = "request_id",
    ResponseFormat = "response_format",
    ReturnHiddenStates = "return_hidden_states",
    ReturnLogprob = "return_logprob",
    ReturnPromptText = "return_prompt_text",
    ReturnRoutedExperts = "return_routed_experts",
    ReturnTokenIds = "return_token_ids",
    ReturnTokenOffsets = "return_token_offsets",
    ReturnWeightVersions = "return_weight_versions",
    Rid = "rid",
    RoutedDpRank = "routed_dp_rank",
    RoutedExpertsPromptStart = "routed_experts_prompt_start",
    SamplingParams = "sampling_params",
    SamplingSeed = "sampling_seed",
    Seed = "seed",
    SessionId = "session_id",
    SessionParams = "session_params",
    Stop = "stop",
    StopRegex = "stop_regex",
    StopTokenIds = "stop_token_ids",
    Stream = "stream",
    StreamInterval = "stream_interval",
    StreamOptions = "stream_options",
    StructuredOutputs = "structured_outputs",
    Suffix = "suffix",
    System = "system",
    Temperature = "temperature",
    Text = "text",
    Thinking = "thinking",
    ThinkingTokenBudget = "thinking_token_budget",
    TokenIds = "token_ids",
    ToolChoice = "tool_choice",
    Tools = "tools",
    TruncatePromptTokens = "truncate_prompt_tokens",
    Truncation = "truncation",
    TruncationSide = "truncation_side",
    UseBeamSearch = "use_beam_search",
    User = "user",
    UserId = "user_id",
    VllmXargs = "vllm_xargs",
    Watermark = "watermark",
}

impl Key {
    /// Recognises a key, given with its quotes, however its letters are escaped.
    pub fn parse(quoted: &[u8]) -> Option<Self> {
        // The longest name, with every letter written as a six-byte escape.
        const LONGEST: usize = 2 + 6 * "routed_experts_prompt_start".len();
        Self::named(&unquote(quoted, LONGEST)?)
    }

    /// Whether vLLM hands this object's members on to the engine, transfer params included.
    pub fn reaches_engine(self) -> bool {
        matches!(
            self,
            Self::ExtraArgs | Self::SamplingParams | Self::VllmXargs
        )
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Object {
    /// From the opening brace to just after the closing one.
    pub span: Range<usize>,
    /// The members that have a [`Key`], in order and including repeats.
    pub members: Vec<Member>,
    /// Whether the object has no member at all, with or without a [`Key`].
    pub is_empty: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub key: Key,
    /// From just after the brace or comma before it, to the comma or brace after it.
    pub span: Range<usize>,
    pub value: Range<usize>,
    /// The value's own members, if it is an object that reaches the engine.
    pub inner: Option<Object>,
    pub summary: Option<Summary>,
}

/// A fact about the inside of a value. The scan notes it, so that nothing reads the value again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Summary {
    /// A prompt is a list of two or more texts or lists, rather than one text or one list of ids.
    SeveralPrompts,
    /// `tools` is a list, and the client runs every tool in it.
    OnlyClientTools,
    /// Where the one value lies that is read in this object: the `session_id` of `session_params`,
    /// or the `type` of a member such as `tool_choice`.
    InnerValue(Range<usize>),
}

impl Object {
    /// If a member is repeated, the last one counts, as in Python.
    pub fn last(&self, key: Key) -> Option<&Member> {
        self.members.iter().rfind(|member| member.key == key)
    }

    /// A member's raw value, unless it is absent or null.
    pub fn value<'a>(&self, body: &'a [u8], key: Key) -> Option<&'a [u8]> {
        let value = &body[self.last(key)?.value.clone()];
        (value != b"null").then_some(value)
    }
}

/// What a body's messages and parts hold.
#[derive(Clone, Debug, Default)]
pub(crate) struct Contents {
    /// Some part is not plain text.
    pub has_media: bool,
    /// Some part is a URL, which each worker would fetch by itself.
    pub has_remote_media: bool,
    /// The values by which vLLM caches media. One more than the limit stands for any more.
    pub media_ids: Vec<Range<usize>>,
    /// In the order of the body.
    pub gaps: Vec<Gap>,
}

/// Bytes among the messages that are not rendered.
#[derive(Clone, Debug)]
pub(crate) struct Gap {
    pub span: Range<usize>,
    /// Only Messages drops this one.
    pub is_billing_header: bool,
}
