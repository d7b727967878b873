//! Cuts a server-sent event stream at event boundaries, and tells what each event means.

use bytes::{Bytes, BytesMut};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    body::Api,
    connector::AttemptId,
    error::{Error, Fault},
};

/// One event may hold a whole prompt's token ids, or a whole response.
pub(super) const MAX_EVENT: usize = 16 << 20;

/// Holds back the event that has begun to arrive but not ended.
#[derive(Default)]
pub(crate) struct Framer {
    partial: BytesMut,
    line: Line,
}

/// Where in a line the stream stands. Lines end in LF or CRLF, and an empty one ends an event.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Line {
    #[default]
    Empty,
    OnlyCr,
    HasText,
}

impl Line {
    fn after(self, bytes: &[u8]) -> Self {
        match (self, bytes) {
            (line, []) => line,
            (Self::Empty, b"\r") => Self::OnlyCr,
            _ => Self::HasText,
        }
    }
}

impl Framer {
    /// Returns the events that `chunk` completes, having shown each to `see`. A chunk of whole
    /// events, which is what workers send, is not copied.
    pub fn push(&mut self, mut chunk: Bytes, mut see: impl FnMut(&[u8])) -> Result<Bytes, Fault> {
        let held = self.partial.len();
        if held > 0 {
            self.partial.extend_from_slice(&chunk);
        }
        let all: &[u8] = if held > 0 { &self.partial } else { &chunk };

        let (mut event_start, mut line_start) = (0, held);
        for newline in memchr::memchr_iter(b'\n', &all[held..]).map(|at| at + held) {
            if std::mem::take(&mut self.line).after(&all[line_start..newline]) != Line::HasText {
                see(&all[event_start..=newline]);
                event_start = newline + 1;
            }
            line_start = newline + 1;
        }
        self.line = self.line.after(&all[line_start..]);
        if all.len() - event_start > MAX_EVENT {
            return Err(Fault::Unusable("an event of more than 16 MiB"));
        }

        if held > 0 {
            return Ok(self.partial.split_to(event_start).freeze());
        }
        self.partial.extend_from_slice(&chunk[event_start..]);
        chunk.truncate(event_start);
        Ok(chunk)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// A comment or a blank line, which shows only that the API server is alive.
    Filler,
    /// Announces a response that has no output yet.
    Opening,
    Output,
    Error,
    /// The API's mark of a finished stream.
    End,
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
pub(super) fn classify(event: &[u8]) -> Kind {
    if !event.starts_with(b"data:")
        && let Some(value) = field(event, b"event:")
    {
        return match value
            .split(|&byte| byte == b'\n')
            .next()
            .unwrap_or(value)
            .trim_ascii()
        {
            b"error" | b"response.failed" => Kind::Error,
            b"message_stop" | b"response.completed" | b"response.incomplete" => Kind::End,
            b"ping" => Kind::Filler,
            b"message_start"
            | b"response.created"
            | b"response.queued"
            | b"response.in_progress" => Kind::Opening,
            _ => Kind::Output,
        };
    }
    match field(event, b"data:") {
        None => Kind::Filler,
        Some(data) if data.starts_with(b"{\"error\"") => Kind::Error,
        Some(data) if data.starts_with(b"[DONE]") => Kind::End,
        Some(_) => Kind::Output,
    }
}

/// Whether this is chat's first chunk, which names the role and says nothing.
pub(super) fn is_role_chunk(event: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct Chunk {
        choices: Vec<Choice>,
    }
    #[derive(Deserialize)]
    struct Choice {
        delta: serde_json::Map<String, Value>,
        finish_reason: Option<String>,
    }
    let says_nothing = |choice: &Choice| {
        let is_blank =
            |(key, value): (&String, &Value)| key == "role" || value.is_null() || value == "";
        choice.finish_reason.is_none()
            && choice.delta.contains_key("role")
            && choice.delta.iter().all(is_blank)
    };
    parse_data(event).is_some_and(|chunk: Chunk| {
        !chunk.choices.is_empty() && chunk.choices.iter().all(says_nothing)
    })
}

/// Whether an error event blames the request, so that no other worker would do better.
pub(super) fn blames_request(event: &[u8]) -> bool {
    parse_data(event).is_some_and(|data: Value| {
        let error = &data["error"];
        matches!(error["code"].as_u64(), Some(400..=499))
            || error["type"] == "invalid_request_error"
    })
}

fn parse_data<'a, T: Deserialize<'a>>(event: &'a [u8]) -> Option<T> {
    let mut data = serde_json::Deserializer::from_slice(field(event, b"data:")?);
    T::deserialize(&mut data).ok()
}

/// The event that ends a broken stream, in the form that the API's clients raise on.
pub(super) fn error_event(api: Api, error: &Error, id: AttemptId, events_before: u64) -> Bytes {
    let message = error.message(id);
    let event = match api {
        Api::Completions | Api::Chat | Api::Generate => format!("data: {}\n\n", error.to_json(id)),
        Api::Messages => {
            let data = json!({"type": "error", "error": {"type": "api_error", "message": message}});
            format!("event: error\ndata: {data}\n\n")
        }
        // The flat members are the documented event. OpenAI's clients raise only on `error`.
        Api::Responses => {
            let data = json!({
                "type": "error", "code": "server_error", "message": message, "param": null,
                "sequence_number": events_before, "error": error.to_json(id)["error"],
            });
            format!("event: error\ndata: {data}\n\n")
        }
    };
    event.into()
}

/// Panics unless a stream gives the same events cut into pieces of `step` bytes as it does whole.
#[cfg(any(test, fuzzing))]
pub(crate) fn check_any_split(stream: &[u8], steps: &[u8]) {
    let mut expected = Vec::new();
    let mut event = Vec::new();
    for line in stream.split_inclusive(|&byte| byte == b'\n') {
        event.extend_from_slice(line);
        if matches!(line, b"\n" | b"\r\n") {
            expected.push(std::mem::take(&mut event));
        }
    }

    let (mut framer, mut seen, mut passed) = (Framer::default(), Vec::new(), Vec::new());
    let mut steps = steps.iter().cycle().map(|&step| usize::from(step) + 1);
    let mut rest = Bytes::copy_from_slice(stream);
    while !rest.is_empty() {
        let chunk = rest.split_to(steps.next().unwrap_or(usize::MAX).min(rest.len()));
        let see = |event: &[u8]| {
            let _never_panics = (classify(event), is_role_chunk(event), blames_request(event));
            seen.push(event.to_vec());
        };
        passed.extend(framer.push(chunk, see).expect("the input is short"));
        assert_eq!(passed.len(), seen.iter().map(Vec::len).sum::<usize>());
    }
    assert_eq!(seen, expected);
    assert_eq!(passed, expected.concat());
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(1024))]

        #[test]
        fn boundaries_do_not_depend_on_how_the_stream_is_split(
            stream in "(data: x|event: error|\n|\n|\r\n|\r|:){0,40}",
            steps in prop::collection::vec(0..12u8, 0..6),
        ) {
            check_any_split(stream.as_bytes(), &steps);
        }
    }

    #[test]
    fn events_are_told_apart_by_their_fields_and_not_by_their_text() {
        for (event, kind) in [
            (
                "data: {\"choices\":[{\"text\":\"data: [DONE] {\\\"error\\\"\"}]}\n\n",
                Kind::Output,
            ),
            ("data: {\"error\": {\"code\": 500}}\n\n", Kind::Error),
            ("data:[DONE]\r\n\r\n", Kind::End),
            (": keep-alive\n\n", Kind::Filler),
            ("event: message_start\ndata: {}\n\n", Kind::Opening),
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

    #[test]
    fn an_endless_event_is_refused() {
        let mut framer = Framer::default();
        let megabyte = Bytes::from(vec![b'x'; 1 << 20]);
        let refused_at = (1..).find(|_| framer.push(megabyte.clone(), |_| {}).is_err());
        assert_eq!(refused_at, Some(17));
    }
}
