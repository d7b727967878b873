//! Which headers cross the proxy.

use hyper::{
    HeaderMap,
    header::{
        ACCEPT_ENCODING, CONNECTION, CONTENT_LENGTH, EXPECT, HOST, HeaderName, PROXY_AUTHENTICATE,
        PROXY_AUTHORIZATION, TE, TRAILER, TRANSFER_ENCODING, UPGRADE,
    },
};

pub(crate) const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
pub(super) const RANK: HeaderName = HeaderName::from_static("x-data-parallel-rank");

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

/// Leaves the client's end-to-end headers, less the two that steer a transfer. Answers must come
/// uncompressed, as the proxy reads them.
pub(crate) fn keep_forwardable(headers: &mut HeaderMap) {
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
