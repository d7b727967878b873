//! Sends one message to a MoRI-IO notify port, as a ZMQ DEALER would.

use anyhow::Result;
use tokio::time::timeout;

use super::dial::{self, CONNECT_TIMEOUT};
use crate::{endpoint::Host, zmtp};

pub(crate) async fn send(host: &Host, port: u16, message: &[u8]) -> Result<()> {
    let deliver = async {
        let (stream, _) = dial::tcp(host, port, None).await?;
        let mut connection = zmtp::Connection::open(stream, "DEALER").await?;
        connection.send(&[message]).await?;
        connection.close().await
    };
    timeout(CONNECT_TIMEOUT, deliver).await?
}
