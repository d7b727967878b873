//! Receives one rank's messages in order, and has those that were missed replayed.

use std::{convert::Infallible, time::Duration};

use anyhow::{Result, bail};
use metrics::{counter, gauge};
use tokio::time::timeout;

use super::rank::Rank;
use crate::{
    config::{EventSource, ZmqAddress},
    observe::series,
    upstream::zmq,
};

/// One message has all the events of an engine step, with their token ids.
const MAX_MESSAGE: u64 = 16 << 20;
/// For each message of a replay.
const REPLAY_TIMEOUT: Duration = Duration::from_secs(5);
const SUBSCRIBE_TO_ALL: &[u8] = &[1];
const END_OF_REPLAY: u64 = u64::MAX;

struct Subscription<'a> {
    rank: Rank<'a>,
    replay: Option<&'a ZmqAddress>,
    /// The number of the next message. Each process counts from 0.
    next: u64,
}

/// Runs until the connection fails. A restart of the engine always ends the connection, so each
/// subscription starts from nothing.
pub(super) async fn run(source: &EventSource, rank: Rank<'_>) -> Result<Infallible> {
    let ZmqAddress { host, port } = &source.publisher;
    let mut publisher = zmq::connect(host, *port, "SUB").await?;
    publisher.send(&[SUBSCRIBE_TO_ALL]).await?;
    let mut subscription = Subscription {
        rank,
        replay: source.replay.as_ref(),
        next: 0,
    };
    subscription.catch_up().await?;
    let _connected = Connected::count();
    loop {
        let frames = publisher.receive(MAX_MESSAGE).await?;
        let (number, payload) = number_and_payload(&frames)?;
        if number > subscription.next {
            subscription.catch_up().await?;
        }
        subscription.take(number, payload)?;
    }
}

impl Subscription<'_> {
    /// Applies a message, unless it is a repeat.
    fn take(&mut self, number: u64, payload: &[u8]) -> Result<()> {
        if number < self.next {
            return Ok(());
        }
        if number > self.next {
            counter!(series::KV_EVENT_GAPS).increment(1);
            self.rank.start_again();
        }
        self.next = number.saturating_add(1);
        let applied = self.rank.apply(payload);
        // Only now, so that whoever sees the count also sees the effect.
        counter!(series::KV_EVENT_MESSAGES).increment(1);
        applied
    }

    /// A replay that cannot be had is not an error. It shows as a gap at the next message.
    async fn catch_up(&mut self) -> Result<()> {
        let Some(ZmqAddress { host, port }) = self.replay else {
            return Ok(());
        };
        let Ok(mut replay) = zmq::connect(host, *port, "DEALER").await else {
            return Ok(());
        };
        if replay.send(&[&[], &self.next.to_be_bytes()]).await.is_err() {
            return Ok(());
        }
        while let Ok(Ok(frames)) = timeout(REPLAY_TIMEOUT, replay.receive(MAX_MESSAGE)).await {
            match number_and_payload(&frames)? {
                (END_OF_REPLAY, _) => break,
                (number, payload) => self.take(number, payload)?,
            }
        }
        Ok(())
    }
}

fn number_and_payload(frames: &[Vec<u8>]) -> Result<(u64, &[u8])> {
    if let [.., number, payload] = frames
        && let Ok(number) = number[..].try_into()
    {
        return Ok((u64::from_be_bytes(number), payload));
    }
    bail!("it sent a message with no number")
}

/// Counts in the gauge of connected sources until it is dropped.
struct Connected;

impl Connected {
    fn count() -> Self {
        gauge!(series::KV_EVENT_SOURCES).increment(1);
        Self
    }
}

impl Drop for Connected {
    fn drop(&mut self) {
        gauge!(series::KV_EVENT_SOURCES).decrement(1);
    }
}
