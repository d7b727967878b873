//! Opens ZMQ connections to workers: to MoRI-IO's notify ports, and to the publishers of KV events.

use anyhow::Result;
use tokio::{net::TcpStream, time::timeout};

use super::connect::{CONNECT_TIMEOUT, dial};
use crate::net::{Host, zmtp};

pub(crate) async fn connect(
    host: &Host,
    port: u16,
    socket_type: &str,
) -> Result<zmtp::ZmtpConnection<TcpStream>> {
    let open = async {
        let (stream, _) = dial::tcp(host, port, false, None).await?;
        zmtp::ZmtpConnection::open(stream, socket_type).await
    };
    timeout(CONNECT_TIMEOUT, open).await?
}

/// Sends one message as a DEALER, and waits until the worker has read it.
pub(crate) async fn send(host: &Host, port: u16, message: &[u8]) -> Result<()> {
    let deliver = async {
        let mut connection = connect(host, port, "DEALER").await?;
        connection.send(&[message]).await?;
        connection.close().await
    };
    timeout(CONNECT_TIMEOUT, deliver).await?
}
