//! Finds the prompt in a body, and estimates its length in tokens without a tokenizer.

use std::borrow::Cow;

use super::{
    Api, JsonBody,
    json::{Gap, Key},
};

/// This is about right for English and for code.
pub(crate) const BYTES_PER_TOKEN: u64 = 4;
/// An image or a sound in base64 makes few tokens for its size.
const MEDIA_BYTES_PER_TOKEN: u64 = 256;
/// A longer part is sampled for media, in this many windows.
const SAMPLE_FROM: usize = 16 << 10;
const WINDOWS: usize = 32;
const WINDOW: usize = 64;
/// Only this much of a salt is hashed. Confusing two longer salts at worst costs a cache hit.
const MAX_SALT: usize = 4096;

#[derive(Clone, Copy, Default)]
pub(crate) struct Prompt<'a> {
    /// Raw JSON, in the order that chat templates use: tools, system text, and the rest. A longer
    /// conversation differs only from the old closing bracket on.
    pub parts: [&'a [u8]; 3],
    /// Prompts with different salts share no cache.
    pub salt: &'a [u8],
    pub tokens: u64,
    /// Whether much of it is base64.
    has_media: bool,
    /// What the places in `gaps` count from.
    body: &'a [u8],
    gaps: &'a [Gap],
    drops_billing_header: bool,
}

impl<'a> Prompt<'a> {
    /// The parts without what vLLM leaves out of them. No copy is much longer than `limit`.
    pub fn rendered_parts(&self, limit: usize) -> [Cow<'a, [u8]>; 3] {
        self.parts.map(|part| {
            let start = part.as_ptr().addr().wrapping_sub(self.body.as_ptr().addr());
            let end = start.saturating_add(part.len().min(limit));
            let gaps = self.gaps.iter().filter(|gap| {
                (start <= gap.span.start && gap.span.end <= end)
                    && (self.drops_billing_header || !gap.is_billing_header)
            });
            let (mut rendered, mut from) = (Vec::new(), start);
            for gap in gaps {
                rendered.reserve(end - from);
                rendered.extend_from_slice(&self.body[from..gap.span.start.max(from)]);
                from = gap.span.end;
            }
            if from == start {
                return part.into();
            }
            rendered.extend_from_slice(&self.body[from..end]);
            rendered.into()
        })
    }

    /// Text that only looks like base64 makes more tokens than other text, not fewer.
    pub fn tokens_to_charge(&self, may_have_media: bool) -> u64 {
        if self.has_media && !may_have_media {
            self.length() as u64 / BYTES_PER_TOKEN
        } else {
            self.tokens
        }
    }

    /// Estimates the tokens in one block of its parts.
    pub fn block_tokens(&self) -> impl Fn(&[u8]) -> f64 + use<> {
        let even_share = self.tokens as f64 / self.length() as f64;
        let has_media = self.has_media;
        move |block| match has_media {
            false => block.len() as f64 * even_share,
            true if is_media(block) => block.len() as f64 / MEDIA_BYTES_PER_TOKEN as f64,
            true => block.len() as f64 / BYTES_PER_TOKEN as f64,
        }
    }

    fn length(&self) -> usize {
        self.parts.iter().map(|part| part.len()).sum()
    }
}

impl JsonBody {
    /// Embeddings count, since they come in base64 too.
    pub fn may_have_media(&self, api: Api) -> bool {
        self.contents.has_media || (api == Api::Completions && self.value(Key::Prompt).is_none())
    }

    pub fn prompt(&self, api: Api) -> Prompt<'_> {
        let value = |key| self.value(key).unwrap_or_default();
        let parts = match api {
            Api::Completions => [
                &[],
                &[],
                self.value(Key::Prompt).unwrap_or(value(Key::PromptEmbeds)),
            ],
            Api::Generate => [&[], &[], value(Key::TokenIds)],
            Api::NativeGenerate => [
                &[],
                &[],
                self.value(Key::Text).unwrap_or(value(Key::InputIds)),
            ],
            Api::Chat => [value(Key::Tools), &[], value(Key::Messages)],
            Api::Messages => [Key::Tools, Key::System, Key::Messages].map(value),
            Api::Responses => [Key::Tools, Key::Instructions, Key::Input].map(value),
        };
        // Skip opening brackets, so that a list of one prompt hashes like the prompt itself.
        let parts = parts.map(|part| {
            let is_opening = |byte: &&u8| b"[ \t\r\n".contains(byte);
            &part[part.iter().take(WINDOW).take_while(is_opening).count()..]
        });
        let salt = value(Key::CacheSalt);
        let mut prompt = Prompt {
            parts,
            salt: &salt[..salt.len().min(MAX_SALT)],
            body: &self.bytes,
            gaps: &self.contents.gaps,
            drops_billing_header: api == Api::Messages,
            ..Prompt::default()
        };
        for part in parts {
            if part.first().is_some_and(u8::is_ascii_digit) {
                prompt.tokens += estimate_ids(part);
            } else {
                let media = media_bytes(part);
                prompt.tokens +=
                    (part.len() as u64 - media) / BYTES_PER_TOKEN + media / MEDIA_BYTES_PER_TOKEN;
                prompt.has_media |= media > 0;
            }
        }
        prompt
    }
}

fn estimate_ids(list: &[u8]) -> u64 {
    let sample = &list[..list.len().min(1024)];
    let ids = memchr::memchr_iter(b',', sample).count() as u64 + 1;
    list.len() as u64 * ids / sample.len() as u64
}

fn media_bytes(part: &[u8]) -> u64 {
    if part.len() < SAMPLE_FROM {
        return 0;
    }
    let length = part.len() / WINDOWS;
    let sections = part.chunks_exact(length);
    (sections.filter(|section| is_media(section)).count() * length) as u64
}

/// Whether the middle of these bytes looks like base64.
fn is_media(section: &[u8]) -> bool {
    let middle = &section[section.len() / 2..];
    let window = middle.get(..WINDOW).unwrap_or_default();
    let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/".contains(byte);
    window.iter().all(is_base64) && window.iter().any(u8::is_ascii_uppercase)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn tokens(api: Api, body: Value) -> u64 {
        let body = JsonBody::scan(body.to_string().into()).unwrap();
        body.prompt(api).tokens
    }

    #[test]
    fn ids_are_counted_text_is_measured_and_media_is_discounted() {
        let few = json!({"token_ids": [5, 123_456, 7]});
        assert_eq!(tokens(Api::Generate, few), 3);
        let ids = tokens(Api::Completions, json!({"prompt": [vec![12_345; 100_000]]}));
        assert!((99_000..101_000).contains(&ids), "{ids}");
        let text = json!({"prompt": "one ".repeat(9000)});
        assert_eq!(tokens(Api::Completions, text), 9000);
        let parts = json!({"instructions": "one ".repeat(10), "input": "two ".repeat(20)});
        assert_eq!(tokens(Api::Responses, parts), 30);
        let image = format!("data:image/png;base64,{}", "iVBORw0KGgo+".repeat(100_000));
        let chat = json!({"messages": [{"content": [{"image_url": {"url": image}}]}]});
        let media = tokens(Api::Chat, chat);
        assert!((4000..5000).contains(&media), "{media}");
        assert_eq!(tokens(Api::Chat, json!({"prompt": "not chat's"})), 0);
    }
}
