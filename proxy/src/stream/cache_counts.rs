//! Finds the cache counts and the transfer params in an answer of any API, and says how to change them.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::edits::Edits;

/// A whole answer, or an event. Responses and Messages wrap the answer in their events.
#[derive(Deserialize)]
pub(super) struct Document<'a> {
    #[serde(borrow)]
    usage: Option<Usage<'a>>,
    kv_transfer_params: Option<&'a RawValue>,
    #[serde(alias = "message")]
    response: Option<Box<Document<'a>>>,
}

#[derive(Deserialize)]
struct Usage<'a> {
    #[serde(borrow, alias = "input_tokens_details")]
    prompt_tokens_details: Option<Details<'a>>,
    cache_read_input_tokens: Option<&'a RawValue>,
    cache_creation_input_tokens: Option<&'a RawValue>,
    input_tokens: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Details<'a> {
    #[serde(borrow)]
    cached_tokens: Option<&'a RawValue>,
    #[serde(alias = "cache_write_tokens")]
    created_cache_tokens: Option<&'a RawValue>,
    #[serde(default)]
    cached_tokens_per_turn: Option<Vec<&'a RawValue>>,
}

/// The numbers in a `usage` that depend on the cache.
pub(super) struct CacheCounts<'a> {
    pub cached: Number<'a>,
    pub written: Option<Number<'a>>,
    /// Responses repeats the hits for each turn, and a request with a transfer has one.
    in_first_turn: Option<Number<'a>>,
    /// Messages' `input_tokens`, which leaves the other two out.
    rest: Option<Number<'a>>,
}

#[derive(Clone, Copy)]
pub(super) struct Number<'a> {
    pub value: u64,
    raw: &'a RawValue,
}

fn number(raw: Option<&RawValue>) -> Option<Number<'_>> {
    let (raw, value) = (raw?, raw?.get().parse().ok()?);
    Some(Number { value, raw })
}

impl<'a> Document<'a> {
    pub fn parse(json: &'a [u8]) -> Option<Self> {
        let document: Self = serde_json::from_slice(json).ok()?;
        Some(match document.response {
            Some(wrapped) if document.usage.is_none() => *wrapped,
            _ => document,
        })
    }

    /// With NIXL's `bidirectional_kv_xfer`, decode's answer names its address and its blocks.
    pub fn params(&self) -> Option<&'a RawValue> {
        self.kv_transfer_params
    }

    pub fn counts(&self) -> Option<CacheCounts<'a>> {
        let usage = self.usage.as_ref()?;
        Some(match &usage.prompt_tokens_details {
            Some(details) => CacheCounts {
                cached: number(details.cached_tokens)?,
                written: number(details.created_cache_tokens),
                in_first_turn: number(
                    details
                        .cached_tokens_per_turn
                        .iter()
                        .flatten()
                        .next()
                        .copied(),
                ),
                rest: None,
            },
            None => CacheCounts {
                cached: number(usage.cache_read_input_tokens)?,
                written: number(usage.cache_creation_input_tokens),
                in_first_turn: None,
                rest: number(usage.input_tokens),
            },
        })
    }
}

impl CacheCounts<'_> {
    pub fn correct(self, cached: u64, written: u64, edits: &mut Edits<'_>) {
        let written = self.written.map_or(0, |_| written);
        let given = [Some(self.cached), self.written, self.rest]
            .into_iter()
            .flatten();
        let total = given.map(|count| count.value).fold(0, u64::saturating_add);
        let rest = total.saturating_sub(cached).saturating_sub(written);
        for (old, new) in [
            (Some(self.cached), cached),
            (self.in_first_turn, cached),
            (self.written, written),
            (self.rest, rest),
        ] {
            if let Some(old) = old.filter(|old| old.value != new) {
                edits.replace(Some(old.raw), new.to_string());
            }
        }
    }
}
