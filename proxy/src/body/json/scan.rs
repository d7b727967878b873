//! Steps over JSON, and checks its grammar.
//!
//! The inside of strings is left for the worker to check, which makes a long prompt cheap to scan.
//! Like Python's parser, the scanner accepts `NaN`, `Infinity` and `-Infinity` as numbers.

use std::ops::Range;

use super::{Contents, skip, unquote};

/// A body of this size is scanned on a helper thread, as that takes a quarter of a millisecond.
pub(crate) const HUGE: usize = 2 << 20;
/// The most that one fast path reads. A helper offers its core to the shard this often.
pub(crate) const WINDOW: usize = 512 << 10;
pub(crate) const MAX_DEPTH: usize = 128;
/// When the fast path stops in a list of numbers, this many bytes are read before it is tried
/// again.
const SLOW_PATH_BYTES: usize = 128;
/// Bounds the member list of a body that repeats one key without end.
pub(super) const MAX_KNOWN_MEMBERS: usize = 256;
/// No nested key or tool type that the scanner looks for is longer, even if it is written in escapes.
pub(crate) const MAX_WORD: usize = 256;
pub(crate) const END_OF_BODY: &str = "the end of the body";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum ScanError {
    #[error("the body is not a JSON object in UTF-8")]
    NotAnObject,
    #[error("the body is not valid JSON: expected {expected} at byte {at}")]
    Syntax { expected: &'static str, at: usize },
    #[error("the body's JSON is nested more than {MAX_DEPTH} deep")]
    TooDeep,
    #[error("the body repeats its members more than {MAX_KNOWN_MEMBERS} times")]
    TooManyRepeats,
}

pub(crate) type Result<T> = std::result::Result<T, ScanError>;

/// Where a member of any name lies. The name has no quotes, and its escapes are not decoded.
pub(crate) struct RawMember {
    pub name: Range<usize>,
    pub value: Range<usize>,
}

impl RawMember {
    fn new(quoted: Range<usize>, value: Range<usize>) -> Self {
        let name = quoted.start + 1..quoted.end - 1;
        Self { name, value }
    }
}

/// Checks the grammar of an object, and shows each of its own members to `see`.
pub(crate) fn each_member(bytes: &[u8], mut see: impl FnMut(RawMember)) -> Result<()> {
    Scanner::new(bytes).whole_object(|scanner| {
        scanner.each_member(1, |quoted, value| see(RawMember::new(quoted, value)))
    })
}

/// Checks the grammar of an object, and returns where its last member with this quoted name has its value.
/// If that is an object, `members` gets up to `limit` of its members, with their places within it.
pub(crate) fn inner_members(
    bytes: &[u8],
    name: &[u8],
    members: &mut Vec<RawMember>,
    limit: usize,
) -> Result<Option<Range<usize>>> {
    Scanner::new(bytes).whole_object(|scanner| {
        let (mut more, mut found) = (scanner.enter(1, b'}')?, None);
        while more {
            let is_it = bytes[scanner.key()?] == *name;
            let (first, start) = (scanner.peek_token(), scanner.at);
            if is_it && first == Some(b'{') {
                members.clear();
                let within = |span: Range<usize>| span.start - start..span.end - start;
                scanner.each_member(2, |quoted, value| {
                    if members.len() < limit {
                        members.push(RawMember::new(within(quoted), within(value)));
                    }
                })?;
            } else {
                scanner.value(1)?;
            }
            found = is_it.then_some(start..scanner.at).or(found);
            more = scanner.has_more(b'}')?;
        }
        Ok(found)
    })
}

/// Where the elements lie of the list that begins at `start`, unless it has more than `limit`.
pub(crate) fn elements(bytes: &[u8], start: usize, limit: usize) -> Option<Vec<Range<usize>>> {
    let (mut scanner, mut found) = (Scanner::new(bytes).yielding(), Vec::new());
    scanner.at = start;
    let mut more = scanner.enter(1, b']').ok()?;
    while more && found.len() < limit {
        found.push(scanner.span_of_value(1).ok()?);
        more = scanner.has_more(b']').ok()?;
    }
    (!more).then_some(found)
}

pub(crate) struct Scanner<'a> {
    pub bytes: &'a [u8],
    pub at: usize,
    pub contents: Contents,
    pub(super) known_members: usize,
    /// Where the thread next gives up its core.
    yield_at: usize,
}

