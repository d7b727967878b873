//! Sends one message to a MoRI-IO notify port, as a ZMQ DEALER would.
//!
//! The zeromq crate is not used here: it cannot tell when a message has left, and would let a peer
//! that announces a huge frame abort the process.

use anyhow::{Result, ensure};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};

use super::dial::{self, CONNECT_TIMEOUT};
use crate::endpoint::Host;

const COMMAND_FRAME: u8 = 0x04;
const READY: &[u8] = b"\x04\x1c\x05READY\x0bSocket-Type\0\0\0\x06DEALER";

pub(crate) async fn send(host: &Host, port: u16, message: &[u8]) -> Result<()> {
    let length = u8::try_from(message.len())?;
    let deliver = async {
        let (mut stream, _) = dial::tcp(host, port, None).await?;
        // ZMTP 3.0 with the NULL mechanism.
        let mut greeting = [0; 64];
        greeting[..16].copy_from_slice(b"\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL");
        stream.write_all(&greeting).await?;
        stream.read_exact(&mut greeting).await?;
        stream.write_all(READY).await?;

        let mut header = [0; 2];
        stream.read_exact(&mut header).await?;
        ensure!(
            greeting[0] == 0xff && header[0] == COMMAND_FRAME,
            "the port does not speak ZMQ"
        );
        let mut their_ready = vec![0; header[1].into()];
        stream.read_exact(&mut their_ready).await?;

        stream.write_all(&[&[0, length], message].concat()).await?;
        // The peer closes in turn once it has read to the end, which shows that it has the message.
        stream.shutdown().await?;
        Ok(stream.read(&mut header).await.map(drop)?)
    };
    timeout(CONNECT_TIMEOUT, deliver).await?
}
