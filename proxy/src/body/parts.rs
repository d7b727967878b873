//! Splits a request into one for each of its prompts, and if need be one for each of their choices.

use std::{borrow::Cow, ops::Range};

use bytes::Bytes;

use super::{
    Api, JsonBody, RawMember, each_member,
    json::{Key, scan},
};

/// A request with more prompts is left whole, and so is one whose choices would make more parts.
const MAX_PARTS: usize = 4096;
/// So is a list with more than this besides its prompts, as each part has a copy of it.
const MAX_REST: usize = 64 << 10;
/// vLLM's own limit is far higher, but such a request gains nothing from being split.
const MAX_CHOICES: usize = 4096;
/// More than `/generate` has members that take a list.
const MAX_LISTS: usize = 64;
/// In a batch of `/generate`, any other list has an element for each prompt.
const LISTS_FOR_ALL: [&[u8]; 3] = [b"encoder_urls", b"modalities", b"token_ids_logprob_rows"];

/// Where a list lies, and its elements.
type List = (Range<usize>, Vec<Range<usize>>);

pub(crate) struct Parts {
    body: Bytes,
    /// The values that differ between parts, in the order of the body.
    varying: Vec<(Range<usize>, Varying)>,
    prompts: usize,
    /// How many parts each prompt has, and how many choices each part.
    copies: usize,
    pub choices: usize,
}

enum Varying {
    ByPrompt(Vec<Range<usize>>),
    /// The number of choices, which is 1 in each part.
    Choices,
    /// As in the engines, each choice adds its index. With one seed, all would be the same.
    Seed(i64),
}

impl JsonBody {
    /// Whether a request has several prompts, and asks nothing else that a transfer cannot carry.
    pub fn has_separable_prompts(&self, api: Api) -> bool {
        match api {
            Api::Completions => {
                self.has_prompt_list(api)
                    && self.value(Key::PromptEmbeds).is_none()
                    && !self.scores_prompt(api)
                    && !self.uses_beam_search(api)
            }
            Api::NativeGenerate => self.batch().is_some(),
            _ => false,
        }
    }

    pub fn has_separable_choices(&self, api: Api) -> bool {
        matches!(api, Api::Completions | Api::Chat | Api::NativeGenerate)
            && self.has_several_choices(api)
            && !self.uses_beam_search(api)
    }

    /// Where the prompts of `/generate` lie, if they are a list. A list of one is answered with a list too.
    fn batch(&self) -> Option<Range<usize>> {
        let is_batch = |key| match (key, self.value(key)?) {
            (Key::Text, [b'[', ..]) => Some(key),
            (Key::InputIds, [b'[', rest @ ..]) if rest.trim_ascii_start().starts_with(b"[") => {
                Some(key)
            }
            _ => None,
        };
        let key = is_batch(Key::Text).or_else(|| is_batch(Key::InputIds))?;
        Some(self.root.last(key)?.value.clone())
    }

