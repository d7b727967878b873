//! Tells what one event means, and builds the event that ends a broken stream.

use std::sync::LazyLock;

use bytes::Bytes;
use memchr::memmem::Finder;
use serde::Deserialize;
use serde_json::{Value, json};

use super::chunk::{Choice, Chunk};
use crate::{
    body::Api,
    error::{Fault, LegError},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A comment, a ping or a blank line, which shows only that the API server is alive.
    Comment,
    /// The API server has accepted the request, which may still be queued.
    Accepted,
    /// The engine has begun, but there is no output yet.
    Started,
    Output,
    Error,
    /// The API's mark of a finished stream.
    End,
}

/// How far a worker has come with a request, going by its events.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum StreamProgress {
    Queued,
    /// The engine has produced something, so the KV transfer is over. A parser for tools or
    /// reasoning may still hold the text back for minutes.
    EngineBegun,
    Output,
}

/// What is needed to interpret a request's events.
#[derive(Clone, Copy)]
pub(crate) struct EventFormat {
    pub api: Api,
    pub hides_reasoning: bool,
}

impl EventFormat {
    pub fn progress(self, kind: Kind, event: &[u8]) -> StreamProgress {
        // With hidden reasoning the role chunk may be all that comes for minutes, so it is relayed.
        let waits_for_text = self.api == Api::Chat && !self.hides_reasoning;
        match kind {
            Kind::Comment | Kind::Accepted => StreamProgress::Queued,
            Kind::Started => StreamProgress::EngineBegun,
            Kind::Output if waits_for_text && is_role_chunk(event) => StreamProgress::EngineBegun,
            Kind::Output | Kind::Error | Kind::End => StreamProgress::Output,
        }
    }

    /// Whether the engine gave up on a choice in these events.
    #[inline]
    pub fn has_abort(self, events: &[u8]) -> bool {
        match self.api {
            Api::NativeGenerate => has_native_abort(events),
            _ => has_abort(events),
        }
    }
}

/// An event's `data` field, and whatever follows it.
pub(crate) fn data(event: &[u8]) -> Option<&[u8]> {
    field(event, b"data:")
}

/// Only Messages and Responses name their events.
pub(super) fn name(event: &[u8]) -> Option<&[u8]> {
    let mut lines = field(event, b"event:")?.split(|&byte| byte == b'\n');
    lines.next().map(<[u8]>::trim_ascii)
}

fn field<'a>(event: &'a [u8], name: &[u8]) -> Option<&'a [u8]> {
    let mut rest = event;
    loop {
        if let Some(value) = rest.strip_prefix(name) {
            return Some(value.strip_prefix(b" ").unwrap_or(value));
        }
        rest = &rest[memchr::memchr(b'\n', rest)? + 1..];
    }
}

/// Looks only at how an event begins, as this runs for every token.
#[inline]
pub(crate) fn classify(event: &[u8]) -> Kind {
    if !event.starts_with(b"data:")
        && let Some(name) = name(event)
    {
        return match name {
            b"error" | b"response.failed" => Kind::Error,
            b"message_stop" | b"response.completed" | b"response.incomplete" => Kind::End,
            b"ping" => Kind::Comment,
            b"response.created" | b"response.queued" | b"response.in_progress" => Kind::Accepted,
            b"message_start" => Kind::Started,
            _ => Kind::Output,
        };
    }
    match data(event) {
        None => Kind::Comment,
        Some(data) if data.starts_with(b"{\"error\"") => Kind::Error,
        Some(data) if data.starts_with(b"[DONE]") => Kind::End,
        Some(_) => Kind::Output,
    }
}

