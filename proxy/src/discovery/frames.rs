//! Checks the frames of a ZMTP stream before the zeromq crate sees them.
//!
//! That crate reserves as much memory as a frame announces, and aborts the process if it cannot.

use std::convert::Infallible;

use anyhow::{Result, ensure};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use crate::net::zmtp::{self, COMMAND, FrameTooLong, GREETING_BYTES, MAX_FRAMES, MORE};

/// A heartbeat is about 130 bytes.
const MAX_MESSAGE: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub(crate) enum Violation {
    #[error("it does not speak ZMQ")]
    NotZmtp,
    #[error("it announced a message of more than {MAX_MESSAGE} bytes or {MAX_FRAMES} frames")]
    TooLarge,
}

/// Passes frames on, until either side closes or a frame must not pass.
pub(super) async fn pass_checked(
    from: impl AsyncRead + Unpin,
    to: impl AsyncWrite + Unpin,
) -> Result<(), Violation> {
    let Err(error) = pass(BufReader::with_capacity(512, from), to).await;
    if error.is::<FrameTooLong>() {
        return Err(Violation::TooLarge);
    }
    error.downcast().map_or(Ok(()), Err)
}

async fn pass(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
) -> Result<Infallible> {
    for place in 0..GREETING_BYTES {
        let byte = from.read_u8().await?;
        let is_signature = (place != 0 || byte == 0xff) && (place != 9 || byte == 0x7f);
        ensure!(is_signature, Violation::NotZmtp);
        to.write_u8(byte).await?;
    }
    let (mut room, mut frames) = (MAX_MESSAGE, 0);
    loop {
        let (flags, frame) = zmtp::read_frame(&mut from, room).await?;
        // A command within a message would hide the frames before it from the count.
        ensure!(
            matches!((flags, frames), (0 | MORE, _) | (COMMAND, 0)),
            Violation::NotZmtp
        );
        ensure!(frames < MAX_FRAMES, Violation::TooLarge);
        (room, frames) = if flags == MORE {
            (room - frame.len() as u64, frames + 1)
        } else {
            (MAX_MESSAGE, 0)
        };
        let mut bytes = Vec::new();
        zmtp::put_frame(&mut bytes, flags, &frame);
        to.write_all(&bytes).await?;
    }
}

/// Judges the frames after a greeting. Panics if a plain reading of what passed finds a message over
/// the limits.
#[cfg(any(test, fuzzing))]
pub(crate) fn check_any_frames(frames: &[u8]) -> Result<(), Violation> {
    let (mut greeting, mut passed) = ([0; GREETING_BYTES], Vec::new());
    (greeting[0], greeting[9]) = (0xff, 0x7f);
    let stream = [&greeting, frames].concat();
    let verdict = futures_util::FutureExt::now_or_never(pass_checked(&stream[..], &mut passed));

    let (mut rest, mut held_bytes, mut held_frames) = (&passed[GREETING_BYTES..], 0, 0);
    while let [flags, after @ ..] = rest {
        let (length, after) = after.split_at(if flags & 2 == 0 { 1 } else { 8 });
        let length = length
            .iter()
            .fold(0, |sum, &byte| sum << 8 | u64::from(byte));
        (held_bytes, held_frames) = (held_bytes + length, held_frames + 1);
        assert!(held_bytes <= MAX_MESSAGE && held_frames <= MAX_FRAMES);
        if flags & (MORE | COMMAND) == 0 || (flags & COMMAND != 0 && held_frames == 1) {
            (held_bytes, held_frames) = (0, 0);
        }
        rest = &after[length as usize..];
    }
    verdict.unwrap()
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::prelude::*;

    use super::{check_any_frames as judge, *};

    #[test]
    fn only_small_well_formed_messages_pass() {
        assert_eq!(judge(&b"\x01\x00\x00\x02hi".repeat(5000)), Ok(()));
        assert_eq!(judge(b"\x02\0\0\0\0\0\0\x10\x00"), Ok(()));
        assert_eq!(judge(b"\x02\0\0\0\0\0\0\x10\x01"), Err(Violation::TooLarge));
        assert_eq!(judge(b"\x06\0\0\x20\0\0\0\0\0"), Err(Violation::TooLarge));
        assert_eq!(judge(&b"\x01\x00".repeat(5)), Err(Violation::TooLarge));
        assert_eq!(judge(b"\x01\x00\x04\x00"), Err(Violation::NotZmtp));
        let http = pass_checked(&b"GET / HTTP/1.1"[..], Vec::new());
        assert_eq!(http.now_or_never(), Some(Err(Violation::NotZmtp)));
    }

    proptest! {
        #![proptest_config(crate::util::testing::seeded(512))]

        #[test]
        fn no_message_over_the_limits_passes(
            frames in prop::collection::vec((0..8u8, prop_oneof![0..40usize, 2000..5000usize]), 0..8),
        ) {
            let mut stream = Vec::new();
            for (flags, length) in frames {
                zmtp::put_frame(&mut stream, flags & (MORE | COMMAND), &vec![2; length]);
            }
            let _ = judge(&stream);
        }
    }
}
