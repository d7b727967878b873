//! Builds the responses that the proxy gives by itself, without a worker.

use std::fmt::Display;

use bytes::Bytes;
use hyper::{
    Response, StatusCode,
    header::{ALLOW, CONTENT_TYPE, HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE},
};

use crate::error::Error;

pub(crate) fn with_body(status: StatusCode, format: &'static str, body: Bytes) -> Response<Bytes> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(format));
    if status == StatusCode::SERVICE_UNAVAILABLE || status == StatusCode::TOO_MANY_REQUESTS {
        headers.insert(RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}

pub(crate) fn text(status: StatusCode, text: impl Into<String>) -> Response<Bytes> {
    with_body(
        status,
        "text/plain; charset=utf-8",
        Bytes::from(text.into()),
    )
}

pub(crate) fn json(status: StatusCode, value: &serde_json::Value) -> Response<Bytes> {
    with_body(status, "application/json", value.to_string().into())
}

pub(crate) fn error(error: &Error, id: impl Display) -> Response<Bytes> {
    let mut response = json(error.status(), &error.to_json(id));
    let (name, value) = match error {
        Error::WrongMethod(allowed) => (ALLOW, allowed.clone()),
        Error::Unauthorized => (WWW_AUTHENTICATE, "Bearer".to_owned()),
        Error::OutOfTokens(wait) => (RETRY_AFTER, (wait.as_secs() + 1).to_string()),
        _ => return response,
    };
    if let Ok(value) = value.try_into() {
        response.headers_mut().insert(name, value);
    }
    response
}
