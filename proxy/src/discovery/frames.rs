//! Checks the frames of a ZMTP stream before the zeromq crate sees them.
//!
//! That crate reserves as much memory as a frame announces, and aborts the process if it cannot.

/// A heartbeat is about 130 bytes.
const MAX_MESSAGE: u64 = 4096;
const MAX_FRAMES: u8 = 4;
const GREETING: usize = 64;

const MORE: u8 = 0x01;
const LONG: u8 = 0x02;
const COMMAND: u8 = 0x04;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub(crate) enum Violation {
    #[error("it does not speak ZMQ")]
    NotZmtp,
    #[error("it announced a message of more than {MAX_MESSAGE} bytes or {MAX_FRAMES} frames")]
    TooLarge,
}

#[derive(Clone, Copy)]
enum Expecting {
    Greeting { seen: usize },
    Flags,
    Length { bytes_left: u8, so_far: u64 },
    Body { bytes_left: u64 },
}

pub(super) struct FrameChecker {
    expecting: Expecting,
    flags: u8,
    message_bytes: u64,
    message_frames: u8,
}

impl FrameChecker {
    pub fn new() -> Self {
        Self {
            expecting: Expecting::Greeting { seen: 0 },
            flags: 0,
            message_bytes: 0,
            message_frames: 0,
        }
    }

    /// The bytes may be passed on only if this succeeds.
    pub fn check(&mut self, bytes: &[u8]) -> Result<(), Violation> {
        for &byte in bytes {
            self.expecting = self.after(byte)?;
        }
        Ok(())
    }

    fn after(&mut self, byte: u8) -> Result<Expecting, Violation> {
        Ok(match self.expecting {
            Expecting::Greeting { seen: 0 } if byte != 0xff => return Err(Violation::NotZmtp),
            Expecting::Greeting { seen: 9 } if byte != 0x7f => return Err(Violation::NotZmtp),
            Expecting::Greeting { seen } if seen + 1 < GREETING => {
                Expecting::Greeting { seen: seen + 1 }
            }
            Expecting::Greeting { .. } => Expecting::Flags,
            Expecting::Flags => {
                // A command within a message would hide the frames before it from the count.
                let interrupts =
                    byte & COMMAND != 0 && (self.message_frames > 0 || byte & MORE != 0);
                if byte > (MORE | LONG | COMMAND) || interrupts {
                    return Err(Violation::NotZmtp);
                }
                self.flags = byte;
                Expecting::Length {
                    bytes_left: if byte & LONG != 0 { 8 } else { 1 },
                    so_far: 0,
                }
            }
            Expecting::Length { bytes_left, so_far } => {
                match (bytes_left - 1, so_far << 8 | u64::from(byte)) {
                    (0, length) => self.begin_frame(length)?,
                    (bytes_left, so_far) => Expecting::Length { bytes_left, so_far },
                }
            }
            Expecting::Body { bytes_left } => Self::body(bytes_left - 1),
        })
    }

    fn begin_frame(&mut self, length: u64) -> Result<Expecting, Violation> {
        self.message_bytes = self.message_bytes.saturating_add(length);
        self.message_frames += 1;
        if self.message_bytes > MAX_MESSAGE || self.message_frames > MAX_FRAMES {
            return Err(Violation::TooLarge);
        }
        if self.flags & MORE == 0 {
            (self.message_bytes, self.message_frames) = (0, 0);
        }
        Ok(Self::body(length))
    }

    fn body(bytes_left: u64) -> Expecting {
        if bytes_left == 0 {
            Expecting::Flags
        } else {
            Expecting::Body { bytes_left }
        }
    }
}

/// Panics if frames after a greeting are judged differently in pieces than whole, or if a plain
/// reading of what was let through finds a message over the limits.
#[cfg(any(test, fuzzing))]
pub(crate) fn check_any_split(frames: &[u8], steps: &[u8]) {
    let stream = [&sample_greeting()[..], frames].concat();
    let (mut checker, mut passed) = (FrameChecker::new(), 0);
    let steps = if steps.is_empty() { &[0] } else { steps };
    let verdict = crate::pieces::pieces(&stream, steps)
        .try_for_each(|piece| checker.check(piece).map(|()| passed += piece.len()));
    assert_eq!(verdict, FrameChecker::new().check(&stream));

    let mut rest = stream[..passed].get(GREETING..).unwrap_or_default();
    let (mut held_bytes, mut held_frames) = (0, 0);
    while let [flags, after @ ..] = rest
        && let Some((length, after)) = after.split_at_checked(if flags & LONG != 0 { 8 } else { 1 })
    {
        let length = length
            .iter()
            .fold(0, |sum, &byte| sum << 8 | u64::from(byte));
        (held_bytes, held_frames) = (held_bytes + length, held_frames + 1);
        assert!(held_bytes <= MAX_MESSAGE && held_frames <= MAX_FRAMES);
        if flags & (MORE | COMMAND) == 0 || (flags & COMMAND != 0 && held_frames == 1) {
            (held_bytes, held_frames) = (0, 0);
        }
        rest = after.get(length as usize..).unwrap_or_default();
    }
}

#[cfg(any(test, fuzzing))]
fn sample_greeting() -> [u8; GREETING] {
    let mut greeting = [0; GREETING];
    (greeting[0], greeting[9]) = (0xff, 0x7f);
    greeting
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn judge(frames: &[u8]) -> Result<(), Violation> {
        FrameChecker::new().check(&[&sample_greeting()[..], frames].concat())
    }

    #[test]
    fn only_small_well_formed_messages_pass() {
        assert_eq!(judge(&b"\x01\x00\x00\x02hi".repeat(5000)), Ok(()));
        assert_eq!(judge(b"\x02\0\0\0\0\0\0\x10\x00"), Ok(()));
        assert_eq!(judge(b"\x02\0\0\0\0\0\0\x10\x01"), Err(Violation::TooLarge));
        assert_eq!(judge(b"\x06\0\0\x20\0\0\0\0\0"), Err(Violation::TooLarge));
        assert_eq!(judge(&b"\x01\x00".repeat(5)), Err(Violation::TooLarge));
        assert_eq!(judge(b"\x01\x00\x04\x00"), Err(Violation::NotZmtp));
        assert_eq!(
            FrameChecker::new().check(b"GET / HTTP/1.1"),
            Err(Violation::NotZmtp)
        );
    }

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn the_verdict_does_not_depend_on_how_the_stream_is_split(
            frames in prop::collection::vec((0..8u8, prop_oneof![0..40u64, 2000..5000u64]), 0..8),
            steps in prop::collection::vec(any::<u8>(), 0..4),
        ) {
            let mut stream = Vec::new();
            for (flags, length) in frames {
                let length = if flags & LONG != 0 { length } else { length % 256 };
                stream.push(flags);
                stream.extend(&length.to_be_bytes()[if flags & LONG != 0 { 0 } else { 7 }..]);
                stream.resize(stream.len() + length as usize, 2);
            }
            check_any_split(&stream, &steps);
        }
    }
}
