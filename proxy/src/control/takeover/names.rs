//! Names the takeover sockets, by which a new process finds the one that it replaces.
//!
//! They are abstract Unix sockets, so they are shared exactly where the ports are, and a crash leaves
//! nothing behind. Every release must derive the same names.

use std::{
    io,
    net::SocketAddr,
    os::{linux::net::SocketAddrExt, unix::net::SocketAddr as UnixAddress},
};

/// What a process's takeover sockets are named after.
#[derive(Clone)]
pub(crate) struct Identity {
    /// The main address is the first.
    pub clients: Vec<SocketAddr>,
}

impl Identity {
    pub(super) fn socket_names(&self) -> Vec<SocketName> {
        self.clients
            .iter()
            .copied()
            .map(SocketName::Clients)
            .collect()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SocketName {
    Clients(SocketAddr),
}

impl SocketName {
    pub fn address(self) -> io::Result<UnixAddress> {
        UnixAddress::from_abstract_name(match self {
            Self::Clients(address) => format!("pdproxy/takeover/{address}"),
        })
    }

    /// Says why the socket's name can be taken.
    pub fn conflict(self) -> String {
        match self {
            Self::Clients(address) => {
                format!("cannot listen for clients on {address}: port in use")
            }
        }
    }
}
