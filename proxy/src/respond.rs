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

/// An error as llm-d's sidecar gives it. OpenAI's clients look for the nested form, so both are there.
pub(crate) fn sidecar_error(error: &Error, id: impl Display) -> Response<Bytes> {
    let status = error.sidecar_status();
    let kind = match (error, status.as_u16()) {
        (
            Error::Leg {
                answer: Some(answer),
                ..
            },
            _,
        ) => return Response::clone(answer),
        (Error::PrefillNotAllowed(_), _) => return text(status, format!("Forbidden: {error}\n")),
        (_, 400) => "BadRequestError".to_owned(),
        _ => status
            .canonical_reason()
            .unwrap_or_default()
            .replace(' ', ""),
    };
    let mut nested = error.to_json(id)["error"].take();
    nested["code"] = status.as_u16().into();
    let flat = serde_json::json!({
        "object": "error", "message": nested["message"], "type": kind, "param": "", "code": nested["code"],
        "error": nested,
    });
    json(status, &flat)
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
