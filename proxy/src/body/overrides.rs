//! Replaces members of a body once, for all its legs: a tenant's priority, salt and media ids, and
//! the request for `usage`.

use serde::Deserialize;

use super::{Api, JsonBody, contents::MAX_MEDIA_IDS, json::Key};
use crate::util::sha256;

/// No longer `stream_options` or `cache_salt` is read.
const MAX_VALUE: usize = 4 << 10;
/// The same for all of a body's media ids together.
const MAX_MEDIA_ID_BYTES: usize = 512 << 10;

#[derive(Deserialize)]
pub(super) struct StreamOptions {
    include_usage: Option<bool>,
    pub continuous_usage_stats: Option<serde_json::Value>,
}

impl StreamOptions {
    pub fn asks_for_usage(self) -> bool {
        self.include_usage == Some(true)
    }
}

impl JsonBody {
    /// `priority` is in vLLM's order. It is always removed for 0, which is vLLM's default.
    pub fn set_priority(&mut self, priority: i32) {
        self.priority = Some(priority);
        self.set(Key::Priority, (priority != 0).then(|| priority.to_string()));
    }

    pub fn has_priority(&self) -> bool {
        self.value(Key::Priority).is_some()
    }

    /// Keeps the request's prefixes in the cache of this scope. Returns false if its salt is too long.
    pub fn scope_prefixes(&mut self, scope: &str) -> bool {
        let salt = self.salt_within(scope);
        salt.map(|salt| self.set(Key::CacheSalt, Some(salt)))
            .is_some()
    }

    /// A salt under which a worker finds nothing that it cached in another epoch.
    pub fn salt_in(&self, cache_epoch: Option<u64>) -> Option<String> {
        self.salt_within(&format!("epoch:{}", cache_epoch?))
    }

    /// The client's own salt goes into the new one, so it still keeps that client's users apart.
    pub(super) fn salt_within(&self, scope: &str) -> Option<String> {
        let own = self.value(Key::CacheSalt).unwrap_or_default();
        (own.len() <= MAX_VALUE).then(|| within(scope, own))
    }

    /// vLLM caches media under the client's id alone, with no salt. Returns false if there are too
    /// many ids, or too long ones.
    pub fn scope_media(&mut self, scope: &str) -> bool {
        let ids = &self.contents.media_ids;
        let length: usize = ids.iter().map(|id| id.len()).sum();
        let fits = ids.len() <= MAX_MEDIA_IDS && length <= MAX_MEDIA_ID_BYTES;
        if fits {
            let scoped =
                (ids.iter()).map(|id| (id.clone(), within(scope, &self.bytes[id.clone()])));
            self.replacements = scoped.collect();
            self.replacements.sort_unstable_by_key(|(id, _)| id.start);
        }
        fits
    }

    /// Has a stream end with its `usage`. Returns true if the client had not asked for that. vLLM reads
    /// options more leniently than we can, so any that are in doubt are refused.
    pub fn ask_for_usage(&mut self, api: Api) -> Result<bool, &'static str> {
        if matches!(api, Api::Messages | Api::Responses | Api::NativeGenerate) {
            return Ok(false);
        }
        let options: StreamOptions = Some(self.value(Key::StreamOptions).unwrap_or(b"{}"))
            .filter(|json| json.len() <= MAX_VALUE && json.starts_with(b"{"))
            .and_then(|json| serde_json::from_slice(json).ok())
            .ok_or("stream_options must be a short object whose include_usage is true or false")?;
        let is_unasked = !options.asks_for_usage();
        if is_unasked {
            self.set(Key::StreamOptions, Some(r#"{"include_usage":true}"#.into()));
        }
        Ok(is_unasked)
    }
}

/// A JSON string that stands for `value` in this scope, and for nothing in any other.
fn within(scope: &str, value: &[u8]) -> String {
    let digest = sha256(&[scope.as_bytes(), b"\0", value].concat());
    format!("\"{}\"", hex::encode(digest))
}