impl<'a> Scanner<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self {
            bytes,
            at: 0,
            contents: Contents::default(),
            known_members: 0,
            yield_at: usize::MAX,
        }
    }

    /// For a client's body, which is read on a helper thread if it is huge.
    pub(super) fn yielding(mut self) -> Self {
        if self.bytes.len() >= HUGE {
            self.yield_at = 0;
        }
        self
    }

    /// Has `read` step over the object, which must be all that there is.
    pub(super) fn whole_object<T>(
        mut self,
        read: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        if self.peek_token() != Some(b'{') {
            return Err(ScanError::NotAnObject);
        }
        let found = read(&mut self)?;
        match self.peek_token() {
            None => Ok(found),
            Some(_) => Err(self.expected(END_OF_BODY)),
        }
    }

    fn expected(&self, expected: &'static str) -> ScanError {
        let at = self.at;
        ScanError::Syntax { expected, at }
    }

    /// Once a helper has the core, the scheduler may leave it there for a whole tick of up to 10 ms,
    /// however low its priority is.
    #[inline]
    pub fn yield_if_due(&mut self, at: usize) {
        if at >= self.yield_at {
            self.yield_at = at + WINDOW;
            std::thread::yield_now();
        }
    }

    #[inline]
    fn window(&mut self, from: usize) -> &'a [u8] {
        self.yield_if_due(from);
        &self.bytes[from..self.bytes.len().min(from + WINDOW)]
    }

    fn peek(&self) -> Option<u8> {
        self.bytes.get(self.at).copied()
    }

    /// Skips white space and shows the byte after it.
    pub fn peek_token(&mut self) -> Option<u8> {
        while let Some(b' ' | b'\t' | b'\n' | b'\r') = self.peek() {
            self.at += 1;
        }
        self.peek()
    }

    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    /// Steps into an object or array, and says whether it has any content.
    pub fn enter(&mut self, depth: usize, close: u8) -> Result<bool> {
        if depth > MAX_DEPTH {
            return Err(ScanError::TooDeep);
        }
        self.at += 1;
        let inside = self.at;
        self.peek_token();
        if self.eat(close) {
            return Ok(false);
        }
        self.at = inside;
        Ok(true)
    }

    /// Steps over a comma or the closing bracket, and says whether more follows.
    pub fn has_more(&mut self, close: u8) -> Result<bool> {
        let more = match self.peek_token() {
            Some(b',') => true,
            Some(byte) if byte == close => false,
            _ => return Err(self.expected("a comma or a closing bracket")),
        };
        self.at += 1;
        Ok(more)
    }

    /// Steps over an object, and shows `see` where each member's key and value lie.
    fn each_member(
        &mut self,
        depth: usize,
        mut see: impl FnMut(Range<usize>, Range<usize>),
    ) -> Result<()> {
        let mut more = self.enter(depth, b'}')?;
        while more {
            let key = self.key()?;
            see(key, self.span_of_value(depth)?);
            more = self.has_more(b'}')?;
        }
        Ok(())
    }

    /// Steps over an object, and returns where the value of its last member with this name lies.
    pub fn find_member(&mut self, depth: usize, name: &str) -> Result<Option<Range<usize>>> {
        let (bytes, mut found) = (self.bytes, None);
        self.each_member(depth, |key, value| {
            if unquote(&bytes[key], MAX_WORD).is_some_and(|key| *key == *name.as_bytes()) {
                found = Some(value);
            }
        })?;
        Ok(found)
    }

    /// Steps over a key and its colon, and returns where the key lies, with its quotes.
    pub fn key(&mut self) -> Result<Range<usize>> {
        if self.peek_token() != Some(b'"') {
            return Err(self.expected("a member's name in quotes"));
        }
        let start = self.at;
        self.string()?;
        let quoted = start..self.at;
        self.peek_token();
        if self.eat(b':') {
            Ok(quoted)
        } else {
            Err(self.expected("a colon"))
        }
    }

    fn array(&mut self, depth: usize) -> Result<()> {
        let more = self.enter(depth, b']')?;
        self.elements(depth, more)
    }

    /// Steps over the rest of an array, if there is `more` of it.
    pub fn elements(&mut self, depth: usize, mut more: bool) -> Result<()> {
        let mut skip_from = 0;
        while more {
            if let Some(b'0'..=b'9') = self.peek_token()
                && self.at >= skip_from
            {
                self.at += skip::token_ids(self.window(self.at));
                skip_from = self.at + SLOW_PATH_BYTES;
            }
            self.value(depth)?;
            more = self.has_more(b']')?;
        }
        Ok(())
    }

    pub fn value(&mut self, depth: usize) -> Result<()> {
        self.yield_if_due(self.at);
        match self.peek_token() {
            Some(b'"') => self.string(),
            Some(b'{') => self.each_member(depth + 1, |_, _| ()),
            Some(b'[') => self.array(depth + 1),
            Some(b'0'..=b'9') => self.number(),
            _ => {
                let rest = &self.bytes[self.at..];
                let words = ["true", "false", "null", "NaN", "Infinity", "-Infinity"];
                match words.iter().find(|word| rest.starts_with(word.as_bytes())) {
                    Some(word) => self.at += word.len(),
                    None if self.eat(b'-') => self.number()?,
                    None => return Err(self.expected("a value")),
                }
                Ok(())
            }
        }
    }

    /// Steps over a value, and returns where it lies.
    pub fn span_of_value(&mut self, depth: usize) -> Result<Range<usize>> {
        self.peek_token();
        let start = self.at;
        self.value(depth)?;
        Ok(start..self.at)
    }

    fn string(&mut self) -> Result<()> {
        let start = self.at + 1;
        let mut from = start;
        while from < self.bytes.len() {
            let Some(quote) = skip::next_quote(self.window(from)).map(|at| from + at) else {
                from += WINDOW;
                continue;
            };
            let before = || self.bytes[start..quote].iter().rev();
            if self.bytes[quote - 1] != b'\\'
                || before().take_while(|&&byte| byte == b'\\').count() % 2 == 0
            {
                self.at = quote + 1;
                return Ok(());
            }
            // Text with one escaped quote tends to have many.
            from = quote + 1 + skip::text(self.window(quote - 1));
        }
        self.at = self.bytes.len();
        Err(self.expected("a closing quote"))
    }

    #[inline]
    fn number(&mut self) -> Result<()> {
        if !self.eat(b'0') {
            self.digits()?;
        }
        if self.eat(b'.') {
            self.digits()?;
        }
        if self.eat(b'e') || self.eat(b'E') {
            let _signed = self.eat(b'+') || self.eat(b'-');
            self.digits()?;
        }
        Ok(())
    }

    #[inline]
    fn digits(&mut self) -> Result<()> {
        let rest = self.bytes[self.at..].iter();
        match rest.take_while(|byte| byte.is_ascii_digit()).count() {
            0 => Err(self.expected("a digit")),
            count => {
                self.at += count;
                Ok(())
            }
        }
    }
}
