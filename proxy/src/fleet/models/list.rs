//! Lists the models that a worker serves, so that a request goes to a worker that has its model.

use std::sync::Arc;

use serde::{Deserialize, Serialize, de::IgnoredAny};

use crate::{fleet::pairing::groups, util::hash};

const MAX_MODELS: usize = 1024;
const MAX_NAME: usize = 256;

/// The list is empty until it is known. Until then, the worker is assumed to serve every model.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Models {
    /// What requests may name: the model's aliases, and its LoRA adapters.
    pub names: Arc<[String]>,
    /// Hashes of the aliases, which identify the model. The weights' path cannot, because
    /// different models are often mounted at the same path.
    bases: Arc<[u64]>,
}

/// The parts of `/v1/models` that matter. Each card has much else, and there may be hundreds.
#[derive(Default, Deserialize)]
struct Listing {
    data: Vec<Card>,
}

#[derive(Deserialize)]
struct Card {
    id: Option<String>,
    root: Option<String>,
    parent: Option<IgnoredAny>,
    max_model_len: Option<u32>,
}

impl Models {
    /// Reads an answer from `/v1/models`. Also returns the base model's `root`, which is where its
    /// weights came from, and its `max_model_len`.
    pub fn read(answer: &[u8]) -> (Self, Option<Arc<str>>, Option<u32>) {
        let listing: Listing = serde_json::from_slice(answer).unwrap_or_default();
        let cards = listing.data.iter().take(MAX_MODELS);
        let bases = cards.clone().filter(|card| card.parent.is_none());
        let names = cards.filter_map(|card| card.id.clone());
        let aliases = bases.clone().filter_map(|card| card.id.as_ref());
        let models = Self {
            names: names.filter(|name| Self::can_list(name)).collect(),
            bases: aliases.map(|name| hash::of(name.as_bytes())).collect(),
        };
        let root = bases.clone().find_map(|card| card.root.as_deref());
        let max_model_len = bases.clone().find_map(|card| card.max_model_len);
        (models, root.map(groups::name_for_root), max_model_len)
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
    pub fn aliases(&self) -> impl Iterator<Item = &String> {
        let is_alias = |name: &&String| self.bases.contains(&hash::of(name.as_bytes()));
        self.names.iter().filter(is_alias)
    }

    /// The hashes of those names.
    pub fn bases(&self) -> impl Iterator<Item = u64> + Clone {
        self.bases.iter().copied()
    }

    /// A hash of the base models. Workers with the same hash can pair with the same other workers.
    pub fn family(&self) -> u64 {
        self.bases().fold(0, hash::join)
    }

    /// Whether KV that one worker computed can be valid on the other.
    pub fn shares_weights_with(&self, other: &Self) -> bool {
        self.bases.is_empty()
            || other.bases.is_empty()
            || self.bases.iter().any(|base| other.bases.contains(base))
    }
}
