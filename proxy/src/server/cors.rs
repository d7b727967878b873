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
    (head.method == Method::OPTIONS && head.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD))
        .then(|| {
            let mut answer = Response::new(Bytes::new());
            let headers = answer.headers_mut();
            headers.insert(
                ACCESS_CONTROL_ALLOW_METHODS,
                HeaderValue::from_static("GET, POST, DELETE"),
            );
            headers.insert(ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("3600"));
            // A wildcard would not cover `Authorization`.
            let asked = head.headers.get(ACCESS_CONTROL_REQUEST_HEADERS);
            headers.extend(asked.map(|names| (ACCESS_CONTROL_ALLOW_HEADERS, names.clone())));
            answer
        })
}

/// Replaces any CORS headers from a worker with ours. The entry `*` allows any origin.
pub(super) fn add_headers(allowed: &[HeaderValue], origin: &HeaderValue, response: &mut HeaderMap) {
    response.remove(ACCESS_CONTROL_ALLOW_ORIGIN);
    response.remove(ACCESS_CONTROL_ALLOW_CREDENTIALS);
    response.append(VARY, HeaderValue::from_static("origin"));
    let allowed_origin = if allowed.iter().any(|allowed| allowed == "*") {
        Some(HeaderValue::from_static("*"))
    } else {
        allowed.iter().find(|&allowed| allowed == origin).cloned()
    };
    if let Some(allowed_origin) = allowed_origin {
        response.insert(ACCESS_CONTROL_ALLOW_ORIGIN, allowed_origin);
        response.insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
    }
}
