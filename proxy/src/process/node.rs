//! Opens and closes this process's listeners, and points the eBPF programs at them.
//!
//! A process closes them when a successor takes over, and opens them again if the successor dies.

use std::{
    fs::File,
    net::{SocketAddr, TcpListener},
    os::fd::OwnedFd,
    rc::Rc,
    sync::Arc,
};

use anyhow::Result;
use tokio::sync::oneshot;
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::warn;

use crate::{
    cluster::{
        FleetRecord,
        hints::PeersHandle,
        takeover::{Siblings, TakeoverState},
    },
    discovery,
    fleet::SlotsByHash,
    kernel::XdpLink,
    listen::Ports,
    observe::export::Exporter,
    routing::RouterRecord,
    server::{Server, ShardHandle},
    util::supervisor,
};

pub(crate) struct Node {
    pub server: Arc<Server>,
    pub ports: Ports,
    pub siblings: Rc<Siblings>,
    exporter: Rc<Exporter>,
    shards: Vec<ShardHandle>,
    peers: Option<PeersHandle>,
    /// One entry for each of `ports.clients`, which is `None` while that address is closed.
    client_ports: Vec<Option<ClientPort>>,
    /// Listeners that shards have been told to close, and may still be emptying.
    closing: Vec<oneshot::Receiver<()>>,
    /// Dropping this closes the discovery, metrics and peer ports.
    control_ports: Option<DropGuard>,
}

/// The shards' listeners on one client address.
#[derive(Default)]
struct ClientPort {
    /// Duplicates of the listeners, to attach the reuseport program through.
    listeners: Vec<TcpListener>,
    stop: CancellationToken,
    closed: Vec<oneshot::Receiver<()>>,
}

impl Node {
    pub fn new(
        exporter: Rc<Exporter>,
        ports: Ports,
        shards: Vec<ShardHandle>,
        peers: Option<PeersHandle>,
        siblings: Rc<Siblings>,
    ) -> Self {
        Self {
            server: exporter.server.clone(),
            client_ports: ports.clients.iter().map(|_| None).collect(),
            ports,
            exporter,
            shards,
            peers,
            siblings,
            closing: Vec::new(),
            control_ports: None,
        }
    }

    /// Listens on each port that is not open yet, and attaches this process's eBPF programs.
    /// Returns whether the kernel now sends every new connection on the main client address to this
    /// process.
    pub fn take_ports(&mut self, needs_ebpf: bool) -> Result<bool> {
        let server = self.server.clone();
        // The client ports are opened last, because clients start to arrive as soon as they are.
        if self.control_ports.is_none() {
            let stop = CancellationToken::new();
            for port in &self.ports.metrics {
                let scrapes = tokio::net::TcpListener::from_std(port.listen()?)?;
                let serve = self.exporter.clone().serve(scrapes, stop.clone());
                supervisor::spawn("the metrics listener", serve);
            }
            if let Some(port) = self.ports.discovery {
                let registrations = tokio::net::TcpListener::from_std(port.listen()?)?;
                let discovery = discovery::serve(registrations, server.fleet.clone());
                let discovery = stop.clone().run_until_cancelled_owned(discovery);
                supervisor::spawn("the registration listener", discovery);
            }
            if let Some((port, peers)) = self.ports.peers.zip(self.peers.as_ref()) {
                peers.accept_from(port.listen()?, stop.clone());
            }
            self.control_ports = Some(stop.drop_guard());
            server.fleet.registry.set_receives_heartbeats(true);
        }
        for (port, open) in self.ports.clients.iter().zip(&mut self.client_ports) {
            if open.is_none() {
                let open = open.insert(ClientPort::default());
                for shard in &self.shards {
                    let listener = port.listen()?;
                    open.listeners.push(listener.try_clone()?);
                    open.closed
                        .push(shard.accept_from(listener, open.stop.clone()));
                }
            }
        }

        let open = self.client_ports.iter().flatten();
        let groups: Vec<_> = open.map(|port| &port.listeners[..]).collect();
        let mut kernel = self.exporter.kernel.borrow_mut();
        let guard = kernel.guard.as_ref();
        let guarded = guard.map_or(Ok(()), |guard| guard.install_program());
        let steered = kernel.steer_to(groups[0], &groups[1..]);
        match steered.and_then(|steered| guarded.map(|()| steered)) {
            Err(error) if !needs_ebpf => {
                warn!("serving without some of eBPF: {error:#}");
                Ok(false)
            }
            steered => steered,
        }
    }

    /// Closes the XDP link, once this process will not serve again. Otherwise the link would keep a
    /// dead successor's program on the interface, and the next process could not attach its own.
    pub fn release_xdp(&self) {
        self.exporter.kernel.borrow_mut().guard = None;
    }

    /// Closes the discovery, metrics and peer ports. Workers reconnect to the successor, so this
    /// process stops expiring them.
    pub fn close_control_ports(&mut self) {
        self.server.fleet.registry.set_receives_heartbeats(false);
        self.control_ports = None;
    }

    /// Closes every client address that is not in `kept`. Returns once the connections that were
    /// queued on them have been accepted.
    pub async fn close_client_ports(&mut self, kept: &[SocketAddr]) {
        for (port, open) in self.ports.clients.iter().zip(&mut self.client_ports) {
            if let Some(open) = open.take_if(|_| !kept.contains(&port.address)) {
                drop(open.listeners);
                open.stop.cancel();
                self.closing.extend(open.closed);
            }
        }
        while let Some(closed) = self.closing.last_mut() {
            let _ = closed.await;
            self.closing.pop();
        }
    }

    pub fn takeover_state(&self) -> Result<TakeoverState> {
        let kernel = self.exporter.kernel.borrow();
        let xdp = match kernel.guard.as_ref().map(|guard| guard.link()) {
            Some(link) => Some(XdpLink {
                interface: link.interface,
                descriptor: link.descriptor.try_clone()?,
            }),
            None => None,
        };
        Ok(TakeoverState {
            fleet: FleetRecord::of(&self.server.fleet),
            addresses: self.ports.addresses(),
            xdp,
            siblings: self.siblings.ids(),
            is_ready: self.server.unready_reason().is_none(),
        })
    }

    /// What a successor gets last, because it goes stale while that starts.
    pub fn router_record(&self) -> (RouterRecord, Option<Arc<File>>) {
        let router = &self.server.shared.planner.router;
        let totals = self.exporter.totals.as_ref().map(|totals| totals.file());
        (
            router.to_record(&SlotsByHash::of(&self.server.fleet)),
            totals,
        )
    }

    pub fn inherit(&self, record: RouterRecord, totals: Option<OwnedFd>) {
        let router = &self.server.shared.planner.router;
        router.add_record(record, &SlotsByHash::of(&self.server.fleet));
        if let Some((own, inherited)) = self.exporter.totals.as_ref().zip(totals) {
            own.inherit(inherited);
        }
    }
}
