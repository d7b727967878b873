//! The models that a worker serves.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::hash;

const MAX_MODELS: usize = 1024;
const MAX_NAME: usize = 256;

/// Empty while unknown, and such a worker is taken to serve whatever is asked for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Models {
    /// What requests may name: the model's aliases, and its LoRA adapters.
    pub names: Arc<[String]>,
    /// Hashes of the aliases. The weights' path would not do: unlike models are mounted at the same one.
    bases: Arc<[u64]>,
}

impl Models {
    /// From an answer of `/v1/models`.
    pub fn read(answer: &Value) -> Self {
        let cards = || {
            answer["data"]
                .as_array()
                .into_iter()
                .flatten()
                .take(MAX_MODELS)
        };
        let names = cards()
            .filter_map(|card| card["id"].as_str())
            .filter(|name| name.len() <= MAX_NAME);
        let bases = cards()
            .filter(|card| card["parent"].is_null())
            .filter_map(|card| card["id"].as_str());
        Self {
            names: names.map(str::to_owned).collect(),
            bases: bases.map(|name| hash::of(name.as_bytes())).collect(),
        }
    }

    /// For a list that did not come through [`Self::read`].
    pub fn is_within_limits(&self) -> bool {
        self.names.len() <= MAX_MODELS
            && self.bases.len() <= MAX_MODELS
            && self.names.iter().all(|name| name.len() <= MAX_NAME)
    }

    pub fn is_unknown(&self) -> bool {
        self.names.is_empty()
    }

    /// The names that are not adapters.
    pub(super) fn aliases(&self) -> impl Iterator<Item = &String> {
        self.names
            .iter()
            .filter(|name| self.bases.contains(&hash::of(name.as_bytes())))
    }

    /// Workers with the same family can pair with the same others.
    pub(super) fn family(&self) -> u64 {
        self.bases.iter().copied().fold(0, hash::join)
    }

    /// Whether the KV of one can mean anything to the other.
    pub(super) fn shares_weights_with(&self, other: &Self) -> bool {
        self.bases.is_empty()
            || other.bases.is_empty()
            || self.bases.iter().any(|base| other.bases.contains(base))
    }
}
