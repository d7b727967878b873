//! Lets web pages on other origins call the proxy (CORS).

use bytes::Bytes;
use hyper::{
    HeaderMap, Method, Response,
    header::{
        ACCESS_CONTROL_ALLOW_CREDENTIALS, ACCESS_CONTROL_ALLOW_HEADERS,
        ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_EXPOSE_HEADERS,
        ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_REQUEST_METHOD,
        HeaderValue, VARY,
    },
    http::request::Parts,
};

/// Answers a browser's preflight request. Returns `None` for any other request.
pub(super) fn preflight(head: &Parts) -> Option<Response<Bytes>> {
    if head.method != Method::OPTIONS || !head.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD) {
        return None;
    }
    let mut answer = Response::new(Bytes::new());
    let headers = answer.headers_mut();
    let methods = HeaderValue::from_static("GET, POST, DELETE");
    headers.insert(ACCESS_CONTROL_ALLOW_METHODS, methods);
    headers.insert(ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("3600"));
    // A wildcard would not cover `Authorization`.
    let asked = head.headers.get(ACCESS_CONTROL_REQUEST_HEADERS);
    headers.extend(asked.map(|names| (ACCESS_CONTROL_ALLOW_HEADERS, names.clone())));
    Some(answer)
}

/// Replaces any CORS headers from a worker with ours. The entry `*` allows any origin.
pub(super) fn add_headers(allowed: &[HeaderValue], origin: &HeaderValue, response: &mut HeaderMap) {
    response.remove(ACCESS_CONTROL_ALLOW_ORIGIN);
    response.remove(ACCESS_CONTROL_ALLOW_CREDENTIALS);
    response.append(VARY, HeaderValue::from_static("origin"));
    let any = HeaderValue::from_static("*");
    let origin = if allowed.contains(&any) { &any } else { origin };
    if allowed.contains(origin) {
        response.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
        response.insert(ACCESS_CONTROL_EXPOSE_HEADERS, any);
    }
}
