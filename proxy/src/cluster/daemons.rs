//! What this daemon knows of the others that share its fleet.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use tokio::sync::watch;

use crate::util::lock;

#[derive(Default)]
pub(crate) struct Daemons {
    /// The live daemons other than this one.
    others: AtomicU32,
    /// How many other daemons' hints are being received.
    heard: AtomicU32,
    /// The `--peer-address` in each living daemon's Lease, other than this daemon's.
    pub peer_addresses: watch::Sender<BTreeSet<SocketAddr>>,
    /// Each other daemon that has a Lease, and whether it is alive.
    pub leases: Mutex<Vec<(Arc<str>, bool)>>,
    /// Each other daemon that should get our hints, and whether it does.
    pub peer_links: Mutex<BTreeMap<SocketAddr, bool>>,
}

impl Daemons {
    /// This one is included.
    pub fn count(&self) -> u32 {
        1 + self.others.load(Relaxed)
    }

    pub fn set_leases(&self, leases: Vec<(Arc<str>, bool)>) {
        let living = leases.iter().filter(|&&(_, is_alive)| is_alive);
        self.others.store(living.count() as u32, Relaxed);
        *lock(&self.leases) = leases;
    }

    pub fn set_heard(&self, count: u32) {
        self.heard.store(count, Relaxed);
    }

    /// How many routers act on the engines' reports without seeing each other's placements. This
    /// daemon and those whose hints it receives count as one. Beside daemons that exchange hints,
    /// one that does not is taken to have no clients.
    pub fn separate_routers(&self, exchanges_hints: bool) -> u32 {
        let peers = self.peer_addresses.borrow().len() as u32;
        if exchanges_hints {
            1 + peers.saturating_sub(self.heard.load(Relaxed))
        } else {
            self.count()
        }
    }
}
