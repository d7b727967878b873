//! Just enough of ZMQ's wire protocol for heartbeats and notify messages.

use std::{io, net::SocketAddr};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

const MAX_FRAME: u64 = 1 << 20;

pub struct Zmtp(BufReader<TcpStream>);

impl Zmtp {
    pub async fn dealer(address: SocketAddr) -> io::Result<Self> {
        Self::shake_hands(TcpStream::connect(address).await?, b"DEALER").await
    }

    pub(super) async fn router(stream: TcpStream) -> io::Result<Self> {
        Self::shake_hands(stream, b"ROUTER").await
    }

    async fn shake_hands(stream: TcpStream, socket_type: &[u8; 6]) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let mut this = Self(BufReader::new(stream));
        let mut greeting = [0; 64];
        greeting[..16].copy_from_slice(b"\xff\0\0\0\0\0\0\0\x01\x7f\x03\x01NULL");
        this.0.write_all(&greeting).await?;
        this.0.read_exact(&mut greeting).await?;
        let ready = [
            b"\x04\x1c\x05READY\x0bSocket-Type\0\0\0\x06",
            &socket_type[..],
        ]
        .concat();
        this.0.write_all(&ready).await?;
        match this.receive().await?.starts_with(b"\x05READY") {
            true => Ok(this),
            false => Err(io::Error::other("the peer sent no READY")),
        }
    }

    pub async fn send(&mut self, payload: &[u8]) -> io::Result<()> {
        let header = match u8::try_from(payload.len()) {
            Ok(length) => vec![0, length],
            Err(_) => [&[2][..], &(payload.len() as u64).to_be_bytes()].concat(),
        };
        self.send_raw(&[&header, payload].concat()).await
    }

    pub async fn send_raw(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(bytes).await
    }

    pub async fn receive(&mut self) -> io::Result<Vec<u8>> {
        let length = match self.0.read_u8().await? & 2 {
            0 => self.0.read_u8().await?.into(),
            _ => self.0.read_u64().await?,
        };
        if length > MAX_FRAME {
            return Err(io::Error::other("the frame is too long"));
        }
        let mut payload = vec![0; length as usize];
        self.0.read_exact(&mut payload).await?;
        Ok(payload)
    }

    /// For a peer that never sends.
    pub async fn closed(&mut self) {
        let _ = self.0.read_u8().await;
    }
}
