//! Replaces members of a body once, for all its legs: a tenant's priority and salt, and the request
//! for `usage`.

use serde::Deserialize;

use super::{Api, JsonBody, member::Key};
use crate::crypto::sha256;

/// No longer `stream_options` or `cache_salt` is read.
const MAX_VALUE: usize = 4 << 10;

#[derive(Deserialize)]
pub(super) struct StreamOptions {
    include_usage: Option<bool>,
}

impl StreamOptions {
    pub fn asks_for_usage(self) -> bool {
        self.include_usage == Some(true)
    }
}

impl JsonBody {
    /// `priority` is in vLLM's order. It is always removed for 0, which is vLLM's default.
    pub fn set_priority(&mut self, priority: i32) {
        self.set(Key::Priority, (priority != 0).then(|| priority.to_string()));
    }

    pub fn has_priority(&self) -> bool {
        self.value(Key::Priority).is_some()
    }

    /// The client's own salt goes into the new one, so it still keeps that tenant's users apart.
    /// Returns false if that salt is too long.
    pub fn salt_for_tenant(&mut self, tenant: &str) -> bool {
        let own = self.value(Key::CacheSalt).unwrap_or_default();
        let is_short = own.len() <= MAX_VALUE;
        if is_short {
            let salt = hex::encode(sha256(&[tenant.as_bytes(), b"\0", own].concat()));
            self.set(Key::CacheSalt, Some(format!("\"{salt}\"")));
        }
        is_short
    }

    /// Has a stream end with its `usage`. Returns true if the client had not asked for that.
    pub fn ask_for_usage(&mut self, api: Api) -> bool {
        if matches!(api, Api::Messages | Api::Responses) {
            return false;
        }
        let is_unasked = match self.value(Key::StreamOptions) {
            None => true,
            // Whatever else is wrong or doubtful here is for the worker to judge.
            Some(options) => {
                let options = Some(options).filter(|options| options.len() <= MAX_VALUE);
                let options = options.and_then(|json| serde_json::from_slice(json).ok());
                options.is_some_and(|options: StreamOptions| !options.asks_for_usage())
            }
        };
        if is_unasked {
            self.set(Key::StreamOptions, Some(r#"{"include_usage":true}"#.into()));
        }
        is_unasked
    }
}
