//! Sums a tenant's tokens for each model.

use std::collections::BTreeMap;

/// Workers may list new adapters for ever. Later ones are summed under `OTHER`.
const MAX_MODELS: usize = 256;
const OTHER: &str = "other";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tokens {
    pub prompt: u64,
    /// The part of `prompt` that was in a prefix cache.
    pub cached: u64,
    pub output: u64,
}

impl Tokens {
    pub fn total(self) -> u64 {
        self.prompt.saturating_add(self.output)
    }

    pub fn plus(self, more: Self) -> Self {
        Self {
            prompt: self.prompt.saturating_add(more.prompt),
            cached: self.cached.saturating_add(more.cached),
            output: self.output.saturating_add(more.output),
        }
    }

    pub fn by_kind(self) -> [(&'static str, u64); 3] {
        [
            ("prompt", self.prompt),
            ("cached", self.cached),
            ("output", self.output),
        ]
    }
}

/// Who counted the tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CountedBy {
    Worker,
    /// The proxy, because the request ended before the worker gave its count.
    Estimate,
}

#[derive(Clone, Default)]
pub(crate) struct TokenCounts(BTreeMap<String, [Tokens; 2]>);

impl TokenCounts {
    pub(super) fn add(&mut self, model: &str, source: CountedBy, more: Tokens) {
        let has_room = self.0.len() < MAX_MODELS || self.0.contains_key(model);
        let name = if has_room { model } else { OTHER };
        let sum = &mut self.0.entry(name.to_owned()).or_default()[source as usize];
        *sum = sum.plus(more);
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, CountedBy, Tokens)> {
        self.0.iter().flat_map(|(model, [counted, estimated])| {
            [
                (&**model, CountedBy::Worker, *counted),
                (&**model, CountedBy::Estimate, *estimated),
            ]
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn models_beyond_the_limit_share_one_sum() {
        let mut counts = TokenCounts::default();
        let one = Tokens {
            prompt: 1,
            ..Tokens::default()
        };
        for model in (0..MAX_MODELS + 5).chain([0]) {
            counts.add(&model.to_string(), CountedBy::Worker, one);
        }
        assert_eq!(counts.0.len(), MAX_MODELS + 1);
        assert_eq!(["0", OTHER].map(|name| counts.0[name][0].prompt), [2, 5]);
    }
}
