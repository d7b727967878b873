//! Reads the counts in a worker's `usage`, in the shape of any API, and corrects those of the cache.

use std::sync::LazyLock;

use memchr::memmem::{self, Finder, FinderRev};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;

use super::edits::Edits;
use crate::scheduler::Tokens;

const USAGE: &[u8] = b"\"usage\":";

/// A whole answer, or an event. Responses and Messages wrap the answer in their events.
#[derive(Deserialize)]
pub(super) struct Document<'a> {
    #[serde(borrow, alias = "meta_info")]
    pub usage: Option<Usage<'a>>,
    choices: Option<Vec<IgnoredAny>>,
    /// With NIXL's `bidirectional_kv_xfer`, decode's answer names its address and its blocks.
    pub kv_transfer_params: Option<&'a RawValue>,
    #[serde(alias = "message")]
    response: Option<Box<Document<'a>>>,
}

/// A count as the worker wrote it, so that it can be replaced in place.
type Count<'a> = Option<&'a RawValue>;

#[derive(Deserialize)]
pub(crate) struct Usage<'a> {
    #[serde(borrow, alias = "input_tokens")]
    prompt_tokens: Count<'a>,
    #[serde(alias = "output_tokens")]
    completion_tokens: Count<'a>,
    /// Some pooling routes give only this.
    total_tokens: Count<'a>,
    #[serde(alias = "input_tokens_details")]
    prompt_tokens_details: Option<Details<'a>>,
    /// Messages leaves these two out of `input_tokens`.
    cache_read_input_tokens: Count<'a>,
    cache_creation_input_tokens: Count<'a>,
    /// `/generate` has its hits here.
    cached_tokens: Count<'a>,
}

#[derive(Deserialize)]
struct Details<'a> {
    #[serde(borrow)]
    cached_tokens: Count<'a>,
    #[serde(alias = "cache_write_tokens")]
    created_cache_tokens: Count<'a>,
    /// Responses repeats the hits for each turn, and a request with a transfer has one.
    cached_tokens_per_turn: Option<Vec<&'a RawValue>>,
}

fn number(count: Count<'_>) -> Option<u64> {
    count?.get().parse().ok()
}

impl<'a> Document<'a> {
    /// Whether it is the chunk that has only the `usage`.
    pub fn has_no_choice(&self) -> bool {
        self.choices.as_ref().is_some_and(Vec::is_empty)
    }

    /// Other lines of an event may follow the JSON.
    pub fn parse(json: &'a [u8]) -> Option<Self> {
        let document = Self::deserialize(&mut serde_json::Deserializer::from_slice(json)).ok()?;
        Some(match document.response {
            Some(wrapped) if document.usage.is_none() => *wrapped,
            _ => document,
        })
    }
}

