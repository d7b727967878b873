//! Decides which headers cross the proxy, and names the ones that the proxy sets itself.

use hyper::{
    HeaderMap,
    header::{
        ACCEPT_ENCODING, CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, EXPECT, HOST, HeaderName,
        HeaderValue, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, TE, TRAILER, TRANSFER_ENCODING,
        UPGRADE,
    },
};

use crate::connector::AttemptId;

pub(crate) const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// vLLM repeats this header in its KV events, so it carries the tag.
pub(super) const SESSION: HeaderName = HeaderName::from_static("x-session-id");
pub(super) const RANK: HeaderName = HeaderName::from_static("x-data-parallel-rank");

pub(super) fn set_request_id(headers: &mut HeaderMap, id: AttemptId) {
    let id = HeaderValue::try_from(id.to_string()).expect("hex digits are ASCII");
    headers.insert(REQUEST_ID, id);
}

pub(super) fn is_event_stream(headers: &HeaderMap) -> bool {
    let content_type = headers.get(CONTENT_TYPE);
    content_type.is_some_and(|value| value.as_bytes().starts_with(b"text/event-stream"))
}

pub(super) fn strip_hop_by_hop(headers: &mut HeaderMap) {
    let listed = headers
        .get_all(CONNECTION)
        .iter()
        .filter_map(|value| value.to_str().ok());
    let listed = listed.flat_map(|names| names.split(','));
    let listed: Vec<HeaderName> = listed.filter_map(|name| name.trim().parse().ok()).collect();
    let fixed = [
        CONNECTION,
        HeaderName::from_static("keep-alive"),
        HeaderName::from_static("proxy-connection"),
        PROXY_AUTHENTICATE,
        PROXY_AUTHORIZATION,
        TE,
        TRAILER,
        TRANSFER_ENCODING,
        UPGRADE,
    ];
    for name in listed.into_iter().chain(fixed) {
        headers.remove(name);
    }
}

/// Keeps the client's end-to-end headers, except the two that steer a transfer. `Accept-Encoding`
/// goes too, because the proxy has to read the answer.
pub(super) fn keep_forwardable(headers: &mut HeaderMap) {
    strip_hop_by_hop(headers);
    for name in [
        REQUEST_ID,
        RANK,
        HOST,
        CONTENT_LENGTH,
        EXPECT,
        ACCEPT_ENCODING,
    ] {
        headers.remove(name);
    }
}
