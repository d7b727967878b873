//! Lists the models that a worker serves, so that a request goes to a worker that has its model.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::hash;

const MAX_MODELS: usize = 1024;
const MAX_NAME: usize = 256;

/// The list is empty until it is known. Until then, the worker is assumed to serve every model.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Models {
    /// What requests may name: the model's aliases, and its LoRA adapters.
    pub names: Arc<[String]>,
    /// Hashes of the aliases, which identify the weights. The weights' path cannot, because
    /// different models are often mounted at the same path.
    bases: Arc<[u64]>,
}

impl Models {
    /// Reads an answer from `/v1/models`.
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
            .filter(|name| Self::can_list(name));
        let bases = cards()
            .filter(|card| card["parent"].is_null())
            .filter_map(|card| card["id"].as_str());
        Self {
            names: names.map(str::to_owned).collect(),
            bases: bases.map(|name| hash::of(name.as_bytes())).collect(),
        }
    }

    /// Checks a list that did not come from [`Self::read`], such as one in another daemon's Lease.
    pub fn is_within_limits(&self) -> bool {
        self.names.len() <= MAX_MODELS
            && self.bases.len() <= MAX_MODELS
            && self.names.iter().all(|name| name.len() <= MAX_NAME)
    }

    pub(super) fn can_list(name: &str) -> bool {
        name.len() <= MAX_NAME
    }

    pub fn is_unknown(&self) -> bool {
        self.names.is_empty()
    }

    /// The names that are not adapters.
    pub(super) fn aliases(&self) -> impl Iterator<Item = &String> {
        self.names.iter().filter(|name| self.is_alias(name))
    }

    pub(super) fn adapters(&self) -> impl Iterator<Item = &String> {
        self.names.iter().filter(|name| !self.is_alias(name))
    }

    fn is_alias(&self, name: &str) -> bool {
        self.bases.contains(&hash::of(name.as_bytes()))
    }

    /// A hash of the base models. Workers with the same hash can pair with the same other workers.
    pub(super) fn family(&self) -> u64 {
        self.bases.iter().copied().fold(0, hash::join)
    }

    /// Whether KV that one worker computed can be valid on the other.
    pub(super) fn shares_weights_with(&self, other: &Self) -> bool {
        self.bases.is_empty()
            || other.bases.is_empty()
            || self.bases.iter().any(|base| other.bases.contains(base))
    }
}
