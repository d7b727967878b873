//! Reads the one token in prefill's answer, and writes the events with which a stream would have begun.

use serde::Deserialize;
use serde_json::{json, value::RawValue};

use crate::{
    body::{FirstTokenSettings, NotEarly},
    stream::resume::ends_with_start_of,
};

/// The one reasoning marker in vLLM that begins with a word.
const GRANITE_MARKER: &str = "Here";

#[derive(Deserialize)]
pub(super) struct PrefillAnswer<'a> {
    #[serde(borrow)]
    id: &'a RawValue,
    created: &'a RawValue,
    model: &'a RawValue,
    choices: [Choice<'a>; 1],
    usage: &'a RawValue,
    prompt_token_ids: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    text: Option<String>,
    message: Option<Message>,
    finish_reason: String,
    token_ids: [u32; 1],
    #[serde(borrow)]
    prompt_token_ids: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Message {
    role: String,
    content: Option<String>,
    #[serde(alias = "reasoning_content")]
    reasoning: Option<String>,
}

impl PrefillAnswer<'_> {
    /// Without their brackets.
    fn prompt_ids(&self) -> &str {
        let ids = self.prompt_token_ids.or(self.choices[0].prompt_token_ids);
        ids.map_or("", |ids| ids.get().trim_matches(['[', ']']))
    }

    /// 0 if the answer lacks their ids.
    pub fn prompt_tokens(&self) -> u64 {
        let ids = self.prompt_ids();
        memchr::memchr_iter(b',', ids.as_bytes()).count() as u64 + u64::from(!ids.is_empty())
    }

    /// The prompt's and the token's, as JSON.
    pub fn all_ids(&self) -> String {
        format!("[{},{}]", self.prompt_ids(), self.choices[0].token_ids[0])
    }

    /// The token's text, if a stream would certainly have begun with it and decode can go on from it.
    pub fn text(&self, stop: &[String]) -> Result<&str, NotEarly> {
        let [choice] = &self.choices;
        let text = (choice.message.as_ref()).map_or(&choice.text, |message| &message.content);
        let text = text.as_deref().unwrap_or_default();
        // A reasoning parser may still be waiting for the rest of a marker, or drop white space.
        let is_word = || {
            !["", GRANITE_MARKER].contains(&text.trim())
                && text.trim_start().chars().all(char::is_alphanumeric)
        };
        let reasons = |message: &Message| {
            message
                .reasoning
                .as_ref()
                .is_some_and(|text| !text.is_empty())
        };
        if choice.finish_reason != "length"
            || stop.iter().any(|stop| ends_with_start_of(text, stop))
        {
            Err(NotEarly::Stop)
        } else if choice.message.as_ref().is_some_and(reasons) {
            Err(NotEarly::Parser)
        } else if text.is_empty() || text.contains(char::REPLACEMENT_CHARACTER) {
            Err(NotEarly::PartialCharacter)
        } else if choice.message.is_some() && !is_word() {
            Err(NotEarly::Parser)
        } else {
            Ok(text)
        }
    }

    /// As vLLM streams them when it is asked for ids.
    pub fn events(&self, text: &str, settings: &FirstTokenSettings) -> Vec<String> {
        let Self {
            id,
            created,
            model,
            choices: [choice],
            ..
        } = self;
        let event = |object: &str, members: &str, rest: &str| {
            format!(
                "data: {{\"id\":{id},\"object\":\"{object}\",\"created\":{created},\"model\":{model},\
                 \"choices\":[{{\"index\":0,{members},\"logprobs\":null,\"finish_reason\":null}}]{rest}}}\n\n"
            )
        };
        let (text, [token]) = (json!(text), choice.token_ids);
        let prompt = format!(r#","prompt_token_ids":[{}]"#, self.prompt_ids());
        let usage = match settings.repeats_usage {
            true => format!(r#","usage":{}"#, self.usage),
            false => String::new(),
        };
        let Some(message) = &choice.message else {
            let members = format!(r#""text":{text},"token_ids":[{token}]{prompt}"#);
            return vec![event("text_completion", &members, &usage)];
        };
        let opening = format!(r#""delta":{{"role":{},"content":""}}"#, json!(message.role));
        let members = format!(r#""delta":{{"content":{text}}},"token_ids":[{token}]"#);
        [(opening, prompt), (members, usage)]
            .map(|(members, rest)| event("chat.completion.chunk", &members, &rest))
            .into()
    }
}
