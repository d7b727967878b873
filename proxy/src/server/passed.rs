//! Decides which paths `--pass-route` sends to a worker, and who may call them.
//!
//! The path is forwarded as the client wrote it, and the worker or a gateway before it decodes and
//! may normalize it. So the decoded path is judged, and only if normalizing could not change it.

use hyper::http::uri::PathAndQuery;
use percent_encoding::percent_decode_str;

use super::auth::AccessLevel;
use crate::{config::EngineName, engine};

fn is_within(path: &str, prefix: &str) -> bool {
    let rest = path.strip_prefix(prefix);
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// If a prefix covers the path, returns it decoded and in lower case, for comparing with other routes.
pub(super) fn covered_path(prefixes: &[PathAndQuery], path: &str) -> Option<String> {
    prefixes
        .iter()
        .find(|prefix| is_within(path, prefix.as_str()))?;
    let decoded = percent_decode_str(path).decode_utf8().ok()?;
    let is_special = |c: char| c.is_control() || "%\\;?#".contains(c);
    let is_plain = |segment: &str| {
        !matches!(segment, "" | "." | "..")
            && segment.trim() == segment
            && !segment.contains(is_special)
    };
    let mut segments = decoded.split('/').skip(1);
    segments.all(is_plain).then(|| decoded.to_ascii_lowercase())
}

/// `path` comes from [`covered_path`].
pub(super) fn access_level(path: &str) -> AccessLevel {
    let engines = EngineName::ALL.map(engine::named);
    let mut routes = engines
        .iter()
        .flat_map(|engine| engine.administrative_routes());
    if routes.any(|route| is_within(path, route)) {
        AccessLevel::Admin
    } else {
        AccessLevel::Client
    }
}
