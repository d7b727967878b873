//! Steps over the messages and content parts of a body, and notes what matters inside them: media,
//! and text that vLLM leaves out of the prompt.
//!
//! Only the members that hold parts are entered. A tool's input may have the same names, and is text.

use std::ops::Range;

use super::json::{Gap, MAX_WORD, Result, Scanner, unquote};

pub(super) const MAX_MEDIA_IDS: usize = 4096;
/// Later gaps are hashed with the prompt, which at worst costs a cache hit.
const MAX_GAPS: usize = 64;
/// A coding agent begins its system text with this, and with a new number each time.
const BILLING_HEADER: &[u8] = b"\"x-anthropic-billing-header";

/// What the members of one message or part have shown.
#[derive(Default)]
struct Part {
    is_media: bool,
    has_remote_url: bool,
    is_billing_header: bool,
    uuid: Option<Range<usize>>,
}

impl Scanner<'_> {
    /// Steps over a value that may hold parts. Returns whether it is a billing header.
    pub(super) fn content(&mut self, depth: usize) -> Result<bool> {
        self.yield_if_due(self.at);
        match self.peek_token() {
            Some(b'[') => self.parts(depth + 1).map(|()| false),
            Some(b'{') => self.part(depth + 1),
            _ => Ok(self.bytes[self.span_of_value(depth)?].starts_with(BILLING_HEADER)),
        }
    }

    fn parts(&mut self, depth: usize) -> Result<()> {
        let mut more = self.enter(depth, b']')?;
        if more && matches!(self.peek_token(), Some(b'0'..=b'9')) {
            return self.elements(depth, more);
        }
        while more {
            self.peek_token();
            let (start, earlier_gaps) = (self.at, self.contents.gaps.len());
            let is_billing_header = self.content(depth)?;
            let end = self.at;
            more = self.has_more(b']')?;
            if is_billing_header {
                self.contents.gaps.truncate(earlier_gaps);
                self.note_gap_to_next(start..end, more, true);
            }
        }
        Ok(())
    }

    fn part(&mut self, depth: usize) -> Result<bool> {
        let (mut part, mut previous_end) = (Part::default(), None);
        let mut more = self.enter(depth, b'}')?;
        while more {
            let quoted = self.key()?;
            let name = unquote(&self.bytes[quoted.clone()], MAX_WORD).unwrap_or_default();
            self.part_member(&name, depth, &mut part)?;
            let end = self.at;
            more = self.has_more(b'}')?;
            // Agents move this mark to their latest message in every turn.
            match previous_end.replace(end) {
                _ if *name != *b"cache_control" => {}
                Some(start) => self.note_gap(start..end, false),
                None => self.note_gap_to_next(quoted.start..end, more, false),
            }
        }
        if part.is_media {
            self.contents.has_media = true;
            self.contents.has_remote_media |= part.has_remote_url;
            part.uuid.into_iter().for_each(|id| self.note_media_id(id));
        }
        Ok(part.is_billing_header)
    }

    fn part_member(&mut self, name: &[u8], depth: usize, part: &mut Part) -> Result<()> {
        match name {
            b"content" | b"output" | b"text" => part.is_billing_header |= self.content(depth)?,
            b"type" => part.is_media |= is_media_type(&self.bytes[self.span_of_value(depth)?]),
            b"uuid" => {
                let id = self.span_of_value(depth)?;
                part.uuid = (self.bytes[id.clone()] != *b"null").then_some(id);
            }
            b"image_url" | b"audio_url" | b"video_url" => {
                part.is_media = true;
                part.has_remote_url |= self.is_remote_url(depth)?;
            }
            b"url" | b"source" => part.has_remote_url |= self.is_remote_url(depth)?,
            b"input_audio" | b"image_embeds" | b"audio_embeds" | b"video_embeds"
            | b"prompt_embeds" | b"image_pil" => {
                part.is_media = true;
                self.value(depth)?;
            }
            b"mm_hashes" => self.media_hashes(depth)?,
            _ => self.value(depth)?,
        }
        Ok(())
    }

    /// Steps over a URL, or over an object that has one.
    fn is_remote_url(&mut self, depth: usize) -> Result<bool> {
        let url = match self.peek_token() {
            Some(b'{') => self.find_member(depth + 1, "url")?,
            _ => Some(self.span_of_value(depth)?),
        };
        let url = url.map_or(&[][..], |url| &self.bytes[url]);
        Ok(url.starts_with(b"\"") && !url.starts_with(b"\"data:"))
    }

    /// Token generate names its media in one list for each modality.
    fn media_hashes(&mut self, depth: usize) -> Result<()> {
        let close = match self.peek_token() {
            Some(b'{') => b'}',
            Some(b'[') => b']',
            Some(b'"') => return self.span_of_value(depth).map(|id| self.note_media_id(id)),
            _ => return self.value(depth),
        };
        let mut more = self.enter(depth + 1, close)?;
        while more {
            if close == b'}' {
                self.key()?;
            }
            self.media_hashes(depth + 1)?;
            more = self.has_more(close)?;
        }
        Ok(())
    }

    fn note_media_id(&mut self, id: Range<usize>) {
        if self.contents.media_ids.len() <= MAX_MEDIA_IDS {
            self.contents.media_ids.push(id);
        }
    }

    /// If `more` follows, the gap takes in the comma and the space before it.
    fn note_gap_to_next(&mut self, mut span: Range<usize>, more: bool, is_billing_header: bool) {
        if more {
            self.peek_token();
            span.end = self.at;
        }
        self.note_gap(span, is_billing_header);
    }

    fn note_gap(&mut self, span: Range<usize>, is_billing_header: bool) {
        if self.contents.gaps.len() < MAX_GAPS {
            self.contents.gaps.push(Gap {
                span,
                is_billing_header,
            });
        }
    }
}

fn is_media_type(value: &[u8]) -> bool {
    let name = unquote(value, MAX_WORD).unwrap_or_default();
    let mut words = name.split(|&byte| byte == b'_');
    words.any(|word| matches!(word, b"image" | b"audio" | b"video"))
}
