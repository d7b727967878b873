//! Reads the counts in a worker's `usage`, in the shape of any API.

use std::sync::LazyLock;

use memchr::memmem::{self, Finder, FinderRev};
use serde::Deserialize;

use crate::scheduler::Tokens;

/// Every count's name ends like this. In generated text, the quote would be escaped.
static COUNT: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(b"_tokens\""));

#[derive(Clone, Copy, Default, Deserialize)]
pub(super) struct Usage {
    #[serde(alias = "input_tokens")]
    prompt_tokens: Option<u64>,
    #[serde(alias = "output_tokens")]
    completion_tokens: Option<u64>,
    /// Some pooling routes give only this.
    total_tokens: Option<u64>,
    #[serde(alias = "input_tokens_details")]
    prompt_tokens_details: Option<Details>,
    /// Messages leaves these two out of `input_tokens`.
    cache_read_input_tokens: Option<u64>,
    cache_creation_input_tokens: Option<u64>,
}

#[derive(Clone, Copy, Deserialize)]
struct Details {
    cached_tokens: Option<u64>,
}

/// A whole answer, or an event. Responses and Messages wrap the answer in their events.
#[derive(Deserialize)]
struct Document {
    usage: Option<Usage>,
    #[serde(alias = "message")]
    response: Option<Box<Document>>,
}

impl Usage {
    pub fn may_be_in(json: &[u8]) -> bool {
        COUNT.find(json).is_some()
    }

    pub fn in_document(json: &[u8]) -> Option<Self> {
        let document: Document = serde_json::from_slice(json).ok()?;
        document.usage.or_else(|| document.response?.usage)
    }

    pub fn length_in_document(json: &[u8]) -> Option<u64> {
        Some(Self::in_document(json)?.tokens()?.prompt)
    }

    /// Reads the last `usage` in a piece of JSON, and nothing else of it.
    pub fn last_in(json: &[u8]) -> Option<Self> {
        const NAME: &[u8] = b"\"usage\":";
        let value = &json[memmem::rfind(json, NAME)? + NAME.len()..];
        Self::deserialize(&mut serde_json::Deserializer::from_slice(value)).ok()
    }

    /// The prompt's length in a whole answer. Every transfer asks this, so the usual name is read directly.
    pub fn prompt_tokens_in(json: &[u8]) -> Option<u64> {
        static NAME: LazyLock<FinderRev<'_>> =
            LazyLock::new(|| FinderRev::new(b"\"prompt_tokens\":"));
        let Some(at) = NAME.rfind(json) else {
            return Some(Self::last_in(json)?.tokens()?.prompt);
        };
        let value = &json[at + NAME.needle().len()..];
        u64::deserialize(&mut serde_json::Deserializer::from_slice(value)).ok()
    }

    /// A stream of Messages gives the prompt's counts first, and need not repeat them.
    pub fn after(self, earlier: Self) -> Self {
        match self.prompt_tokens {
            Some(_) => self,
            None => Self {
                completion_tokens: self.completion_tokens,
                total_tokens: self.total_tokens,
                ..earlier
            },
        }
    }

    /// `None` if it has no count for the prompt.
    pub fn tokens(self) -> Option<Tokens> {
        let apart = [
            self.cache_read_input_tokens,
            self.cache_creation_input_tokens,
        ];
        let prompt = self.prompt_tokens.or(self.total_tokens)?;
        let in_details = self
            .prompt_tokens_details
            .and_then(|details| details.cached_tokens);
        Some(Tokens {
            prompt: apart
                .into_iter()
                .flatten()
                .fold(prompt, u64::saturating_add),
            cached: in_details.or(self.cache_read_input_tokens).unwrap_or(0),
            output: self.completion_tokens.unwrap_or(0),
        })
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
                    read(json.as_bytes()).unwrap().tokens(),
                    Some(expected),
                    "{json}"
                );
            }
        }
        let [start, end] = [
            r#"{"input_tokens":14,"cache_read_input_tokens":16}"#,
            r#"{"output_tokens":5}"#,
        ]
        .map(|json| serde_json::from_str::<Usage>(json).unwrap());
        assert_eq!(end.after(start).tokens(), Some(expected));
    }

    #[test]
    fn generated_text_cannot_pose_as_a_count() {
        let chunk = serde_json::json!({"text": r#""usage":{"prompt_tokens":1}"#}).to_string();
        assert!(!Usage::may_be_in(chunk.as_bytes()) && Usage::last_in(chunk.as_bytes()).is_none());
    }
}
