//! Builds the responses that the proxy gives by itself, without a worker.

use std::fmt::Display;

use bytes::Bytes;
use hyper::{
    Response, StatusCode,
    header::{ALLOW, CONTENT_TYPE, HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE},
};

use crate::error::Error;

fn with_body(status: StatusCode, content_type: &'static str, body: String) -> Response<Bytes> {
    let mut response = Response::new(Bytes::from(body));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    if matches!(
        status,
        StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS
    ) {
        response
            .headers_mut()
            .insert(RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}

pub(crate) fn text(status: StatusCode, text: impl Into<String>) -> Response<Bytes> {
    with_body(status, "text/plain; charset=utf-8", text.into())
}

pub(crate) fn json(status: StatusCode, value: &serde_json::Value) -> Response<Bytes> {
    with_body(status, "application/json", value.to_string())
}

pub(crate) fn error(error: &Error, id: impl Display) -> Response<Bytes> {
    let mut response = json(error.status(), &error.to_json(id));
    let extra = match error {
        Error::WrongMethod(allowed) => Some((ALLOW, allowed.clone())),
        Error::Unauthorized => Some((WWW_AUTHENTICATE, "Bearer".to_owned())),
        Error::OutOfTokens(wait) => Some((RETRY_AFTER, (wait.as_secs() + 1).to_string())),
        _ => None,
    };
    if let Some((name, value)) = extra
        && let Ok(value) = value.try_into()
    {
        response.headers_mut().insert(name, value);
    }
    response
}
