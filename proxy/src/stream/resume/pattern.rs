//! Reads a chunk by comparing it with an earlier one, which costs a fraction of parsing it.
//!
//! Nearly all chunks of a stream differ only in one text and one id. Any other is left to the parser.

use std::{borrow::Cow, ops::Range};

use memchr::memmem;
use serde::Deserialize;

use crate::stream::chunk::{Chunk, Field};

/// Bounds what a stream keeps. A chunk from vLLM has about 250 bytes.
const MAX_CHUNK: usize = 1 << 10;

/// The bytes of a chunk before its text, from there to its list of ids, and after that.
pub(super) struct Pattern {
    parts: [Box<[u8]>; 3],
    field: Field,
}

pub(super) struct Token<'a> {
    pub field: Field,
    /// It is never empty.
    pub text: Cow<'a, str>,
    pub id: u32,
    /// Where the chunk has its list of ids.
    pub list: Range<usize>,
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl Pattern {
    /// `None` unless the chunk has one text, and nothing else that a transcript would note or change.
    pub fn of(event: &[u8], chunk: &Chunk<'_>) -> Option<Self> {
        let [choice] = &chunk.choices[..] else {
            return None;
        };
        let is_more = choice.is_last() || choice.calls_tool() || choice.has_logprobs();
        let has_counts = chunk.usage.is_some() || chunk.prompt_ids().is_some();
        let mut texts = choice.texts();
        let ((field, text), None) = (texts.next()?, texts.next()) else {
            return None;
        };
        if is_more || has_counts || event.len() > MAX_CHUNK {
            return None;
        }

        let names: &[&str] = match field {
            Field::Content => &[r#""content":"#, r#""text":"#],
            Field::Reasoning => &[r#""reasoning":"#, r#""reasoning_content":"#],
        };
        let text_after = |name: &&str| {
            let start = memmem::find(event, name.as_bytes())? + name.len();
            let (found, rest) = split_text(&event[start..])?;
            (found == text).then_some(start..event.len() - rest.len())
        };
        let text = names.iter().find_map(text_after)?;
        let list = choice.token_ids?.get();
        let list_start = list.as_ptr().addr() - event.as_ptr().addr();
        let parts = [
            &event[..text.start],
            event.get(text.end..list_start)?,
            &event[list_start + list.len()..],
        ];
        Some(Self {
            parts: parts.map(Box::from),
            field,
        })
    }

    pub fn read<'a>(&self, event: &'a [u8]) -> Option<Token<'a>> {
        let [before, between, after] = &self.parts;
        let (text, rest) = split_text(event.strip_prefix(&**before)?)?;
        let list = rest.strip_prefix(&**between)?.strip_suffix(&**after)?;
        let digits = list.strip_prefix(b"[")?.strip_suffix(b"]")?;
        let end = event.len() - after.len();
        Some(Token {
            field: self.field,
            text: Some(text).filter(|text| !text.is_empty())?,
            id: serde_json::from_slice(digits).ok()?,
            list: end - list.len()..end,
        })
    }
}

/// The string that the JSON begins with, and the rest.
fn split_text(json: &[u8]) -> Option<(Cow<'_, str>, &[u8])> {
    let mut values = serde_json::Deserializer::from_slice(json).into_iter();
    let Text(text) = values.next()?.ok()?;
    Some((text, &json[values.byte_offset()..]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stream::event::parse_data;

    fn event(delta: &str, end: &str, ids: &str) -> String {
        let choice = format!(r#"{{"delta":{{{delta}}},"finish_reason":{end},"token_ids":{ids}}}"#);
        format!("data: {{\"model\":\"content\",\"choices\":[{choice}]}}\n\n")
    }

    fn pattern(event: &str) -> Option<Pattern> {
        Pattern::of(event.as_bytes(), &parse_data(event.as_bytes()).unwrap())
    }

    #[test]
    fn only_a_chunk_with_another_text_and_id_is_read() {
        let pattern = pattern(&event(r#""content":"content""#, "null", "[1,2]")).unwrap();
        let next = event(r#""content":"\"é\u4e2d""#, "null", "[70]");
        let token = pattern.read(next.as_bytes()).unwrap();
        assert_eq!(
            (&*token.text, token.id, &next[token.list]),
            ("\"é中", 70, "[70]")
        );

        for other in [
            event(r#""content":"""#, "null", "[3]"),
            event(r#""content":null"#, "null", "[3]"),
            event(r#""reasoning":"a""#, "null", "[3]"),
            event(r#""content":"a","tool_calls":[{}]"#, "null", "[3]"),
            event(r#""content":"a""#, r#""stop""#, "[3]"),
            event(r#""content":"a""#, "null", "[3,4]"),
            event(r#""content":"a""#, "null", "[]"),
            event(r#""content":"a""#, "null", "null"),
        ] {
            assert!(pattern.read(other.as_bytes()).is_none(), "{other}");
        }
    }

    #[test]
    fn a_chunk_that_says_more_than_one_text_is_no_pattern() {
        for (delta, end) in [
            (r#""content":"a""#, r#""stop""#),
            (r#""reasoning":"a","content":"b""#, "null"),
            (r#""content":"a","tool_calls":[{}]"#, "null"),
        ] {
            assert!(pattern(&event(delta, end, "[1]")).is_none(), "{delta}");
        }
    }
}
