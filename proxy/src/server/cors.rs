//! Cross-origin requests from browsers.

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

use crate::handoff::Answer;

/// The answer to a browser's question ahead of a request, if this is one.
pub(super) fn preflight(head: &Parts) -> Option<Answer> {
    (head.method == Method::OPTIONS && head.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD))
        .then(|| {
            let mut answer = Response::new(Bytes::new().into());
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

/// Replaces whatever a worker said with our own verdict. With no list, any origin is allowed.
pub(super) fn mark(allowed: &[HeaderValue], origin: &HeaderValue, response: &mut HeaderMap) {
    response.remove(ACCESS_CONTROL_ALLOW_ORIGIN);
    response.remove(ACCESS_CONTROL_ALLOW_CREDENTIALS);
    response.append(VARY, HeaderValue::from_static("origin"));
    let verdict = match allowed.is_empty() || allowed.iter().any(|allowed| allowed == "*") {
        true => Some(HeaderValue::from_static("*")),
        false => allowed.iter().find(|&allowed| allowed == origin).cloned(),
    };
    if let Some(verdict) = verdict {
        response.insert(ACCESS_CONTROL_ALLOW_ORIGIN, verdict);
        response.insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
    }
}
