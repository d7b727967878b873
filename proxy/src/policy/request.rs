//! Collects what the policies need to know about a request.

use std::{borrow::Cow, cell::OnceCell};

use hyper::HeaderMap;

use super::prefixes::Prefixes;
use crate::{body::Prompt, hash};

/// The headers that vllm-router takes a session from, in its order of preference.
const SESSION_HEADERS: [&str; 6] = [
    "x-session-id",
    "x-user-id",
    "x-tenant-id",
    "x-correlation-id",
    "x-request-id",
    "x-trace-id",
];

/// Returns a hash of the session's name.
pub(crate) fn session_in_headers(headers: &HeaderMap) -> Option<u64> {
    let mut values = SESSION_HEADERS
        .into_iter()
        .filter_map(|name| headers.get(name));
    values
        .find(|value| !value.is_empty())
        .map(|value| hash::of(value.as_bytes()))
}

#[derive(Default)]
pub(crate) struct PlacementRequest<'a> {
    pub model: Option<Cow<'a, str>>,
    /// A hash of the session's name.
    pub session: Option<u64>,
    pub prompt: Prompt<'a>,
    prefixes: OnceCell<Prefixes>,
}

impl<'a> PlacementRequest<'a> {
    pub fn new(model: Option<Cow<'a, str>>, session: Option<u64>, prompt: Prompt<'a>) -> Self {
        Self {
            model,
            session,
            prompt,
            prefixes: OnceCell::new(),
        }
    }

    pub(super) fn model_hash(&self) -> u64 {
        hash::of(self.model.as_deref().unwrap_or_default().as_bytes())
    }

    /// The prompt is hashed once, however many legs and attempts are placed.
    pub(super) fn prefixes(&self) -> &Prefixes {
        self.prefixes
            .get_or_init(|| Prefixes::of(&self.prompt, self.model_hash()))
    }

    /// The key for the hash policies. Without a session, equal prompts get the same key.
    pub(super) fn hash_key(&self) -> u64 {
        self.session.unwrap_or_else(|| self.prefixes().prompt_hash)
    }
}
