//! Splits a completion request with a list of prompts into one request for each prompt.

use std::ops::Range;

use bytes::Bytes;

use super::{
    Api, JsonBody,
    json::{Key, scan},
};

/// A longer list is left whole.
const MAX_PROMPTS: usize = 4096;
/// So is a request with more than this besides its prompts, as each part has a copy of it.
const MAX_REST: usize = 64 << 10;
/// vLLM's own limit is far higher, but such a request gains nothing from being split.
const MAX_CHOICES: usize = 4096;

pub(crate) struct PromptList {
    body: Bytes,
    list: Range<usize>,
    prompts: Vec<Range<usize>>,
    /// How many choices each prompt gets.
    pub choices: usize,
}

impl JsonBody {
    /// Whether a request has several prompts, and asks nothing else that a transfer cannot carry.
    pub fn has_separable_prompts(&self, api: Api) -> bool {
        api == Api::Completions
            && self.has_prompt_list()
            && self.value(Key::PromptEmbeds).is_none()
            && !self.scores_prompt(api)
            && !self.uses_beam_search(api)
    }

    /// This reads the whole list. Returns `None` for one that the worker must judge as it is.
    pub fn prompt_list(&self) -> Option<PromptList> {
        let list = self.root.last(Key::Prompt)?.value.clone();
        let prompts = scan::elements(&self.bytes, list.start, MAX_PROMPTS)?;
        let is_text = |prompt: &Range<usize>| self.bytes[prompt.start] == b'"';
        let is_ids = |prompt: &Range<usize>| {
            let inside = self.bytes[prompt.clone()].strip_prefix(b"[");
            inside.is_some_and(|inside| inside.trim_ascii_start()[0].is_ascii_digit())
        };
        let choices = match self.value(Key::N) {
            Some(digits) if digits.len() < 20 => serde_json::from_slice(digits).ok()?,
            Some(_) => return None,
            None => 1,
        };
        let is_plain = (prompts.iter().all(is_text) || prompts.iter().all(is_ids))
            && self.bytes.len() - list.len() <= MAX_REST
            && (1..=MAX_CHOICES).contains(&choices);
        is_plain.then(|| PromptList {
            body: self.bytes.clone(),
            list,
            prompts,
            choices,
        })
    }
}

impl PromptList {
    pub fn count(&self) -> usize {
        self.prompts.len()
    }

    /// The pieces of the body that has only this prompt.
    pub fn body_of(&self, index: usize) -> [&[u8]; 3] {
        let (before, after) = (&self.body[..self.list.start], &self.body[self.list.end..]);
        [before, &self.body[self.prompts[index].clone()], after]
    }
}
