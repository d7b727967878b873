//! One ZMQ connection: ZMTP 3.0 with the NULL mechanism, and a limit on each message.
//!
//! The zeromq crate is not used here. It cannot tell when a message has left or a peer has gone, and
//! it aborts the process when a peer announces a huge frame.

use anyhow::{Result, bail, ensure};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

pub(crate) const MORE: u8 = 0x01;
const LONG: u8 = 0x02;
pub(crate) const COMMAND: u8 = 0x04;
const GREETING: &[u8] = b"\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL";
pub(crate) const GREETING_BYTES: usize = 64;
const MAX_COMMAND: u64 = 1024;
pub(crate) const MAX_FRAMES: usize = 4;
/// Small enough to keep for thousands of connections. A longer frame is read past the buffer.
const READ_BUFFER: usize = 1024;

/// No method has a deadline, and after one that was cancelled the connection must be dropped.
pub(crate) struct ZmtpConnection<S>(BufReader<S>);

impl<S: AsyncRead + AsyncWrite + Unpin> ZmtpConnection<S> {
    /// Shakes hands as a socket of this type, such as `SUB`. Either end of the stream can do so.
    pub async fn open(stream: S, socket_type: &str) -> Result<Self> {
        let mut connection = Self(BufReader::with_capacity(READ_BUFFER, stream));
        let mut greeting = [0; GREETING_BYTES];
        greeting[..GREETING.len()].copy_from_slice(GREETING);
        connection.0.write_all(&greeting).await?;
        let first_byte = connection.0.read_u8().await?;
        ensure!(first_byte == 0xff, "it does not speak ZMQ");
        connection.0.read_exact(&mut greeting[1..]).await?;

        let length = u32::try_from(socket_type.len())?.to_be_bytes();
        let ready = [
            b"\x05READY\x0bSocket-Type",
            &length[..],
            socket_type.as_bytes(),
        ];
        let mut bytes = Vec::new();
        put_frame(&mut bytes, COMMAND, &ready.concat());
        connection.0.write_all(&bytes).await?;
        let (flags, command) = read_frame(&mut connection.0, MAX_COMMAND).await?;
        ensure!(
            flags & COMMAND != 0 && command.starts_with(b"\x05READY"),
            "it refused the ZMQ handshake"
        );
        Ok(connection)
    }

    pub async fn send(&mut self, frames: &[&[u8]]) -> Result<()> {
        let mut bytes = Vec::new();
        for (index, frame) in frames.iter().enumerate() {
            let flags = if index + 1 < frames.len() { MORE } else { 0 };
            put_frame(&mut bytes, flags, frame);
        }
        Ok(self.0.write_all(&bytes).await?)
    }

    /// Returns the next message's frames, which together may have `limit` bytes.
    pub async fn receive(&mut self, mut limit: u64) -> Result<Vec<Vec<u8>>> {
        let mut frames = Vec::new();
        while frames.len() < MAX_FRAMES {
            let (flags, frame) = read_frame(&mut self.0, limit).await?;
            if flags & COMMAND != 0 {
                continue;
            }
            limit -= frame.len() as u64;
            frames.push(frame);
            if flags & MORE == 0 {
                return Ok(frames);
            }
        }
        bail!("it sent a message of more than {MAX_FRAMES} frames")
    }

    /// Returns once the peer has closed in turn, which shows that it has read all that was sent.
    pub async fn close(mut self) -> Result<()> {
        self.0.shutdown().await?;
        Ok(self.0.read(&mut [0]).await.map(drop)?)
    }

    /// Waits until a peer that has no more to say closes, or sends something all the same. Unlike
    /// the other methods, this one may be cancelled.
    pub async fn closed(&mut self) {
        let _ = self.0.read(&mut [0]).await;
    }
}

#[derive(Debug, thiserror::Error)]
#[error("it announced a frame of {0} bytes")]
pub(crate) struct FrameTooLong(u64);

/// Returns a frame's flags and its body.
pub(crate) async fn read_frame(
    from: &mut (impl AsyncRead + Unpin),
    limit: u64,
) -> Result<(u8, Vec<u8>)> {
    let flags = from.read_u8().await?;
    let length = match flags & LONG {
        0 => from.read_u8().await?.into(),
        _ => from.read_u64().await?,
    };
    ensure!(length <= limit, FrameTooLong(length));
    // Memory is taken as the bytes arrive, and not on the peer's word.
    let mut frame = Vec::new();
    from.take(length).read_to_end(&mut frame).await?;
    ensure!(frame.len() as u64 == length, "it closed within a frame");
    Ok((flags & !LONG, frame))
}

pub(crate) fn put_frame(bytes: &mut Vec<u8>, flags: u8, frame: &[u8]) {
    match u8::try_from(frame.len()) {
        Ok(length) => bytes.extend([flags, length]),
        Err(_) => {
            bytes.push(flags | LONG);
            bytes.extend((frame.len() as u64).to_be_bytes());
        }
    }
    bytes.extend_from_slice(frame);
}

#[cfg(test)]
mod tests {
    use tokio::io::{DuplexStream, duplex};

    use super::*;

    async fn pair() -> (ZmtpConnection<DuplexStream>, ZmtpConnection<DuplexStream>) {
        let (left, right) = duplex(4096);
        tokio::try_join!(
            ZmtpConnection::open(left, "PUB"),
            ZmtpConnection::open(right, "SUB")
        )
        .unwrap()
    }

    #[tokio::test]
    async fn a_message_arrives_whole_up_to_the_limit() {
        let frames: [&[u8]; 3] = [b"", b"short", &[7; 300]];
        let (mut sender, mut receiver) = pair().await;
        for _ in 0..2 {
            sender.send(&frames).await.unwrap();
        }
        assert_eq!(receiver.receive(305).await.unwrap(), frames);
        assert!(receiver.receive(304).await.is_err());
    }

    #[tokio::test]
    async fn a_huge_frame_and_endless_frames_are_refused() {
        for bytes in [
            &b"\x02\xff\xff\xff\xff\xff\xff\xff\xff"[..],
            &[MORE, 0].repeat(9),
        ] {
            let (mut sender, mut receiver) = pair().await;
            sender.0.write_all(bytes).await.unwrap();
            assert!(receiver.receive(1 << 20).await.is_err());
        }
    }
}
