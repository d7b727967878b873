//! Stands between one TCP connection and the zeromq crate's ROUTER, which gets only checked bytes.
//!
//! Each connection has a ROUTER of its own. That tells us whose message is whose, and whatever the
//! crate keeps for a peer goes when the peer does.

use std::{
    io,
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

use super::frames::{FrameGuard, Violation};

/// Workers send their first heartbeat at once.
const FIRST_MESSAGE_WITHIN: Duration = Duration::from_secs(10);
/// Longer than any worker's lifetime without a beat. ZMQ reconnects by itself.
const NEXT_MESSAGE_WITHIN: Duration = Duration::from_secs(30);

/// Calls `deliver` with each message's payload, until the peer leaves, falls silent or misbehaves.
pub(super) async fn receive(
    mut peer: TcpStream,
    mut deliver: impl FnMut(&[u8]),
) -> Result<(), Violation> {
    let Ok((mut router, mut private, first_byte)) = private_router().await else {
        return Ok(());
    };
    let (mut from_peer, mut to_peer) = peer.split();
    let (from_router, mut to_router) = private.split();
    let mut from_router = AsyncReadExt::chain(&first_byte[..], from_router);

    let inbound = async {
        let (mut guard, mut buffer) = (FrameGuard::new(), [0; 512]);
        while let Ok(length @ 1..) = from_peer.read(&mut buffer).await {
            guard.check(&buffer[..length])?;
            if to_router.write_all(&buffer[..length]).await.is_err() {
                break;
            }
        }
        // The router hangs up in turn, once it has delivered what came before the close.
        let _ = to_router.shutdown().await;
        std::future::pending().await
    };
    let messages = async {
        let mut patience = FIRST_MESSAGE_WITHIN;
        while let Ok(Ok(message)) = timeout(patience, router.recv()).await {
            deliver(message.iter().last().map_or(&[], |payload| payload));
            patience = NEXT_MESSAGE_WITHIN;
        }
    };
    tokio::select! {
        biased;
        () = messages => Ok(()),
        violation = inbound => violation,
        _ = copy(&mut from_router, &mut to_peer) => Ok(()),
    }
}

/// A ROUTER whose only connection is the one returned, with the first byte that it sent.
async fn private_router() -> io::Result<(RouterSocket, UnixStream, [u8; 1])> {
    let address =
        SocketAddr::from_abstract_name(format!("pdproxy/router/{:032x}", rand::random::<u128>()))?;
    let listener = net::UnixListener::bind_addr(&address)?;
    let stream = net::UnixStream::connect_addr(&address)?;
    stream.set_nonblocking(true)?;
    let mut stream = UnixStream::from_std(stream)?;

    let mut router = RouterSocket::new();
    let endpoint = router
        .bind_listener(listener)
        .await
        .map_err(io::Error::other)?;
    // Its greeting shows that it has accepted us. Then the listener goes, so nobody can follow.
    let first_byte = timeout(FIRST_MESSAGE_WITHIN, stream.read_u8()).await??;
    router.unbind(endpoint).await.map_err(io::Error::other)?;
    Ok((router, stream, [first_byte]))
}
