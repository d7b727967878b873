//! Decides which paths `--pass-route` sends to a worker, and who may call them.
//!
//! The path is forwarded as the client wrote it, and the worker or a gateway before it decodes and
//! may normalize it. So the decoded path is judged, and only if normalizing could not change it.

use hyper::http::uri::PathAndQuery;
use percent_encoding::percent_decode_str;

use super::auth::AccessLevel;

/// vLLM's routes that change an engine or show its settings, and that the proxy has no route for.
const ADMINISTRATIVE: [&str; 21] = [
    "/abort_requests",
    "/checkpoint",
    "/collective_rpc",
    "/finish_weight_update",
    "/init_weight_transfer_engine",
    "/pause",
    "/release_kv_cache_memory",
    "/reset_encoder_cache",
    "/reset_mm_cache",
    "/resume",
    "/scale_elastic_ep",
    "/server_info",
    "/shutdown_weight_transfer_engine",
    "/sleep",
    "/start_draft_weight_update",
    "/start_weight_update",
    "/update_weight_version",
    "/update_weights",
    "/v1/fault_tolerance",
    "/wake_up",
    "/weight_checker",
];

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
    if ADMINISTRATIVE.iter().any(|route| is_within(path, route)) {
        AccessLevel::Admin
    } else {
        AccessLevel::Client
    }
}
