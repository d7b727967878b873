//! Opens the listening sockets, and accepts connections from them.
//!
//! Listeners use `SO_REUSEPORT`, so that each shard has its own and a new process can listen beside
//! the one that it replaces.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use crate::config::{Config, ListenAddress};

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

/// The kernel also gives up on a live client that reads nothing. With this margin, the proxy's own
/// `--client-timeout-secs` comes first.
const SILENCE_MARGIN: Duration = Duration::from_secs(5);
/// Keeps the socket options within the ranges that the kernel accepts.
const MAX_SILENCE: Duration = Duration::from_secs(86_400);

/// Only a write shows that a client reads. With the kernel's own limit, a slow client would have to
/// read megabytes before the next write could be made.
const MAX_UNSENT: u32 = 32 << 10;

pub(crate) const PORT_IN_USE: &str = "port in use";

/// An address that was free when it was claimed.
#[derive(Clone, Copy)]
pub(crate) struct Port {
    purpose: &'static str,
    pub address: SocketAddr,
    /// A connection is closed once its peer's host has acknowledged nothing for this long.
    max_silence: Option<Duration>,
}

/// Each list starts with the main address, and the extra addresses follow.
#[derive(Clone)]
pub(crate) struct Ports {
    pub clients: Vec<Port>,
    pub discovery: Option<Port>,
    pub metrics: Vec<Port>,
    pub peers: Option<Port>,
}

impl Ports {
    pub fn claim(config: &Config, inherited: &[SocketAddr]) -> Result<Self> {
        let (serving, discovery) = (&config.serving, &config.workers.vllm_discovery_address);
        let max_silence = config.deadlines.client.saturating_add(SILENCE_MARGIN);
        let claim_all = |purpose, addresses: Vec<SocketAddr>| {
            let claim = |address| Port::claim_resolved(purpose, address, inherited);
            addresses.into_iter().map(claim).collect::<Result<Vec<_>>>()
        };
        let claim_if_set = |purpose, address: &Option<ListenAddress>| {
            let claim = |address| Port::claim(purpose, address, inherited);
            address.as_ref().map(claim).transpose()
        };
        let mut clients = claim_all("clients", client_addresses(config)?)?;
        for port in &mut clients {
            port.max_silence = Some(max_silence.min(MAX_SILENCE));
        }
        let metrics = match &config.sidecar {
            Some(flags) if !flags.serves_metrics => Vec::new(),
            _ => resolve_all(
                "metrics",
                &serving.metrics_address(),
                &serving.prometheus_also_listen,
            )?,
        };
        let ports = Self {
            clients,
            discovery: claim_if_set("worker registrations", discovery)?,
            metrics: claim_all("metrics", metrics)?,
            peers: claim_if_set("hints", &config.peers.address)?,
        };
        let addresses = ports.addresses();
        for (index, a) in addresses.iter().enumerate() {
            let collides = |b: &SocketAddr| {
                a.port() == b.port()
                    && (a.ip() == b.ip() || a.ip().is_unspecified() || b.ip().is_unspecified())
            };
            ensure!(
                !addresses[..index].iter().any(collides),
                "two flags name port {}: port in use",
                a.port()
            );
        }
        Ok(ports)
    }

    /// The main client address comes first.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        let ports = self.clients.iter().chain(&self.discovery);
        let ports = ports.chain(&self.metrics).chain(&self.peers);
        ports.map(|port| port.address).collect()
    }

    pub fn client_addresses(&self) -> Vec<SocketAddr> {
        self.clients.iter().map(|port| port.address).collect()
    }
}

/// The addresses that the flags name for clients, with the main one first.
pub(crate) fn client_addresses(config: &Config) -> Result<Vec<SocketAddr>> {
    let serving = &config.serving;
    resolve_all("clients", &serving.client_address(), &serving.also_listen)
}

/// Lists the addresses for the log.
pub(crate) fn describe(ports: &[Port]) -> String {
    let addresses: Vec<_> = ports.iter().map(|port| port.address.to_string()).collect();
    if addresses.is_empty() {
        "no port".to_owned()
    } else {
        addresses.join(" and ")
    }
}

