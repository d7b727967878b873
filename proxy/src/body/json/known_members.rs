//! Finds the members of a body that have a [`Key`], in the one pass that checks its grammar.

use super::{
    Contents, Key, MAX_WORD, Object, Result, Scanner, Summary, member::Member,
    scan::MAX_KNOWN_MEMBERS, unquote,
};
use crate::body::ScanError;

pub(crate) fn find(bytes: &[u8]) -> Result<(Object, Contents)> {
    Scanner::new(bytes).yielding().whole_object(|scanner| {
        let root = scanner.object(1)?;
        Ok((root, std::mem::take(&mut scanner.contents)))
    })
}

/// Whether a tool's `type` is certainly not one of those that vLLM runs itself.
fn is_client_tool(tool_type: &[u8]) -> bool {
    unquote(tool_type, MAX_WORD).is_some_and(|name| {
        !matches!(
            &*name,
            b"mcp" | b"web_search_preview" | b"code_interpreter" | b"container"
        )
    })
}

impl Scanner<'_> {
    fn object(&mut self, depth: usize) -> Result<Object> {
        let start = self.at;
        let mut members = Vec::new();
        let mut more = self.enter(depth, b'}')?;
        let is_empty = !more;
        while more {
            let member_start = self.at;
            let quoted = &self.bytes[self.key()?];
            let key = Key::parse(quoted);
            let first_byte = self.peek_token();
            let value_start = self.at;
            let (mut inner, mut summary) = (None, None);
            match (key, first_byte) {
                (Some(key), Some(b'{')) if key.reaches_engine() => {
                    inner = Some(self.object(depth + 1)?)
                }
                (Some(Key::SessionParams), Some(b'{')) => {
                    let id = self.find_member(depth + 1, "session_id")?;
                    summary = id.map(Summary::InnerValue);
                }
                (Some(Key::ResponseFormat | Key::Thinking | Key::ToolChoice), Some(b'{')) => {
                    summary = self
                        .find_member(depth + 1, "type")?
                        .map(Summary::InnerValue);
                }
                (Some(Key::Tools), Some(b'[')) => summary = self.tools(depth + 1)?,
                (Some(Key::Prompt | Key::PromptEmbeds | Key::Text | Key::InputIds), Some(b'[')) => {
                    summary = self.prompts(depth + 1)?
                }
                // Routes other than the five APIs have their parts under many names.
                (None | Some(Key::Messages | Key::Input | Key::System), _) if depth == 1 => {
                    self.content(depth)?;
                }
                _ => self.value(depth)?,
            }
            let value = value_start..self.at;
            more = self.has_more(b'}')?;
            if let Some(key) = key {
                self.known_members += 1;
                if self.known_members > MAX_KNOWN_MEMBERS {
                    return Err(ScanError::TooManyRepeats);
                }
                let span = member_start..self.at - 1;
                members.push(Member {
                    key,
                    span,
                    value,
                    inner,
                    summary,
                });
            }
        }
        let span = start..self.at;
        Ok(Object {
            span,
            members,
            is_empty,
        })
    }

    /// Steps over a list of tools.
    fn tools(&mut self, depth: usize) -> Result<Option<Summary>> {
        let (mut more, mut only_client_tools) = (self.enter(depth, b']')?, true);
        while more {
            only_client_tools &= match self.peek_token() {
                Some(b'{') => self
                    .find_member(depth + 1, "type")?
                    .is_none_or(|value| is_client_tool(&self.bytes[value])),
                _ => self.value(depth).map(|()| false)?,
            };
            more = self.has_more(b']')?;
        }
        Ok(only_client_tools.then_some(Summary::OnlyClientTools))
    }

    /// Steps over a list of prompts or of token ids.
    fn prompts(&mut self, depth: usize) -> Result<Option<Summary>> {
        let mut more = self.enter(depth, b']')?;
        let mut has_several = false;
        if more && matches!(self.peek_token(), Some(b'"' | b'[')) {
            self.value(depth)?;
            more = self.has_more(b']')?;
            has_several = more;
        }
        self.elements(depth, more)?;
        Ok(has_several.then_some(Summary::SeveralPrompts))
    }
}
