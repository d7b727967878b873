//! Takes the framing out of a response's body, in place. It keeps no bytes between reads, so a
//! quiet stream needs no buffer.

use std::ops::Range;

use bytes::{Buf, BytesMut};

/// The most framing between two pieces of data. Only extensions and trailers, which are skipped,
/// can make it long.
pub(super) const MAX_FRAMING: usize = 16 << 10;
pub(super) const MAX_TRAILERS: u8 = 100;

pub(crate) struct BodyDecoder {
    state: State,
    framing_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BodyProgress {
    Unfinished,
    Ended,
    /// The body has ended, but the connection cannot be used again.
    EndedLast,
    BadChunk,
}

impl BodyProgress {
    pub fn is_whole(self) -> bool {
        matches!(self, Self::Ended | Self::EndedLast)
    }
}

/// What comes next. A `u64` is the size of the body or the chunk, or what is left of it. A `u8` is
/// the number of trailers so far.
#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Sized(u64),
    UntilClose,
    FirstDigit,
    Digit(u64),
    Space(u64),
    Extension(u64),
    SizeLf(u64),
    Chunk(u64),
    ChunkCr,
    ChunkLf,
    TrailerOrEnd(u8),
    Trailer(u8),
    TrailerLf(u8),
    LastLf,
    Nothing(BodyProgress),
}

impl BodyDecoder {
    pub const CHUNKED: Self = Self::expecting(State::FirstDigit);
    pub const UNTIL_CLOSE: Self = Self::expecting(State::UntilClose);

    pub fn with_length(length: u64) -> Self {
        Self::expecting(State::Sized(length).after_data(0))
    }

    const fn expecting(state: State) -> Self {
        Self {
            state,
            framing_bytes: 0,
        }
    }

    pub fn status(&self) -> BodyProgress {
        match self.state {
            State::Nothing(status) => status,
            _ => BodyProgress::Unfinished,
        }
    }

    /// How much is left of a body that has a length, and so no framing.
    pub fn bytes_left(&self) -> Option<usize> {
        match self.state {
            State::Sized(left) => left.try_into().ok(),
            _ => None,
        }
    }

    /// Tells the decoder of some of [those](Self::bytes_left), which were read elsewhere.
    pub fn skip(&mut self, length: usize) {
        self.state = self.state.after_data(length as u64);
    }

    /// Tells the decoder that the worker has closed the connection.
    pub fn close(&mut self) {
        if self.state == State::UntilClose {
            self.state = State::Nothing(BodyProgress::EndedLast);
        }
    }

    /// Leaves only the body's own bytes in `input`. Those before a bad chunk are kept.
    pub fn decode(&mut self, input: &mut BytesMut) {
        if self.state == State::FirstDigit
            && let Some(data) = only_chunk(input)
        {
            input.truncate(data.end);
            self.framing_bytes = 2;
            return input.advance(data.start);
        }
        let (mut read, mut data) = (0, 0..0);
        while let Some(&byte) = input.get(read) {
            let available = input.len() - read;
            let length = match self.state {
                State::UntilClose => available,
                State::Sized(left) | State::Chunk(left) => left.min(available as u64) as usize,
                State::Nothing(BodyProgress::BadChunk) => break,
                State::Nothing(_) => {
                    self.state = State::Nothing(BodyProgress::EndedLast);
                    break;
                }
                state => {
                    self.framing_bytes += 1;
                    self.state = (state.after_framing(byte))
                        .filter(|_| self.framing_bytes <= MAX_FRAMING)
                        .unwrap_or(State::Nothing(BodyProgress::BadChunk));
                    read += 1;
                    continue;
                }
            };
            if data.is_empty() {
                data = read..read;
            } else {
                input.copy_within(read..read + length, data.end);
            }
            data.end += length;
            read += length;
            self.framing_bytes = 0;
            self.state = self.state.after_data(length as u64);
        }
        input.truncate(data.end);
        input.advance(data.start);
    }
}

/// Where the data lie if this is one whole, short chunk, as nearly every token is.
fn only_chunk(input: &[u8]) -> Option<Range<usize>> {
    let (mut size, mut digits) = (0, 0);
    while digits < 4
        && let Some(digit) = char::from(*input.get(digits)?).to_digit(16)
    {
        (size, digits) = (size * 16 + digit as usize, digits + 1);
    }
    match &input[digits..] {
        [b'\r', b'\n', data @ .., b'\r', b'\n'] if size > 0 && data.len() == size => {
            Some(digits + 2..digits + 2 + size)
        }
        _ => None,
    }
}

impl State {
    fn after_data(self, length: u64) -> Self {
        match self {
            Self::Sized(left) if left == length => Self::Nothing(BodyProgress::Ended),
            Self::Sized(left) => Self::Sized(left - length),
            Self::Chunk(left) if left == length => Self::ChunkCr,
            Self::Chunk(left) => Self::Chunk(left - length),
            other => other,
        }
    }

    /// The grammar of RFC 9112, section 7.1. Returns `None` if the byte breaks it.
    fn after_framing(self, byte: u8) -> Option<Self> {
        use State::*;
        let digit = || char::from(byte).to_digit(16).map(u64::from);
        Some(match (self, byte) {
            (FirstDigit, _) => Digit(digit()?),
            (Digit(size) | Space(size) | Extension(size), b'\r') => SizeLf(size),
            (Digit(size) | Space(size), b' ' | b'\t') => Space(size),
            (Digit(size) | Space(size), b';') => Extension(size),
            (Digit(size), _) => Digit(size.checked_mul(16)? + digit()?),
            (SizeLf(0), b'\n') => TrailerOrEnd(0),
            (SizeLf(size), b'\n') => Chunk(size),
            (ChunkCr, b'\r') => ChunkLf,
            (ChunkLf, b'\n') => FirstDigit,
            (TrailerOrEnd(_), b'\r') => LastLf,
            (Trailer(count), b'\r') => TrailerLf(count),
            (TrailerLf(count @ ..MAX_TRAILERS), b'\n') => TrailerOrEnd(count + 1),
            (LastLf, b'\n') => Nothing(BodyProgress::Ended),
            (_, b'\n') => return None,
            (Extension(_), _) => self,
            (TrailerOrEnd(count) | Trailer(count), _) => Trailer(count),
            _ => return None,
        })
    }
}
