//! Decides which headers cross the proxy, and names the ones that the proxy sets itself.

use hyper::{
    HeaderMap,
    header::{
        ACCEPT_ENCODING, CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, COOKIE, EXPECT, HOST,
        HeaderName, HeaderValue, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, TE, TRAILER,
        TRANSFER_ENCODING, UPGRADE,
    },
};
use smallvec::SmallVec;

use crate::connector::AttemptId;

pub(crate) const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// vLLM repeats this header in its KV events, so it carries the tag.
pub(crate) const SESSION: HeaderName = HeaderName::from_static("x-session-id");
pub(super) const PRIORITY: HeaderName = HeaderName::from_static("x-vllm-priority");
pub(crate) const GROUP: HeaderName = HeaderName::from_static("x-pdproxy-group");
pub(crate) const RANK: HeaderName = HeaderName::from_static("x-data-parallel-rank");

static HOP_BY_HOP: [HeaderName; 9] = [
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

pub(crate) fn set_request_id(headers: &mut HeaderMap, id: AttemptId) {
    let id = HeaderValue::from_bytes(&id.digits()).expect("hex digits are ASCII");
    headers.insert(REQUEST_ID, id);
}

/// A clone would keep hyper's read buffer alive for as long as a stream lasts.
pub(crate) fn copy(value: &HeaderValue) -> Option<HeaderValue> {
    HeaderValue::from_bytes(value.as_bytes()).ok()
}

/// Most requests have none of them, which costs less to see from their few names than by hashing each.
pub(crate) fn copy_first_of(names: &[HeaderName], headers: &HeaderMap) -> Option<HeaderValue> {
    headers.keys().find(|name| names.contains(name))?;
    names.iter().find_map(|name| copy(headers.get(name)?))
}

pub(crate) fn is_event_stream(headers: &HeaderMap) -> bool {
    let content_type = headers.get(CONTENT_TYPE);
    content_type.is_some_and(|value| value.as_bytes().starts_with(b"text/event-stream"))
}

pub(crate) fn strip_hop_by_hop(headers: &mut HeaderMap) {
    strip(headers, &[]);
}

/// Keeps the client's end-to-end headers, except the two that steer a transfer. `Accept-Encoding`
/// goes too, because the proxy has to read the answer.
pub(super) fn keep_forwardable(headers: &mut HeaderMap) {
    static OURS: [HeaderName; 6] = [
        REQUEST_ID,
        RANK,
        HOST,
        CONTENT_LENGTH,
        EXPECT,
        ACCEPT_ENCODING,
    ];
    strip(headers, &OURS);
    join_cookies(headers);
}

/// Keeps all end-to-end headers, except those about how the body was sent to the proxy.
pub(super) fn keep_end_to_end(headers: &mut HeaderMap) {
    strip(headers, &[CONTENT_LENGTH, EXPECT]);
    join_cookies(headers);
}

/// HTTP/2 may send each cookie in a field of its own, and HTTP/1.1 allows only one.
fn join_cookies(headers: &mut HeaderMap) {
    let repeats_no_name = headers.len() == headers.keys_len();
    if repeats_no_name {
        return;
    }
    let cookies = headers
        .get_all(COOKIE)
        .into_iter()
        .map(HeaderValue::as_bytes);
    if let cookies @ [_, _, ..] = &cookies.collect::<Vec<_>>()[..] {
        let joined = HeaderValue::from_bytes(&cookies.join(&b"; "[..]));
        headers.insert(COOKIE, joined.expect("each piece is a valid value"));
    }
}

/// Removes the hop-by-hop headers, and `others`. A message has few of these, so going through its
/// names costs less than looking up each of them.
fn strip(headers: &mut HeaderMap, others: &[HeaderName]) {
    let lines: SmallVec<[_; 1]> = headers.get_all(CONNECTION).iter().cloned().collect();
    let lines = lines.iter().filter_map(|line| line.to_str().ok());
    for name in lines.flat_map(|names| names.split(',')) {
        headers.remove(name.trim());
    }
    let is_unwanted = |name: &&HeaderName| HOP_BY_HOP.contains(name) || others.contains(name);
    while let Some(name) = headers.keys().find(is_unwanted).cloned() {
        headers.remove(name);
    }
}