/// Leaves out an extra address whose connections an earlier address gets already.
fn resolve_all(
    purpose: &str,
    main: &ListenAddress,
    extra: &[ListenAddress],
) -> Result<Vec<SocketAddr>> {
    let mut addresses = vec![resolve(purpose, main)?];
    for address in extra {
        let address = resolve(purpose, address)?;
        let covers = |earlier: &SocketAddr| {
            let is_wildcard =
                earlier.ip().is_unspecified() && (earlier.is_ipv6() || address.is_ipv4());
            *earlier == address || (is_wildcard && earlier.port() == address.port())
        };
        if !addresses.iter().any(covers) {
            addresses.push(address);
        }
    }
    Ok(addresses)
}

fn resolve(purpose: &str, address: &ListenAddress) -> Result<SocketAddr> {
    let resolved = address.resolve();
    resolved.with_context(|| format!("cannot resolve {address} for {purpose}"))
}

impl Port {
    /// Checks that the address is free. With `SO_REUSEPORT` a second proxy could bind it unnoticed,
    /// so the check binds without that option, unless the address is inherited in a takeover.
    pub fn claim(
        purpose: &'static str,
        address: &ListenAddress,
        inherited: &[SocketAddr],
    ) -> Result<Self> {
        Self::claim_resolved(purpose, resolve(purpose, address)?, inherited)
    }

    fn claim_resolved(
        purpose: &'static str,
        resolved: SocketAddr,
        inherited: &[SocketAddr],
    ) -> Result<Self> {
        let bound = bind(resolved, inherited.contains(&resolved))
            .and_then(|socket| TcpListener::from(socket).local_addr());
        Ok(Self {
            purpose,
            address: bound.map_err(|error| explain(purpose, resolved, &error))?,
            max_silence: None,
        })
    }

    /// Opens one more listener on this port.
    pub fn listen(&self) -> Result<TcpListener> {
        let listen = || {
            let socket = bind(self.address, true)?;
            // Accepted connections inherit these options, which saves system calls on each.
            socket.set_tcp_nodelay(true)?;
            if let Some(max_silence) = self.max_silence {
                // A client that waits for its answer has only keep-alives to acknowledge.
                let keepalive = TcpKeepalive::new()
                    .with_time(max_silence / 3)
                    .with_interval(max_silence / 5);
                socket.set_tcp_keepalive(&keepalive)?;
                socket.set_tcp_user_timeout(Some(max_silence))?;
                socket.set_tcp_notsent_lowat(MAX_UNSENT)?;
            }
            socket.set_nonblocking(true)?;
            socket.listen(BACKLOG)?;
            Ok(socket.into())
        };
        listen().map_err(|error| explain(self.purpose, self.address, &error))
    }
}

fn explain(purpose: &str, address: SocketAddr, error: &io::Error) -> anyhow::Error {
    let cause = match error.kind() {
        io::ErrorKind::AddrInUse => PORT_IN_USE.to_owned(),
        _ => error.to_string(),
    };
    anyhow!("cannot listen for {purpose} on {address}: {cause}")
}

fn bind(address: SocketAddr, shared: bool) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(shared)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

/// Waits for a connection. While the process is out of file descriptors, connections wait in the
/// kernel's queue.
pub(crate) async fn accept(listener: &tokio::net::TcpListener) -> (TcpStream, SocketAddr) {
    let mut reported = false;
    loop {
        match listener.accept().await {
            Ok(connection) => return connection,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                if !std::mem::replace(&mut reported, true) {
                    warn!("cannot accept a connection for now: {error}");
                }
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
    }
}

/// Passes each connection to `serve` until `stop` is cancelled. Closing a listener resets the
/// connections in its queue, so those are accepted first.
pub(crate) async fn accept_until(
    listener: tokio::net::TcpListener,
    stop: &CancellationToken,
    mut serve: impl FnMut(TcpStream, SocketAddr),
) {
    let accept_forever = async {
        loop {
            let (stream, peer) = accept(&listener).await;
            serve(stream, peer);
        }
    };
    stop.run_until_cancelled(accept_forever).await;
    // The runtime knows only of the connections that were there at its last poll.
    let queued: Vec<_> = match listener.into_std() {
        Ok(listener) => std::iter::from_fn(|| listener.accept().ok())
            .take(BACKLOG as usize)
            .collect(),
        Err(_) => Vec::new(),
    };
    for (stream, peer) in queued {
        if stream.set_nonblocking(true).is_ok()
            && let Ok(stream) = TcpStream::from_std(stream)
        {
            serve(stream, peer);
        }
    }
}
