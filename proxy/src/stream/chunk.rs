//! The members that the proxy reads in a chunk of a completion or a chat. A whole completion has the
//! same shape.

use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, value::RawValue};

use super::edits::Edits;

pub(super) const DONE: &[u8] = b"data: [DONE]\n\n";

#[derive(Deserialize)]
pub(super) struct Chunk<'a> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    object: Option<&'a RawValue>,
    created: Option<&'a RawValue>,
    model: Option<&'a RawValue>,
    pub choices: Vec<Choice<'a>>,
    pub usage: Option<&'a RawValue>,
    prompt_token_ids: Option<&'a RawValue>,
}

#[derive(Deserialize)]
pub(super) struct Choice<'a> {
    #[serde(borrow)]
    pub index: Option<&'a RawValue>,
    text: Option<String>,
    delta: Option<Delta>,
    logprobs: Option<IgnoredAny>,
    finish_reason: Option<IgnoredAny>,
    pub token_ids: Option<&'a RawValue>,
    prompt_token_ids: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Delta {
    role: Option<IgnoredAny>,
    content: Option<String>,
    reasoning: Option<String>,
    /// The name of `reasoning` in older releases.
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<IgnoredAny>>,
}

/// The part of an answer that some text belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Field {
    Reasoning,
    #[default]
    Content,
}

impl<'a> Chunk<'a> {
    /// A stream's first chunk has these, if the request asked for ids.
    pub fn prompt_ids(&self) -> Option<&'a RawValue> {
        let in_choice = || self.choices.first()?.prompt_token_ids;
        self.prompt_token_ids.or_else(in_choice)
    }

    pub fn prompt_tokens(&self) -> Option<usize> {
        Some(memchr::memchr_iter(b',', self.prompt_ids()?.get().as_bytes()).count() + 1)
    }
}

impl Choice<'_> {
    /// Its texts that are not empty, in the order in which they were generated.
    pub fn texts(&self) -> impl Iterator<Item = (Field, &str)> {
        let delta = self.delta.as_ref();
        let content = delta.map_or(&self.text, |delta| &delta.content);
        let texts = [
            (Field::Reasoning, delta.and_then(Delta::reasoning)),
            (Field::Content, content.as_deref()),
        ];
        let texts = texts.into_iter();
        texts.filter_map(|(field, text)| Some((field, text.filter(|text| !text.is_empty())?)))
    }

    pub fn ids(&self) -> Option<Vec<u32>> {
        serde_json::from_str(self.token_ids?.get()).ok()
    }

    pub fn is_last(&self) -> bool {
        self.finish_reason.is_some()
    }

    pub fn calls_tool(&self) -> bool {
        let calls = self
            .delta
            .as_ref()
            .and_then(|delta| delta.tool_calls.as_ref());
        calls.is_some_and(|calls| !calls.is_empty())
    }

    pub fn only_names_role(&self) -> bool {
        let has_role = |delta: &Delta| delta.role.is_some();
        self.delta.as_ref().is_some_and(has_role) && self.says_nothing()
    }

    /// Whether a parser for tools or reasoning has kept its tokens' text to itself.
    pub fn is_withheld(&self) -> bool {
        let is_empty = |delta: &Delta| delta.role.is_none() && delta.content.is_none();
        self.delta.as_ref().is_some_and(is_empty) && self.says_nothing()
    }

    pub fn has_logprobs(&self) -> bool {
        self.logprobs.is_some()
    }

    fn says_nothing(&self) -> bool {
        self.texts().next().is_none() && !self.calls_tool() && !self.is_last()
    }
}

impl Delta {
    fn reasoning(&self) -> Option<&str> {
        (self.reasoning.as_deref()).or(self.reasoning_content.as_deref())
    }
}

/// What all chunks of one stream have in common, as JSON.
pub(super) struct Envelope {
    id: Box<str>,
    object: Box<str>,
    created: Box<str>,
    model: Box<str>,
}

impl Envelope {
    pub fn of(chunk: &Chunk<'_>) -> Self {
        let json = |value: Option<&RawValue>| value.map_or("null", RawValue::get).into();
        Self {
            id: json(chunk.id),
            object: json(chunk.object),
            created: json(chunk.created),
            model: json(chunk.model),
        }
    }

    /// Makes another leg's chunk look like one of this stream's.
    pub fn apply<'a>(&'a self, chunk: &Chunk<'_>, edits: &mut Edits<'a>) {
        edits.replace(chunk.id, &*self.id);
        edits.replace(chunk.created, &*self.created);
        edits.replace(chunk.model, &*self.model);
    }

    pub fn choice_event(&self, choice: &Value) -> String {
        self.event(format_args!(r#""choices":[{choice}]"#))
    }

    pub fn usage_event(&self, usage: &Value) -> String {
        self.event(format_args!(r#""choices":[],"usage":{usage}"#))
    }

    fn event(&self, members: std::fmt::Arguments<'_>) -> String {
        let Self {
            id,
            object,
            created,
            model,
        } = self;
        format!(
            "data: {{\"id\":{id},\"object\":{object},\"created\":{created},\"model\":{model},{members}}}\n\n"
        )
    }
}
