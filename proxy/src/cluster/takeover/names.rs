//! Names the takeover sockets, by which a new process finds the one that it replaces.
//!
//! They are abstract Unix sockets, so they are shared exactly where the ports are, and a crash leaves
//! nothing behind. Every release must derive the same names.

use std::{
    io,
    net::SocketAddr,
    os::{linux::net::SocketAddrExt, unix::net::SocketAddr as UnixAddress},
};

use crate::util::hash;

/// What a process's takeover sockets are named after.
#[derive(Clone)]
pub(crate) struct Identity {
    /// The main address is the first.
    pub clients: Vec<SocketAddr>,
    pub daemon: Option<Daemon>,
}

/// A fleet's daemon on one node. It stays the same daemon when its ports change.
#[derive(Clone)]
pub(crate) struct Daemon {
    /// The fleet's namespace and name, as in `serving/pdproxy`.
    pub(super) fleet: String,
    /// The names are hashed, because together they can be longer than a socket's name may be.
    hash: u64,
}

impl Daemon {
    pub fn new(api_server: &str, namespace: &str, fleet: &str, node: &str) -> Self {
        let fleet = format!("{namespace}/{fleet}");
        let hash = hash::of(format!("{api_server} {fleet} {node}").as_bytes());
        Self { fleet, hash }
    }
}

impl Identity {
    pub(super) fn socket_names(&self) -> Vec<SocketName> {
        let daemon = self.daemon.iter();
        let daemon = daemon.map(|daemon| SocketName::Daemon(daemon.hash));
        let clients = self.clients.iter().copied().map(SocketName::Clients);
        daemon.chain(clients).collect()
    }

    pub(super) fn fleet(&self) -> Option<&str> {
        self.daemon.as_ref().map(|daemon| &*daemon.fleet)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SocketName {
    Clients(SocketAddr),
    Daemon(u64),
}

impl SocketName {
    pub fn address(self) -> io::Result<UnixAddress> {
        UnixAddress::from_abstract_name(match self {
            Self::Clients(address) => format!("pdproxy/takeover/{address}"),
            Self::Daemon(hash) => format!("pdproxy/takeover/daemon/{hash:016x}"),
        })
    }

    /// Says why the socket's name can be taken.
    pub fn conflict(self) -> String {
        match self {
            Self::Daemon(_) => {
                "this fleet has a daemon on this node already: replace it with --takeover"
                    .to_owned()
            }
            Self::Clients(address) => {
                format!("cannot listen for clients on {address}: port in use")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A release that derived other names would not find its predecessor.
    #[test]
    fn the_names_are_those_of_earlier_releases() {
        let clients = ["10.0.0.1:30000", "[::1]:80"].map(|address| address.parse().unwrap());
        let daemon = Daemon::new("https://10.96.0.1/", "serving", "pdproxy", "node-1");
        let identity = Identity {
            clients: clients.into(),
            daemon: Some(daemon),
        };
        let names = identity.socket_names().into_iter().map(|name| {
            let address = name.address().unwrap();
            String::from_utf8_lossy(address.as_abstract_name().unwrap()).into_owned()
        });
        assert_eq!(
            names.collect::<Vec<_>>(),
            [
                "pdproxy/takeover/daemon/cc461d9def2e788b",
                "pdproxy/takeover/10.0.0.1:30000",
                "pdproxy/takeover/[::1]:80"
            ]
        );
    }
}