impl<'a> Usage<'a> {
    pub fn may_be_in(json: &[u8]) -> bool {
        // Every count's name ends like this. In generated text, the quote would be escaped.
        static COUNT: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(b"_tokens\""));
        COUNT.find(json).is_some()
    }

    pub fn in_document(json: &'a [u8]) -> Option<Self> {
        Document::parse(json)?.usage
    }

    /// Reads the first `usage` in a piece of JSON, and nothing else of it.
    pub fn first_in(json: &'a [u8]) -> Option<Self> {
        static FINDER: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(USAGE));
        Self::at(json, FINDER.find(json)?)
    }

    pub fn last_in(json: &'a [u8]) -> Option<Self> {
        Self::at(json, memmem::rfind(json, USAGE)?)
    }

    fn at(json: &'a [u8], name: usize) -> Option<Self> {
        let value = &json[name + USAGE.len()..];
        Self::deserialize(&mut serde_json::Deserializer::from_slice(value)).ok()
    }

    /// The prompt's length in a whole answer. The usual name is read directly, which spares a parse.
    pub fn prompt_tokens_in(json: &'a [u8]) -> Option<u64> {
        static NAME: LazyLock<FinderRev<'_>> =
            LazyLock::new(|| FinderRev::new(b"\"prompt_tokens\":"));
        let Some(at) = NAME.rfind(json) else {
            return Self::last_in(json)?.prompt();
        };
        let value = &json[at + NAME.needle().len()..];
        u64::deserialize(&mut serde_json::Deserializer::from_slice(value)).ok()
    }

    pub fn prompt(&self) -> Option<u64> {
        let apart = [
            self.cache_read_input_tokens,
            self.cache_creation_input_tokens,
        ];
        let prompt = number(self.prompt_tokens).or(number(self.total_tokens))?;
        let apart = apart.into_iter().filter_map(number);
        Some(apart.fold(prompt, u64::saturating_add))
    }

    /// The tokens that were read from the cache, and those that were written to it.
    fn cache_counts(&self) -> [Count<'a>; 2] {
        match &self.prompt_tokens_details {
            Some(details) => [details.cached_tokens, details.created_cache_tokens],
            None => [
                self.cache_read_input_tokens.or(self.cached_tokens),
                self.cache_creation_input_tokens,
            ],
        }
    }

    pub fn cached_and_written(&self) -> [Option<u64>; 2] {
        self.cache_counts().map(number)
    }

    /// A stream of Messages gives the prompt's counts first, and need not repeat them.
    pub fn tokens(&self, earlier: Option<Tokens>) -> Option<Tokens> {
        let output = number(self.completion_tokens).unwrap_or(0);
        let cached = self.cached_and_written()[0].unwrap_or(0);
        let own = self.prompt().map(|prompt| Tokens {
            prompt,
            cached,
            output,
        });
        own.or(earlier.map(|earlier| Tokens { output, ..earlier }))
    }

    pub fn correct(&self, cached: u64, written: u64, edits: &mut Edits<'_>) {
        let [old_cached, old_written] = self.cache_counts();
        let written = number(old_written).map_or(0, |_| written);
        let uncached = || self.prompt().unwrap_or(0).saturating_sub(cached);
        let other = match &self.prompt_tokens_details {
            Some(details) => {
                let mut turns = details.cached_tokens_per_turn.iter().flatten();
                (turns.next().copied(), cached)
            }
            None => (self.prompt_tokens, uncached().saturating_sub(written)),
        };
        for (old, new) in [(old_cached, cached), (old_written, written), other] {
            if number(old).is_some_and(|old| old != new) {
                edits.replace(old, new.to_string());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_api_gives_the_same_counts() {
        let expected = Tokens {
            prompt: 30,
            cached: 16,
            output: 5,
        };
        for json in [
            r#"{"usage":{"prompt_tokens":30,"completion_tokens":5,"prompt_tokens_details":{"cached_tokens":16}}}"#,
            r#"{"response":{"metadata":{"usage":{}},"usage":{"input_tokens":30,"output_tokens":5,"input_tokens_details":{"cached_tokens":16}}}}"#,
            r#"{"message":{"usage":{"input_tokens":10,"cache_creation_input_tokens":4,"cache_read_input_tokens":16,"output_tokens":5}}}"#,
        ] {
            assert_eq!(Usage::prompt_tokens_in(json.as_bytes()), Some(30));
            for read in [Usage::in_document, Usage::last_in] {
                assert_eq!(
                    read(json.as_bytes()).unwrap().tokens(None),
                    Some(expected),
                    "{json}"
                );
            }
        }
        let [start, end] = [
            r#"{"input_tokens":14,"cache_read_input_tokens":16}"#,
            r#"{"output_tokens":5}"#,
        ]
        .map(|json| serde_json::from_str::<Usage<'_>>(json).unwrap());
        assert_eq!(end.tokens(start.tokens(None)), Some(expected));
    }

    #[test]
    fn generated_text_cannot_pose_as_a_count() {
        let chunk = serde_json::json!({"text": r#""usage":{"prompt_tokens":1}"#}).to_string();
        assert!(!Usage::may_be_in(chunk.as_bytes()) && Usage::last_in(chunk.as_bytes()).is_none());
    }
}
