//! Estimates the tokens in an event from its text. A request's `stream_interval` can put any number
//! of them into one event, and a stream that is cut short has no `usage`.

use std::sync::LazyLock;

use memchr::memmem::Finder;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::event;

/// It errs low, so that an event with one ordinary token counts as one.
const BYTES_PER_TOKEN: usize = 5;
const TEXTS: [&str; 7] = [
    "content",
    "text",
    "delta",
    "reasoning",
    "thinking",
    "arguments",
    "partial_json",
];

pub(super) fn in_event(event: &[u8]) -> u64 {
    let data = match event.strip_prefix(b"data:") {
        // A chunk's text is in its list of choices, and the strings before that need no look.
        Some(chunk) => &chunk[memchr::memchr(b'[', chunk).unwrap_or(0)..],
        // Responses repeats all of its text in the events that close it.
        None if event::name(event).is_some_and(|name| name.ends_with(b".done")) => return 0,
        None => event::data(event).unwrap_or_default(),
    };
    static STRING: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(b"\":\""));
    static IDS: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(b"\"token_ids\":["));
    if let Some(start) = IDS.find(data) {
        let ids = data[start..].iter().take_while(|&&byte| byte != b']');
        return ids.filter(|&&byte| byte == b',').count() as u64 + 1;
    }
    let is_text = |&at: &usize| {
        TEXTS
            .iter()
            .any(|name| data[..at].ends_with(name.as_bytes()))
    };
    let length = |at: usize| {
        let mut string = serde_json::Deserializer::from_slice(&data[at + 2..]);
        <&RawValue>::deserialize(&mut string).map_or(0, |text| text.get().len() - 2)
    };
    let bytes: usize = STRING.find_iter(data).filter(is_text).map(length).sum();
    (bytes / BYTES_PER_TOKEN).max(1) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_counts_by_its_text_or_its_ids_and_at_least_once() {
        let long = "word ".repeat(1000);
        for (event, tokens) in [
            (
                r#"data: {"id":"cmpl-0123456789abcdef","choices":[{"text":" word"}]}"#.to_owned(),
                1,
            ),
            (
                r#"data: {"choices":[{"delta":{"content":""}}]}"#.to_owned(),
                1,
            ),
            (
                format!(r#"data: {{"choices":[{{"delta":{{"content":"{long}"}}}}]}}"#),
                1000,
            ),
            (
                r#"data: {"choices":[{"token_ids":[1,2,3],"other":[4,5]}]}"#.to_owned(),
                3,
            ),
            (
                format!("event: response.output_text.done\ndata: {{\"text\":\"{long}\"}}"),
                0,
            ),
        ] {
            assert_eq!(in_event(event.as_bytes()), tokens, "{event:.80}");
        }
    }
}