/// Whether the engine gave up on a choice. In generated text, the quotes would be escaped.
pub(crate) fn has_abort(json: &[u8]) -> bool {
    static ABORT: LazyLock<Finder<'_>> =
        LazyLock::new(|| Finder::new(br#""finish_reason":"abort""#));
    ABORT.find(json).is_some()
}

pub(super) fn has_native_abort(json: &[u8]) -> bool {
    static ABORT: LazyLock<Finder<'_>> =
        LazyLock::new(|| Finder::new(br#""finish_reason":{"type":"abort""#));
    ABORT.find(json).is_some()
}

/// `/generate` reports a failure as an abort with a status. This gives such events the form of an error.
pub(crate) fn abort_as_error(events: Bytes) -> Bytes {
    let rewrite = |line: &[u8]| {
        let data: Value = parse_data(line).filter(|_| has_native_abort(line))?;
        let reason = &data["meta_info"]["finish_reason"];
        let error = json!({"message": reason["message"], "code": reason["status_code"].as_u64()?});
        Some(format!("data: {}\n", json!({"error": error})).into_bytes())
    };
    let lines = events.split_inclusive(|&byte| byte == b'\n');
    lines
        .flat_map(|line| rewrite(line).unwrap_or_else(|| line.to_vec()))
        .collect()
}

/// Whether this is chat's first chunk, which names the role and says nothing.
pub(super) fn is_role_chunk(event: &[u8]) -> bool {
    parse_data(event).is_some_and(|Chunk { choices, .. }| {
        !choices.is_empty() && choices.iter().all(Choice::only_names_role)
    })
}

/// Whether an error event blames the request, so that no other worker would do better.
pub(crate) fn blames_request(event: &[u8]) -> bool {
    parse_data(event).is_some_and(|data: Value| {
        let error = &data["error"];
        matches!(error["code"].as_u64(), Some(400..=499))
            || error["type"] == "invalid_request_error"
    })
}

/// Fails for an error event of the worker's own. One that stands for a 503 asks for another worker.
pub(crate) fn check_is_no_failure(kind: Kind, event: &[u8]) -> Result<(), LegError> {
    if kind != Kind::Error || blames_request(event) {
        return Ok(());
    }
    let says_busy =
        |data: Value| data["error"]["code"] == 503 || data["error"]["type"] == "overloaded_error";
    let fault = if parse_data(event).is_some_and(says_busy) {
        Fault::BusyEvent
    } else {
        Fault::ErrorEvent
    };
    Err(fault.with_message(data(event).and_then(error_message)))
}

pub(super) fn parse_data<'a, T: Deserialize<'a>>(event: &'a [u8]) -> Option<T> {
    let mut data = serde_json::Deserializer::from_slice(data(event)?);
    T::deserialize(&mut data).ok()
}

/// The message in a worker's error, or all of its text if it is not in one of the APIs' shapes.
pub(crate) fn error_message(body: &[u8]) -> Option<Box<str>> {
    let error = serde_json::from_slice::<Value>(body).unwrap_or_default();
    let text = String::from_utf8_lossy(body);
    let message = error["error"]["message"]
        .as_str()
        .or(error["message"].as_str())
        .unwrap_or(text.trim());
    (!message.is_empty()).then(|| message.into())
}

/// The event that ends a broken stream, in the form that makes the API's clients raise. `error` is
/// a response body in OpenAI's shape.
pub(crate) fn error_event(api: Api, error: &Value, events_before: u64) -> Bytes {
    let (kind, message) = (&error["error"]["type"], &error["error"]["message"]);
    let data = match api {
        Api::Completions | Api::Chat | Api::Generate | Api::NativeGenerate => {
            return format!("data: {error}\n\n").into();
        }
        Api::Messages => {
            let kind = kind.as_str().filter(|&kind| kind != "server_error");
            json!({"type": "error", "error": {"type": kind.unwrap_or("api_error"), "message": message}})
        }
        // The flat members are the documented event. OpenAI's clients raise only on `error`.
        Api::Responses => json!({
            "type": "error", "code": kind, "message": message, "param": null,
            "sequence_number": events_before, "error": error["error"],
        }),
    };
    format!("event: error\ndata: {data}\n\n").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_told_apart_by_their_fields_and_not_by_their_text() {
        for (event, kind) in [
            (
                "data: {\"choices\":[{\"text\":\"data: [DONE] {\\\"error\\\"\"}]}\n\n",
                Kind::Output,
            ),
            ("data: {\"error\": {\"code\": 500}}\n\n", Kind::Error),
            ("data:[DONE]\r\n\r\n", Kind::End),
            (": keep-alive\n\n", Kind::Comment),
            ("event: message_start\ndata: {}\n\n", Kind::Started),
            ("event: response.created\ndata: {}\n\n", Kind::Accepted),
            (
                "event: response.output_text.delta\ndata: {\"delta\":\"event: error\"}\n\n",
                Kind::Output,
            ),
            (
                "id: 1\r\nevent: response.completed\r\ndata: {}\r\n\r\n",
                Kind::End,
            ),
        ] {
            assert_eq!(classify(event.as_bytes()), kind, "{event}");
        }
    }

    #[test]
    fn a_role_chunk_with_content_is_output() {
        let chunk = |delta| {
            format!("data: {{\"choices\":[{{\"delta\":{delta},\"finish_reason\":null}}]}}\n\n")
        };
        assert!(is_role_chunk(
            chunk(r#"{"role":"assistant","content":""}"#).as_bytes()
        ));
        assert!(!is_role_chunk(
            chunk(r#"{"role":"assistant","content":"Hi"}"#).as_bytes()
        ));
        assert!(!is_role_chunk(chunk(r#"{"content":""}"#).as_bytes()));
    }
}
