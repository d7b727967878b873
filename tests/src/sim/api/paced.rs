//! Tokens on a fixed schedule. Each says when it was due, so a reader in this process can tell its delay.

use std::{sync::LazyLock, time::Duration};

use bytes::Bytes;
use tokio::time::{Instant, sleep_until};

use crate::sim::{output::Output, reply::Writer};

/// Comes before each token's time, and nowhere else in a stream.
pub const MARK: u8 = b'@';
const DIGITS: usize = 12;

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// A worker that is behind sends all that is due, and so does not hide its lateness.
pub(crate) async fn stream(out: &Writer, output: &Output<'_>, tokens: u64, pace: Duration) {
    let (epoch, mut due) = (*EPOCH, Instant::now());
    let mut left = tokens;
    while left > 0 {
        sleep_until(due).await;
        let count = left.min(1 + (due.elapsed().as_nanos() / pace.as_nanos()) as u64);
        let event = Bytes::from(output.text_event(
            &format!("{}{:0DIGITS$}", MARK as char, (due - epoch).as_micros()),
            left == tokens,
        ));
        for _ in 0..count {
            out.write(event.clone()).await;
        }
        (left, due) = (left - count, due + pace * count as u32);
    }
}

pub fn delay_of_first(bytes: &[u8]) -> Option<Duration> {
    let digits = bytes[memchr::memchr(MARK, bytes)? + 1..].get(..DIGITS)?;
    let due = Duration::from_micros(str::from_utf8(digits).ok()?.parse().ok()?);
    Some(EPOCH.elapsed().saturating_sub(due))
}
