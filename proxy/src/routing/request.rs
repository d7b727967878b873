//! Collects what the policies need to know about a request.

use std::{borrow::Cow, cell::OnceCell};

use hyper::HeaderMap;

use super::prefix_index::Prefixes;
use crate::{
    body::{JsonBody, Prompt},
    util::hash,
};

/// The headers that name a conversation, its user or its tenant, from the narrowest.
const SESSION_HEADERS: [&str; 8] = [
    "x-session-id",
    "x-smg-routing-key",
    "x-claude-code-session-id",
    "x-session-affinity",
    "session-id",
    "session_id",
    "x-user-id",
    "x-tenant-id",
];
/// vllm-router takes a session from these too, although most clients change them in each request.
const REQUEST_HEADERS: [&str; 3] = ["x-correlation-id", "x-request-id", "x-trace-id"];

/// What a request's headers say about its session. Each is a hash of a name.
#[derive(Clone, Copy)]
pub(crate) struct SessionHeaders {
    session: Option<u64>,
    request: Option<u64>,
}

impl SessionHeaders {
    pub fn read(headers: &HeaderMap) -> Self {
        let first_of = |names: &[&str]| {
            let mut values = names.iter().filter_map(|&name| headers.get(name));
            let value = values.find(|value| !value.is_empty())?;
            Some(hash::of(value.as_bytes()))
        };
        Self {
            session: first_of(&SESSION_HEADERS),
            request: first_of(&REQUEST_HEADERS),
        }
    }

    /// A hash of the session's name.
    pub fn session(self, body: Option<&JsonBody>) -> Option<u64> {
        let in_body = || Some(hash::of(body?.session()?.as_bytes()));
        self.session.or_else(in_body).or(self.request)
    }
}

#[derive(Default)]
pub(crate) struct PlacementRequest<'a> {
    pub model: Option<Cow<'a, str>>,
    /// A hash of the session's name.
    pub session: Option<u64>,
    pub prompt: Prompt<'a>,
    /// A hash of the name of the only group that may serve it.
    pub group: Option<u64>,
    prefixes: OnceCell<Prefixes>,
}

impl<'a> PlacementRequest<'a> {
    pub fn new(model: Option<Cow<'a, str>>, session: Option<u64>, prompt: Prompt<'a>) -> Self {
        Self {
            model,
            session,
            prompt,
            group: None,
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

/// Shows `read` the request for a completion of this prompt.
#[cfg(test)]
pub(super) fn with_request<T>(
    session: Option<u64>,
    prompt: &str,
    read: impl FnOnce(&PlacementRequest<'_>) -> T,
) -> T {
    let body = serde_json::json!({"prompt": prompt}).to_string();
    let body = JsonBody::scan(body.into()).unwrap();
    let prompt = body.prompt(crate::body::Api::Completions);
    read(&PlacementRequest::new(None, session, prompt))
}
