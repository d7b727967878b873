//! Just enough of ZMQ's wire protocol for heartbeats, notify messages and KV events.

use std::{io, net::SocketAddr};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::TcpStream,
};

const MAX_FRAME: u64 = 1 << 20;
/// The flags of a frame.
const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;

pub struct Zmtp(BufReader<TcpStream>);

pub(super) struct Frame {
    flags: u8,
    pub payload: Vec<u8>,
}

fn write_frame(flags: u8, payload: &[u8], out: &mut Vec<u8>) {
    match u8::try_from(payload.len()) {
        Ok(length) => out.extend([flags, length]),
        Err(_) => {
            out.push(flags | LONG);
            out.extend((payload.len() as u64).to_be_bytes());
        }
    }
    out.extend_from_slice(payload);
}

pub(super) async fn read_frame(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame> {
    let flags = reader.read_u8().await?;
    let length = match flags & LONG {
        0 => reader.read_u8().await?.into(),
        _ => reader.read_u64().await?,
    };
    if length > MAX_FRAME {
        return Err(io::Error::other("the frame is too long"));
    }
    let mut payload = vec![0; length as usize];
    reader.read_exact(&mut payload).await?;
    Ok(Frame { flags, payload })
}

/// The bytes of a message that has these frames.
pub fn message(frames: &[&[u8]]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (index, frame) in frames.iter().enumerate() {
        let flags = if index + 1 < frames.len() { MORE } else { 0 };
        write_frame(flags, frame, &mut bytes);
    }
    bytes
}

fn command(parts: &[&[u8]]) -> Vec<u8> {
    let mut bytes = Vec::new();
    write_frame(COMMAND, &parts.concat(), &mut bytes);
    bytes
}

/// The bytes that answer a command, if that command is a PING.
pub(super) fn pong(ping: &[u8]) -> Option<Vec<u8>> {
    let context = ping.strip_prefix(b"\x04PING")?.get(2..)?;
    Some(command(&[b"\x04PONG", context]))
}

impl Zmtp {
    pub async fn dealer(address: SocketAddr) -> io::Result<Self> {
        Self::shake_hands(TcpStream::connect(address).await?, "DEALER").await
    }

    /// Subscribes to every topic.
    pub async fn subscriber(address: SocketAddr) -> io::Result<Self> {
        let mut socket = Self::shake_hands(TcpStream::connect(address).await?, "SUB").await?;
        socket.send_raw(&command(&[b"\x09SUBSCRIBE"])).await?;
        Ok(socket)
    }

    pub(super) async fn router(stream: TcpStream) -> io::Result<Self> {
        Self::shake_hands(stream, "ROUTER").await
    }

    pub(super) async fn shake_hands(stream: TcpStream, socket_type: &str) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let mut this = Self(BufReader::new(stream));
        let mut greeting = [0; 64];
        greeting[..16].copy_from_slice(b"\xff\0\0\0\0\0\0\0\x01\x7f\x03\x01NULL");
        this.0.write_all(&greeting).await?;
        this.0.read_exact(&mut greeting).await?;
        let ready = command(&[
            b"\x05READY\x0bSocket-Type",
            &(socket_type.len() as u32).to_be_bytes(),
            socket_type.as_bytes(),
        ]);
        this.0.write_all(&ready).await?;
        match this.receive().await?.starts_with(b"\x05READY") {
            true => Ok(this),
            false => Err(io::Error::other("the peer sent no READY")),
        }
    }

    pub(super) fn split(self) -> (impl AsyncRead + Unpin, impl AsyncWrite + Unpin) {
        tokio::io::split(self.0)
    }

    pub async fn send(&mut self, payload: &[u8]) -> io::Result<()> {
        self.send_raw(&message(&[payload])).await
    }

    pub async fn send_raw(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(bytes).await
    }

    /// Receives one frame.
    pub async fn receive(&mut self) -> io::Result<Vec<u8>> {
        Ok(read_frame(&mut self.0).await?.payload)
    }

    /// Receives all the frames of the next message, and answers any PING before it.
    pub async fn receive_message(&mut self) -> io::Result<Vec<Vec<u8>>> {
        let mut frames = Vec::new();
        loop {
            let Frame { flags, payload } = read_frame(&mut self.0).await?;
            if flags & COMMAND != 0 {
                self.send_raw(&pong(&payload).unwrap_or_default()).await?;
                continue;
            }
            frames.push(payload);
            if flags & MORE == 0 {
                return Ok(frames);
            }
        }
    }

    /// For a peer that never sends.
    pub async fn closed(&mut self) {
        let _ = self.0.read_u8().await;
    }
}