    /// This reads the whole body. Returns `None` for one that the worker must judge as it is.
    pub fn parts(&self, api: Api, splits_choices: bool) -> Option<Parts> {
        let lists = match api {
            _ if !self.has_separable_prompts(api) => Vec::new(),
            Api::NativeGenerate => self.lists_of_batch()?,
            _ => vec![self.list_of_prompts()?],
        };
        let listed: usize = lists.iter().map(|(list, _)| list.len()).sum();
        let prompts = lists.first().map_or(1, |(_, elements)| elements.len());
        let is_too_long = prompts > 1 && self.bytes.len() - listed > MAX_REST;
        let has_lists = !lists.is_empty();
        let lists = lists.into_iter();
        let mut varying: Vec<_> = lists
            .map(|(list, elements)| (list, Varying::ByPrompt(elements)))
            .collect();

        let number = |key| {
            let place = self.sampling(api)?.last(key)?.value.clone();
            let value = Some(&self.bytes[place.clone()]).filter(|&value| value != b"null")?;
            let number = (value.len() <= 20).then(|| serde_json::from_slice::<i64>(value).ok());
            Some((place, number.flatten()))
        };
        let (mut copies, mut choices) = (1, 1);
        if let Some((place, count)) = number(Key::N) {
            choices = usize::try_from(count?)
                .ok()
                .filter(|count| (1..=MAX_CHOICES).contains(count))?;
            if splits_choices && choices > 1 {
                (copies, choices) = (choices, 1);
                varying.push((place, Varying::Choices));
                let seed = if api == Api::NativeGenerate {
                    Key::SamplingSeed
                } else {
                    Key::Seed
                };
                if let Some((place, seed)) = number(seed) {
                    varying.push((place, Varying::Seed(seed?)));
                }
            }
        }
        varying.sort_unstable_by_key(|(place, _)| place.start);
        let leaves_a_list = !has_lists && self.has_prompt_list(api);
        let is_split = !varying.is_empty()
            && !leaves_a_list
            && !is_too_long
            && (1..=MAX_PARTS).contains(&(prompts * copies));
        is_split.then(|| Parts {
            body: self.bytes.clone(),
            varying,
            prompts,
            copies,
            choices,
        })
    }

    fn list_of_prompts(&self) -> Option<List> {
        let list = self.root.last(Key::Prompt)?.value.clone();
        let prompts = scan::elements(&self.bytes, list.start, MAX_PARTS)?;
        let is_text = |prompt: &Range<usize>| self.bytes[prompt.start] == b'"';
        let is_ids = |prompt: &Range<usize>| {
            let inside = self.bytes[prompt.clone()].strip_prefix(b"[");
            inside.is_some_and(|inside| inside.trim_ascii_start()[0].is_ascii_digit())
        };
        (prompts.iter().all(is_text) || prompts.iter().all(is_ids)).then_some((list, prompts))
    }

    fn lists_of_batch(&self) -> Option<Vec<List>> {
        let count = scan::elements(&self.bytes, self.batch()?.start, MAX_PARTS)?.len();
        let mut lists = Vec::new();
        let note_list = |member: RawMember| {
            let name = &self.bytes[member.name];
            let first = self.bytes[member.value.clone()]
                .strip_prefix(b"[")
                .map(|inside| inside.trim_ascii_start()[0]);
            // This one holds either ids for all prompts, or a list of them for each.
            let is_for_all = LISTS_FOR_ALL.contains(&name)
                || (name == b"token_ids_logprob" && first != Some(b'['));
            if first.is_some_and(|first| first != b']') && !is_for_all && lists.len() <= MAX_LISTS {
                lists.push(member.value);
            }
        };
        each_member(&self.bytes, note_list).ok()?;
        let split = |list: Range<usize>| {
            let elements = scan::elements(&self.bytes, list.start, count)?;
            (elements.len() == count).then_some((list, elements))
        };
        (1..=MAX_LISTS)
            .contains(&lists.len())
            .then(|| lists.into_iter().map(split).collect())?
    }
}

impl Parts {
    pub fn count(&self) -> usize {
        self.prompts * self.copies
    }

    /// Whether an earlier part has the same prompt.
    pub fn repeats_prompt(&self, index: usize) -> bool {
        !index.is_multiple_of(self.copies)
    }

    pub fn body_of(&self, index: usize) -> Vec<u8> {
        let (prompt, copy) = (index / self.copies, index % self.copies);
        let (mut pieces, mut from) = (Vec::<Cow<'_, [u8]>>::new(), 0);
        for (place, varying) in &self.varying {
            pieces.push(self.body[from..place.start].into());
            pieces.push(match varying {
                Varying::ByPrompt(elements) => self.body[elements[prompt].clone()].into(),
                Varying::Choices => b"1".into(),
                Varying::Seed(seed) => seed
                    .wrapping_add(copy as i64)
                    .to_string()
                    .into_bytes()
                    .into(),
            });
            from = place.end;
        }
        pieces.push(self.body[from..].into());
        pieces.concat()
    }
}
