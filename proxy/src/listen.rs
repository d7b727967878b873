//! Listening sockets.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use socket2::{Domain, Socket, Type};
use tokio::net::TcpStream;
use tracing::warn;

use crate::config::ListenAddress;

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

/// An address that was free when it was claimed.
#[derive(Clone, Copy)]
pub(crate) struct Port {
    purpose: &'static str,
    pub address: SocketAddr,
}

impl Port {
    /// `SO_REUSEPORT` would let a second proxy bind in silence, so this first binds without it.
    pub fn claim(purpose: &'static str, address: &ListenAddress) -> Result<Self> {
        let resolved = address
            .resolve()
            .with_context(|| format!("cannot resolve {address} for {purpose}"))?;
        let port = Self {
            purpose,
            address: resolved,
        };
        let bound = bind(resolved, false).and_then(|socket| TcpListener::from(socket).local_addr());
        let address = bound.map_err(|error| port.explain(&error))?;
        Ok(Self { purpose, address })
    }

    /// One more listener in this port's group.
    pub fn listen(&self) -> Result<TcpListener> {
        let listen = || {
            let socket = bind(self.address, true)?;
            // Accepted connections inherit this, which saves a system call on each.
            socket.set_tcp_nodelay(true)?;
            socket.set_nonblocking(true)?;
            socket.listen(BACKLOG)?;
            Ok(socket.into())
        };
        listen().map_err(|error| self.explain(&error))
    }

    fn explain(&self, error: &io::Error) -> anyhow::Error {
        let cause = match error.kind() {
            io::ErrorKind::AddrInUse => "port in use".to_owned(),
            _ => error.to_string(),
        };
        anyhow!(
            "cannot listen for {} on {}: {cause}",
            self.purpose,
            self.address
        )
    }
}

fn bind(address: SocketAddr, shared: bool) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(shared)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

/// Waits for a connection. With no descriptor to spare, connections wait in the kernel's queue.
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
