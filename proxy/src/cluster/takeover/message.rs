//! Sends and receives the messages of a takeover. Each is a line of JSON, and some carry file
//! descriptors.
//!
//! Each release must be able to take over from the one before. So add only fields that have a
//! default, and raise [`VERSION`] for any other change.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    net::SocketAddr,
    os::fd::{BorrowedFd, OwnedFd},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::UnixStream,
    time::timeout,
};

use crate::{cluster::FleetRecord, config::MAX_EXTRA_ADDRESSES};

pub(super) const VERSION: u32 = 1;

/// The largest fleet's record takes about a megabyte, and the largest router's about 57.
const MAX_MESSAGE: usize = 64 << 20;
/// The takeover sockets of the main address, the extra addresses and the fleet, and the XDP link.
const MAX_DESCRIPTORS: usize = MAX_EXTRA_ADDRESSES + 3;
/// Long enough for a successor to start, which is mostly the eBPF verifier's time.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(30);

/// The first message, to the process that owns the ports.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Opening {
    TakeOver,
    /// Sent by an earlier owner that is still running, and will take the ports back if the receiver
    /// ends.
    StandBy,
}

/// The owner's answer. Its descriptors are the takeover socket on which the request came, then the
/// XDP link if there is one, and then the owner's other takeover sockets.
#[derive(Serialize, Deserialize)]
pub(super) struct Offer {
    pub version: u32,
    pub fleet: FleetRecord,
    /// The addresses that the owner listens on, which a successor may share. The main client
    /// address is the first.
    pub addresses: Vec<SocketAddr>,
    pub xdp_interface: Option<u32>,
    /// The namespace and name of the owner's `--kubernetes-fleet`.
    pub fleet_name: Option<String>,
    /// Whether the owner can serve requests.
    pub ready: bool,
    /// Always true. An earlier release asks [`Question::RouterRecord`] only if this is set.
    pub has_router_record: bool,
    /// The ids of the owner and of the earlier owners that still run. See `siblings.rs`.
    pub siblings: Vec<u64>,
}

/// What a successor sends after the offer.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Question {
    /// This is not part of the offer, because it goes stale while the successor starts.
    RouterRecord,
}

/// The successor is serving. It keeps the connection open for as long as it owns the ports.
#[derive(Serialize, Deserialize)]
pub(super) struct Switched {
    /// Whether the successor's reuseport program sends every new connection on the owner's main
    /// client address to the successor.
    pub steers: bool,
    /// The successor's client addresses.
    pub clients: Vec<SocketAddr>,
    /// The successor's `--instance`.
    pub instance: Option<String>,
    /// The successor's id among its siblings.
    pub sibling: u64,
}

/// A connection to another pdproxy of the same user. Each side waits for an answer before it sends
/// again, so a read never runs into the next message.
pub(crate) struct Channel(UnixStream);

impl Channel {
    pub fn new(stream: UnixStream) -> Result<Self> {
        let theirs = stream.peer_cred()?.uid();
        let ours = rustix::process::geteuid().as_raw();
        ensure!(
            theirs == ours,
            "the other process runs as user {theirs}, and only the same user can take over"
        );
        Ok(Self(stream))
    }

    pub async fn send(
        &mut self,
        message: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        ensure!(
            descriptors.is_empty() || control.push(SendAncillaryMessage::ScmRights(descriptors))
        );
        let send = async {
            let slices = [IoSlice::new(&line)];
            let first = || {
                Ok(sendmsg(
                    &self.0,
                    &slices,
                    &mut control,
                    SendFlags::NOSIGNAL,
                )?)
            };
            let sent = self.0.async_io(Interest::WRITABLE, first).await?;
            self.0.write_all(&line[sent..]).await
        };
        let sent = timeout(MESSAGE_TIMEOUT, send).await;
        Ok(sent.context("the other process does not read")??)
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<(T, Vec<OwnedFd>)> {
        let (mut line, mut descriptors) = (Vec::new(), Vec::new());
        let receive = async {
            while !line.ends_with(b"\n") {
                let read = || read_some(&self.0, &mut line, &mut descriptors);
                let length = self.0.async_io(Interest::READABLE, read).await?;
                ensure!(length > 0, "the other process closed the connection");
                ensure!(line.len() <= MAX_MESSAGE, "the other process sent too much");
            }
            Ok(())
        };
        timeout(MESSAGE_TIMEOUT, receive)
            .await
            .context("the other process does not answer")??;
        let message = serde_json::from_slice(&line).context(
            "the other process speaks another takeover protocol: stop it and start this one",
        )?;
        Ok((message, descriptors))
    }

    pub async fn closed(&mut self) {
        while let Ok(1..) = self.0.read(&mut [0; 64]).await {}
    }

    pub(super) fn is_open(&self) -> bool {
        let peeked = rustix::net::recv(&self.0, &mut [0; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        matches!(peeked, Err(rustix::io::Errno::AGAIN))
    }
}

fn read_some(
    stream: &UnixStream,
    line: &mut Vec<u8>,
    descriptors: &mut Vec<OwnedFd>,
) -> io::Result<usize> {
    let mut bytes = [0; 16 << 10];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut slices = [IoSliceMut::new(&mut bytes)];
    let length = recvmsg(stream, &mut slices, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
    line.extend_from_slice(&bytes[..length]);
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            descriptors.extend(received);
        }
    }
    Ok(length)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read_and_write<T: Serialize + DeserializeOwned>(message: &Value) -> Value {
        json!(serde_json::from_value::<T>(message.clone()).unwrap())
    }

    #[test]
    fn version_1_messages_are_read_and_written_alike() {
        let offer = json!({
            "version": 1, "fleet": {"workers": [], "removed": []}, "addresses": ["10.0.0.1:30000"], "xdp_interface": 2,
            "fleet_name": "serving/pdproxy", "ready": true, "has_router_record": true, "siblings": [7],
        });
        assert_eq!(read_and_write::<Offer>(&offer), offer);
        assert_eq!(json!(Question::RouterRecord), "router_record");
        let switched =
            json!({"steers": true, "clients": ["10.0.0.1:30000"], "instance": "pod", "sibling": 8});
        assert_eq!(read_and_write::<Switched>(&switched), switched);
    }
}
