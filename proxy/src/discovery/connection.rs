//! Receives the messages of one registration connection.
//!
//! The bytes are checked first, and only then passed to a ROUTER socket of the zeromq crate. Each
//! connection has a ROUTER of its own, so we know which peer sent a message, and whatever the crate
//! keeps for that peer is freed when it leaves.

use std::{
    os::{
        linux::net::SocketAddrExt,
        unix::net::{self, SocketAddr},
    },
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy},
    net::{TcpStream, UnixStream},
    time::timeout,
};
use zeromq::{RouterSocket, Socket, SocketRecv};

use super::frames::{Violation, pass_checked};

/// Workers send their first heartbeat at once.
const FIRST_MESSAGE_TIMEOUT: Duration = Duration::from_secs(10);
/// A worker expires sooner than this without a heartbeat. ZMQ reconnects by itself.
const NEXT_MESSAGE_TIMEOUT: Duration = Duration::from_secs(30);

/// Calls `deliver` with each message's payload, until the peer leaves, falls silent or misbehaves.
pub(super) async fn receive(
    mut peer: TcpStream,
    mut deliver: impl FnMut(&[u8]),
) -> Result<(), Violation> {
    let Ok((mut router, mut private, first_byte)) = private_router().await else {
        return Ok(());
    };
    let (from_peer, mut to_peer) = peer.split();
    let (from_router, mut to_router) = private.split();
    let mut from_router = AsyncReadExt::chain(&first_byte[..], from_router);

    let inbound = async {
        pass_checked(from_peer, &mut to_router).await?;
        // The router hangs up in turn, once it has delivered what came before the close.
        let _ = to_router.shutdown().await;
        std::future::pending().await
    };
    let messages = async {
        let mut limit = FIRST_MESSAGE_TIMEOUT;
        while let Ok(Ok(message)) = timeout(limit, router.recv()).await {
            deliver(message.iter().last().map_or(&[], |payload| payload));
            limit = NEXT_MESSAGE_TIMEOUT;
        }
    };
    tokio::select! {
        biased;
        () = messages => Ok(()),
        violation = inbound => violation,
        _ = copy(&mut from_router, &mut to_peer) => Ok(()),
    }
}

/// Returns a new ROUTER, its only connection, and the first byte that the ROUTER sent on it.
async fn private_router() -> anyhow::Result<(RouterSocket, UnixStream, [u8; 1])> {
    let address =
        SocketAddr::from_abstract_name(format!("pdproxy/router/{:032x}", rand::random::<u128>()))?;
    let listener = net::UnixListener::bind_addr(&address)?;
    let stream = net::UnixStream::connect_addr(&address)?;
    stream.set_nonblocking(true)?;
    let mut stream = UnixStream::from_std(stream)?;

    let mut router = RouterSocket::new();
    let endpoint = router.bind_listener(listener).await?;
    // The ROUTER's greeting shows that it has accepted our connection. The listener is then closed,
    // so that no other process can connect.
    let first_byte = timeout(FIRST_MESSAGE_TIMEOUT, stream.read_u8()).await??;
    router.unbind(endpoint).await?;
    Ok((router, stream, [first_byte]))
}
