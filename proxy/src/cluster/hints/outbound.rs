//! Keeps a connection open to each member, and sends it this process's hints.

use std::{collections::HashMap, net::SocketAddr, rc::Rc, time::Duration};

use anyhow::{Result, bail};
use metrics::counter;
use socket2::SockRef;
use tokio::{
    net::{TcpSocket, TcpStream},
    sync::broadcast::{self, error::RecvError},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info};

use super::{
    format::{self, Batch, Hint, MAX_GREETING},
    publisher,
    signature::Signatures,
    state::{EXPIRE_AFTER, HintState, SOCKET_TYPE},
};
use crate::{
    net::ZmtpConnection,
    observe::series,
    routing::RoutingChange,
    util::{lock, supervisor},
};

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A new connection starts with this many of the latest sessions. Copying them holds the lock that
/// shards take to place a session, so older ones are left until they are next used.
const SESSIONS_FOR_NEW_PEER: usize = 16_384;

pub(super) async fn run(state: Rc<HintState>) {
    let (mut peers, mut tasks) = (state.peers.subscribe(), HashMap::new());
    loop {
        let current = peers.borrow_and_update().clone();
        tasks.retain(|address, _| current.contains(address));
        lock(&state.fleet.daemons.peer_links).retain(|address, _| current.contains(address));
        for address in current {
            tasks.entry(address).or_insert_with(|| {
                let stop = CancellationToken::new();
                let task = keep_connected(state.clone(), address);
                supervisor::spawn(
                    format!("the connection to the peer {address}"),
                    stop.clone().run_until_cancelled_owned(task),
                );
                stop.drop_guard()
            });
        }
        if peers.changed().await.is_err() {
            return;
        }
    }
}

async fn keep_connected(state: Rc<HintState>, address: SocketAddr) {
    let mut pause = SHORTEST_PAUSE;
    let links = || lock(&state.fleet.daemons.peer_links);
    loop {
        // Subscribing first means that a peer which has been greeted misses nothing.
        let batches = state.batches.subscribe();
        let connected = timeout(EXPIRE_AFTER, connect(&state, address)).await;
        pause = match connected.unwrap_or_else(|late| Err(late.into())) {
            // This connection closes when a successor takes the port, and the next one reaches it.
            Ok((mut connection, process, _)) if process == state.process => {
                drop(batches);
                links().remove(&address);
                connection.closed().await;
                SHORTEST_PAUSE
            }
            Ok((connection, _, signatures)) => {
                info!("sending hints to {address}");
                links().insert(address, true);
                let Err(error) = send_hints(&state, connection, signatures, batches).await;
                info!("no longer sending hints to {address}: {error}");
                SHORTEST_PAUSE
            }
            Err(error) => {
                debug!("cannot send hints to {address}: {error}");
                links().insert(address, false);
                LONGEST_PAUSE.min(2 * pause)
            }
        };
        sleep(pause).await;
    }
}

/// Also returns the id of the process that answered, and the signatures if it asks for them.
async fn connect(
    state: &HintState,
    address: SocketAddr,
) -> Result<(ZmtpConnection<TcpStream>, u64, Option<Signatures<'_>>)> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    // The peer knows this daemon by its listening address, and the node may have others.
    if state.address.is_ipv4() == address.is_ipv4() {
        socket.bind((state.address.ip(), 0).into())?;
    }
    let stream = socket.connect(address).await?;
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_user_timeout(Some(EXPIRE_AFTER))?;
    let mut connection = ZmtpConnection::open(stream, SOCKET_TYPE).await?;
    let key = state.key.as_ref();
    let proof = key.map(|key| key.sign_greeting(state.process));
    let greeting = format::greeting(state.process, proof.as_ref().map_or(&[], AsRef::as_ref));
    connection.send(&[&greeting]).await?;
    let greeting = connection.receive(MAX_GREETING).await?.concat();
    let (process, challenge) = format::read_greeting(&greeting)?;
    let signatures = key.zip(challenge.first_chunk());
    let signatures = signatures.map(|(key, &challenge)| key.signatures(challenge));
    Ok((connection, process, signatures))
}

async fn send_hints(
    state: &HintState,
    mut connection: ZmtpConnection<TcpStream>,
    mut signatures: Option<Signatures<'_>>,
    mut batches: broadcast::Receiver<(u64, Batch)>,
) -> Result<std::convert::Infallible> {
    let sent = counter!(series::HINTS_SENT);
    let mut send = async |connection: &mut ZmtpConnection<_>, batch: Batch| {
        let signature = (signatures.as_mut()).map(|signatures| signatures.of_next(&batch.bytes));
        let frames: &[&[u8]] = match &signature {
            Some(signature) => &[&batch.bytes, signature.as_ref()],
            None => &[&batch.bytes],
        };
        timeout(EXPIRE_AFTER, connection.send(frames)).await??;
        sent.increment(batch.hints);
        anyhow::Ok(())
    };
    let sessions = state.router().latest_sessions(SESSIONS_FOR_NEW_PEER);
    let sessions = sessions.into_iter().map(RoutingChange::SessionUsed);
    let loads = publisher::all_loads(state).into_iter();
    let settings = state.fleet.settings.all_edits();
    let settings = settings.into_iter().map(Hint::Setting);
    for batch in format::encode(settings.chain(loads).chain(sessions.map(Hint::Routing))) {
        send(&mut connection, batch).await?;
    }
    // The number of hints that had been published before the batch that is expected next.
    let mut expected = None;
    loop {
        let received = tokio::select! {
            biased;
            received = batches.recv() => received,
            () = connection.closed() => bail!("it closed the connection"),
        };
        match received {
            Ok((before, batch)) => {
                let missed = before - expected.replace(before + batch.hints).unwrap_or(before);
                if missed > 0 {
                    counter!(series::HINTS_DROPPED).increment(missed);
                }
                send(&mut connection, batch).await?;
            }
            Err(RecvError::Lagged(_)) => {}
            Err(closed) => return Err(closed.into()),
        }
    }
}
