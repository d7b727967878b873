//! The tag on a leg, which lists the prompt's prefixes. vLLM repeats it in the KV events of that leg,
//! so every daemon that follows them learns which blocks belong to which prefix.
//!
//! Version 1 is `pdp1-TOKENS`, and then `-HASH.TOKENS` for each prefix from the shortest. The numbers
//! are in hex, and the tokens are estimates.

use std::fmt;

use super::Prefix;
use crate::routing::{MAX_BLOCKS, PlacementRequest};

const VERSION: &str = "pdp1";

#[derive(Debug, PartialEq)]
pub(crate) struct Tag {
    /// The whole prompt's.
    pub tokens: u64,
    pub prefixes: Vec<Prefix>,
}

impl Tag {
    pub fn of(request: &PlacementRequest<'_>) -> Self {
        Self {
            tokens: request.prompt.tokens,
            prefixes: request.prefixes().blocks().to_vec(),
        }
    }

    /// Returns `None` for any other session id, a later version's tag included.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('-');
        parts.next().filter(|&version| version == VERSION)?;
        let count = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
        let tokens = count(parts.next()?)?;
        let prefix = |part| {
            let (hash, length) = str::split_once(part, '.')?;
            Some(Prefix {
                hash: u64::from_str_radix(hash, 16).ok()?,
                tokens: count(length).filter(|&length| length <= tokens)?,
            })
        };
        let prefixes: Vec<_> = parts
            .take(MAX_BLOCKS + 1)
            .map(prefix)
            .collect::<Option<_>>()?;
        (prefixes.len() <= MAX_BLOCKS).then_some(Self { tokens, prefixes })
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{VERSION}-{:x}", self.tokens)?;
        for Prefix { hash, tokens } in &self.prefixes {
            write!(f, "-{hash:x}.{tokens:x}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::body::{Api, JsonBody};

    /// Daemons of different releases read each other's tags, so the hashes may not change either.
    #[test]
    fn version_1_stays_as_it_is() {
        let body = format!(r#"{{"prompt":"{}","cache_salt":"s"}}"#, "word ".repeat(120));
        let body = JsonBody::scan(body.into()).unwrap();
        let prompt = body.prompt(Api::Completions);
        let tag = Tag::of(&PlacementRequest::new(Some("m".into()), None, prompt));
        let text = "pdp1-96-535e4f5222adf699.3f-b7112912c8b65c10.7f";
        assert_eq!(tag.to_string(), text);
        assert_eq!(Tag::parse(text), Some(tag));
    }

    #[test]
    fn other_session_ids_are_not_tags() {
        let too_many = format!("pdp1-9{}", "-1.1".repeat(MAX_BLOCKS + 1));
        for text in [
            "",
            "alice",
            "pdp2-9",
            "pdp1",
            "pdp1-9-1",
            "pdp1-9-1.a",
            &too_many,
        ] {
            assert_eq!(Tag::parse(text), None, "{text}");
        }
    }
}
